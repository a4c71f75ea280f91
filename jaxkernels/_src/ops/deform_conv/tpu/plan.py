"""How the TPU kernels divide a deformable convolution, and lay out its arrays.

A *segment* is a run of input channels within one offset group and one weight group, so its samples
share their positions and their matrix. It is padded to whole *chunks* of 128 channels, the width
of a vector register. One chunk of one image stays in VMEM while its output pixels go by in tiles.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import tpu as pltpu

from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.pallas.indexing import blocks

LANES = 128
CORNERS = 4
# The zeros around the image. Both corners of a sample that is wholly outside lie in them.
BORDER = 2
# That of v5e and v6e, which stand in where no chip is known.
_USUAL_VMEM_BYTES = 128 << 20
# A step of the grid has a fixed cost, which this many pixels outweigh.
_TILE = 512
# Tile-sized buffers, and the values that the compiler spills, in units of a tile of samples.
_TILE_BUFFERS = 24

_Preset = lax.DotAlgorithmPreset


def vmem_limit() -> int:
    """The bytes that a kernel may use on the chip of the current mesh, or on the default device."""
    known = pltpu.is_tpu_device()
    capacity: int = pltpu.get_tpu_info().vmem_capacity_bytes if known else _USUAL_VMEM_BYTES
    # The rest is left to the compiler.
    return capacity * 15 // 16


def dot_precision(precision: Any) -> lax.Precision | None:
    """The kernels' nearest precision that is no lower. Mosaic has only these two."""
    if precision in (None, _Preset.DEFAULT, (lax.Precision.DEFAULT,) * 2):
        return lax.Precision.DEFAULT
    if isinstance(precision, tuple) or precision == _Preset.F32_F32_F32:
        return lax.Precision.HIGHEST
    return None


def _pad_to(x: jax.Array, axis: int, extent: int) -> jax.Array:
    return jnp.pad(x, [(0, extent - n if i == axis % x.ndim else 0) for i, n in enumerate(x.shape)])


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: DeformSpec
    batch: int
    interpret: bool
    largest_tile: int = _TILE

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.spec.conv.axes)

    @property
    def pitch(self) -> int:
        """The rows from one line of the bordered image to the next."""
        return self.sizes[1] + 2 * BORDER

    @property
    def rows(self) -> int:
        return (self.sizes[0] + 2 * BORDER) * self.pitch

    @property
    def segments(self) -> int:
        return math.lcm(self.spec.offset_groups, self.spec.conv.groups)

    @property
    def _segment_channels(self) -> int:
        return self.spec.conv.in_channels // self.segments

    @property
    def chunks(self) -> int:
        return self.segments * blocks(self._segment_channels, LANES)

    @property
    def group_outputs(self) -> int:
        return self.spec.conv.out_channels // self.spec.conv.groups

    @property
    def outputs(self) -> int:
        """A weight group's output channels, padded."""
        return blocks(self.group_outputs, LANES) * LANES

    @property
    def tiles(self) -> int:
        return blocks(self.spec.pixels, self.largest_tile)

    @property
    def tile(self) -> int:
        return blocks(self.spec.pixels, self.tiles * LANES) * LANES

    @property
    def vmem_bytes(self) -> int:
        """The most that a kernel needs: the image, the weight's gradient and a tile's work."""
        matrices = (2 * self.spec.taps + 4) * LANES * self.outputs
        tile = self.tile * (_TILE_BUFFERS * LANES + 8 * self.outputs)
        return 4 * (self.rows * LANES + matrices + tile)

    def _chunked(self, x: jax.Array) -> jax.Array:
        """`(..., in)` to `(..., chunks * LANES)`."""
        segments = x.reshape(*x.shape[:-1], self.segments, self._segment_channels)
        return lax.collapse(_pad_to(segments, -1, self.chunks // self.segments * LANES), x.ndim - 1)

    def image(self, x: jax.Array) -> jax.Array:
        """`(N, rows, chunks * LANES)`. Rows of a narrower type cannot be sliced one by one."""
        edges = [(0, 0), (BORDER, BORDER), (BORDER, BORDER), (0, 0)]
        return lax.collapse(jnp.pad(self._chunked(x.astype(jnp.float32)), edges), 1, 3)

    def matrices(self, weight: jax.Array) -> jax.Array:
        """`(taps, chunks * LANES, outputs)`."""
        grouped = weight.reshape(self.spec.taps, -1, self.spec.conv.groups, self.group_outputs)
        by_input = lax.collapse(grouped.astype(jnp.float32).transpose(0, 3, 2, 1), 2)
        return _pad_to(self._chunked(by_input).swapaxes(1, 2), -1, self.outputs)

    def table(self, values: jax.Array) -> jax.Array:
        """`(N, k, pixels, taps, offset groups)` to `(N, offset groups, taps, k, tiles * tile)`."""
        return _pad_to(values.transpose(0, 4, 3, 1, 2), -1, self.tiles * self.tile)

    def sums(self, padded: jax.Array) -> jax.Array:
        """`(N, tiles * tile, groups * outputs)` to `(N, pixels, out)`."""
        grouped = padded.reshape(*padded.shape[:2], self.spec.conv.groups, self.outputs)
        return lax.collapse(grouped[:, : self.spec.pixels, :, : self.group_outputs], 2)

    def padded(self, sums: jax.Array) -> jax.Array:
        """The transpose of `sums`."""
        grouped = sums.reshape(*sums.shape[:2], self.spec.conv.groups, self.group_outputs)
        return lax.collapse(
            _pad_to(_pad_to(grouped, 1, self.tiles * self.tile), 3, self.outputs), 2
        )
