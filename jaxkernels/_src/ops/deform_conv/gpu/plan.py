"""Which GPU kernels run a deformable convolution, and in what types they multiply."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import VECTOR_BYTES

_Preset = lax.DotAlgorithmPreset
_PRESETS = {
    _Preset.F32_F32_F32: (jnp.float32, lax.Precision.HIGHEST),
    _Preset.TF32_TF32_F32: (jnp.float32, lax.Precision.HIGH),
    _Preset.BF16_BF16_F32: (jnp.bfloat16, lax.Precision.DEFAULT),
    _Preset.F16_F16_F32: (jnp.float16, lax.Precision.DEFAULT),
}
# With fewer channels in a segment, a fused product would be mostly padding.
_FEWEST_FUSED_CHANNELS = 16


def product(precision: Any, dtype: Any) -> tuple[Any, lax.Precision] | None:
    """The operand type and precision of the kernels' matrix products, if they have such a one."""
    if precision in (None, _Preset.DEFAULT):
        return dtype, lax.Precision.DEFAULT
    if not isinstance(precision, tuple):
        return _PRESETS.get(precision)
    for level in (lax.Precision.HIGHEST, lax.Precision.HIGH):
        if level in precision:
            return arguments.accumulation_dtype(dtype), level
    return dtype, lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True)
class Layer:
    """Channels-last, with the pixels of the offset and the mask on one axis."""

    x: jax.Array
    weight: jax.Array
    offset: jax.Array
    mask: jax.Array | None = None

    @property
    def fields(self) -> dict[str, jax.Array]:
        return {"offset": self.offset} | ({} if self.mask is None else {"mask": self.mask})

    @property
    def field_gradients(self) -> dict[str, jax.ShapeDtypeStruct]:
        return {f"d_{k}": jax.ShapeDtypeStruct(a.shape, a.dtype) for k, a in self.fields.items()}


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: DeformSpec
    batch: int
    dtype: np.dtype[Any]
    interpret: bool

    @property
    def wide(self) -> np.dtype[Any]:
        return arguments.accumulation_dtype(self.dtype)

    @property
    def operand_type(self) -> np.dtype[Any]:
        dtype: np.dtype[Any] = np.dtype(self._product[0])
        return dtype

    @property
    def precision(self) -> lax.Precision:
        return self._product[1]

    @property
    def _product(self) -> tuple[Any, lax.Precision]:
        found = product(self.spec.conv.precision, self.dtype)
        assert found is not None
        return found

    @property
    def group_inputs(self) -> int:
        return self.spec.conv.in_channels // self.spec.conv.groups

    @property
    def group_outputs(self) -> int:
        return self.spec.conv.out_channels // self.spec.conv.groups

    @property
    def offset_channels(self) -> int:
        return self.spec.conv.in_channels // self.spec.offset_groups

    @property
    def segment(self) -> int:
        """A run of this many channels lies within one offset group and one weight group."""
        return math.gcd(self.group_inputs, self.offset_channels)

    @property
    def vector(self) -> int:
        """The channels that one thread of a fused kernel samples together."""
        return VECTOR_BYTES // max(self.dtype.itemsize, self.operand_type.itemsize)

    @property
    def is_fused(self) -> bool:
        """Whether samples go straight to the tensor cores, and not through GPU memory."""
        return (
            launch.has_products(interpret=self.interpret)
            and self.precision != lax.Precision.HIGHEST
            and self.wide == np.float32
            and self.segment >= _FEWEST_FUSED_CHANNELS
            and self.segment % self.vector == 0
        )

    def by_offset_group(self, image: jax.Array) -> jax.Array:
        """With a last axis for the channels of one offset group."""
        groups = self.spec.offset_groups
        return image.reshape(*image.shape[:-1], groups, image.shape[-1] // groups)
