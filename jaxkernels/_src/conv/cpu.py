"""Chooses the form of a convolution on CPU, where XLA's own 3-D one is 4 to 1000 times slower."""

import math

import jax

from jaxkernels._src import blocks
from jaxkernels._src.conv import blocked, depthwise, plan, xla
from jaxkernels._src.conv_spec import ConvSpec

# Up to this many multiplications, XLA's convolution runs in well under a millisecond and compiles
# several times faster.
_FEW_PRODUCTS = 1 << 20
# XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
_GROUPED_PENALTY = 16


def is_tiny(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> bool:
    products = blocks.known_batch(x) * math.prod(spec.outs) * weight.size
    return products * (_GROUPED_PENALTY if spec.groups > 1 else 1) <= _FEW_PRODUCTS


def convolve(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums of a channels-last convolution."""
    if is_tiny(spec, x, weight):
        return xla.convolve(spec, x, weight)
    if spec.groups == spec.in_channels > 1:
        return depthwise.convolve(spec, x, weight)
    return blocked.convolve(spec, plan.choose(spec, blocks.known_batch(x)), x, weight)
