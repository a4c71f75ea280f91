"""How the GPU kernels divide a deformable convolution, and in what types they multiply.

Kernels walk over *lanes*: the input channels, or in a depthwise layer the output channels. A
*segment* is a run of lanes within one offset group and one weight group, so its samples share
their positions and their matrix. A *chunk* is as much of a segment as fits one tile.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments
from jaxkernels._src.deform_conv.spec import DeformSpec
from jaxkernels._src.gpu_launch import Tile
from jaxkernels._src.indexing import across, blocks, power_of_two, split

_Preset = lax.DotAlgorithmPreset
_PRESETS = {
    _Preset.F32_F32_F32: (jnp.float32, lax.Precision.HIGHEST),
    _Preset.TF32_TF32_F32: (jnp.float32, lax.Precision.HIGH),
    _Preset.BF16_BF16_F32: (jnp.bfloat16, lax.Precision.DEFAULT),
    _Preset.F16_F16_F32: (jnp.float16, lax.Precision.DEFAULT),
}
# The smallest extent of a tensor-core product.
_MIN_DOT = 16


def product(precision: Any, dtype: Any) -> tuple[Any, lax.Precision] | None:
    """The operand type and precision of the kernels' matrix products, if they have such a one."""
    if precision in (None, _Preset.DEFAULT):
        return dtype, lax.Precision.DEFAULT
    if not isinstance(precision, tuple):
        return _PRESETS.get(precision)
    for level in (lax.Precision.HIGHEST, lax.Precision.HIGH):
        if level in precision:
            return arguments.accumulator(dtype), level
    return dtype, lax.Precision.DEFAULT


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: DeformSpec
    batch: int
    dtype: np.dtype[Any]
    interpret: bool

    @property
    def wide(self) -> np.dtype[Any]:
        return arguments.accumulator(self.dtype)

    @property
    def depthwise(self) -> bool:
        return self.spec.conv.groups == self.spec.conv.in_channels

    @property
    def lanes(self) -> int:
        return self.spec.conv.out_channels if self.depthwise else self.spec.conv.in_channels

    @property
    def group_lanes(self) -> int:
        """Lanes that share a weight matrix. Depthwise lanes need none, so nothing parts them."""
        return self.lanes if self.depthwise else self.lanes // self.spec.conv.groups

    @property
    def group_outputs(self) -> int:
        return self.spec.conv.out_channels // self.spec.conv.groups

    @property
    def offset_lanes(self) -> int:
        return self.lanes // self.spec.offset_groups

    @property
    def segment(self) -> int:
        return math.gcd(self.group_lanes, self.offset_lanes)

    @property
    def _product(self) -> tuple[Any, lax.Precision]:
        found = product(self.spec.conv.precision, self.dtype)
        assert found is not None
        return found

    def operand(self, x: jax.Array) -> jax.Array:
        return x.astype(self._product[0])

    def dot(self, a: jax.Array, b: jax.Array, axes: tuple[int, int]) -> jax.Array:
        """The wide product that sums over one axis of each matrix."""
        dimensions = ((axes[0],), (axes[1],)), ((), ())
        a, b = self.operand(a), self.operand(b)
        return lax.dot_general(a, b, dimensions, self._product[1], self.wide)

    def pixel_blocks(self, tile: Tile) -> int:
        return blocks(self.batch * self.spec.pixels, tile.pixels)

    def output_blocks(self, tile: Tile) -> int:
        """In one weight group."""
        return 1 if self.depthwise else blocks(self.group_outputs, tile.outputs)

    def chunks(self, tile: Tile, lanes: int) -> int:
        """How many there are in `lanes` lanes, a whole number of segments."""
        return lanes // self.segment * blocks(self.segment, tile.channels)

    def chunk(self, tile: Tile, number: jax.Array) -> "Chunk":
        segment, block = split(number, self.chunks(tile, self.segment))
        start = segment * self.segment
        place = block * tile.channels + across(tile.channels)
        lanes = start + place
        repeats = self.lanes // self.spec.conv.in_channels
        return Chunk(
            lanes,
            lanes if repeats == 1 else split(lanes, repeats)[0],
            _below(place, self.segment, tile.channels),
            split(start, self.group_lanes)[0],
            split(start, self.offset_lanes)[0],
        )

    def outputs(self, tile: Tile, group: Any, block: Any) -> tuple[jax.Array, jax.Array]:
        """A block of one weight group's output channels, `(1, outputs)`, and which exist."""
        place = block * tile.outputs + across(tile.outputs)
        return group * self.group_outputs + place, _below(place, self.group_outputs, tile.outputs)

    def fit(self, tile: Tile) -> Tile:
        """`tile`, cut down to this layer's channels."""
        least = 1 if self.depthwise else _MIN_DOT
        channels = min(tile.channels, max(power_of_two(self.segment), least))
        outputs = min(tile.outputs, max(power_of_two(self.group_outputs), least))
        return dataclasses.replace(tile, channels=channels, outputs=outputs)

    def tile(self, kernel: str) -> Tile:
        """The default for a kernel. These compile without spills; none has been timed."""
        # 128 bytes, one cache line, of each sampled pixel.
        line = 128 // self.dtype.itemsize
        if self.depthwise:
            return self.fit(Tile(32, line))
        operand, precision = self._product
        if precision == lax.Precision.HIGHEST or self.wide == np.float64:
            return self.fit(Tile(32, _MIN_DOT, 32))
        line = min(line, 128 // np.dtype(operand).itemsize)
        if kernel in ("input_gradient", "field_gradient"):
            return self.fit(Tile(64, line, line, warps=8))
        # Each block of outputs samples anew, so blocks are as wide as registers allow.
        return self.fit(Tile(64, line, 256, warps=8 if self.group_outputs > 64 else 4))


@dataclasses.dataclass(frozen=True)
class Chunk:
    """The first three fields are `(1, channels)`, and the groups are scalars."""

    lanes: jax.Array
    channels: jax.Array  # Of the input.
    live: jax.Array
    group: jax.Array
    offset_group: jax.Array


def _below(place: jax.Array, limit: int, block: int) -> jax.Array:
    # A constant lets the compiler drop the test where blocks fit exactly.
    return place < limit if limit % block else jnp.ones(place.shape, bool)
