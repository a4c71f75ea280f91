"""Which convolutions the native kernels take. It does not import LLVM."""

import jax
from jax import lax

from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.native import primitive

_FLOAT32_ALGORITHMS = (lax.DotAlgorithmPreset.DEFAULT, lax.DotAlgorithmPreset.F32_F32_F32)


def refusal(spec: ConvSpec, *arrays: jax.Array) -> str | None:
    if (
        spec.precision is None
        or type(spec.precision) is tuple
        or spec.precision in _FLOAT32_ALGORITHMS
    ):
        return primitive.refusal(*arrays)
    return f"the kernels multiply and add in float32, not as precision={spec.precision} asks"
