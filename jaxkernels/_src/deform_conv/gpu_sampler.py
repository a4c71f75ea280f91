"""Bilinear sampling inside a GPU kernel: for a tile of pixels, one tap, and a run of channels."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments
from jaxkernels._src.deform_conv.spec import DeformSpec
from jaxkernels._src.indexing import down, split, within
from jaxkernels._src.triton import Matrix

# Pixels are numbered down the columns of strips this high. A tile is then a patch, not a line,
# and its samples share more cache lines.
_STRIP = 8


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A tile of output pixels. Each field is `(pixels, 1)`."""

    image: jax.Array
    place: tuple[jax.Array, jax.Array]
    row: jax.Array  # In the result, the offsets and the mask.
    live: jax.Array


def pixels(spec: DeformSpec, batch: int, block: jax.Array, size: int) -> Pixels:
    height, width = spec.conv.outs
    image, number = split(block * size + down(size), spec.pixels)
    strip, number = split(number, _STRIP * width)
    x, y = split(number, _STRIP)
    if height % _STRIP:
        short_x, short_y = split(number, height % _STRIP)
        is_short = strip == height // _STRIP
        x, y = jnp.where(is_short, short_x, x), jnp.where(is_short, short_y, y)
    y += strip * _STRIP
    return Pixels(image, (y, x), (image * height + y) * width + x, image < batch)


@dataclasses.dataclass(frozen=True)
class Samples:
    """Where one tap of each pixel samples. Corners are in row-major order."""

    rows: list[jax.Array]
    live: list[jax.Array]
    fractions: list[jax.Array]
    modulation: jax.Array

    @property
    def _sides(self) -> list[tuple[jax.Array, jax.Array]]:
        return [(1 - fraction, fraction) for fraction in self.fractions]

    def weights(self) -> list[jax.Array]:
        """What each corner counts for, the mask included."""
        return [y * self.modulation * x for y, x in itertools.product(*self._sides)]

    def corners(self, x: Matrix, channels: jax.Array, live: jax.Array) -> list[jax.Array]:
        return [
            x.load((row, channels), inside & live).astype(self.modulation.dtype)
            for row, inside in zip(self.rows, self.live, strict=True)
        ]

    def gradients(self, corners: list[jax.Array]) -> list[jax.Array]:
        """Those of dy, dx and the mask, from the gradient of each corner's weight."""
        (top, bottom), (left, right) = self._sides
        a, b, c, d = corners
        upper, lower = left * a + right * b, left * c + right * d
        slopes = lower - upper, top * (b - a) + bottom * (d - c)
        # Outside, the gradient is 0 even if the cotangent or the mask is not finite.
        inside = functools.reduce(jnp.logical_or, self.live)
        offsets = [jnp.where(inside, slope * self.modulation, 0) for slope in slopes]
        return [*offsets, top * upper + bottom * lower]


def blend(corners: list[jax.Array], weights: list[jax.Array]) -> jax.Array:
    return functools.reduce(jnp.add, map(jnp.multiply, corners, weights))


def field_column(spec: DeformSpec, offset_group: jax.Array, tap: jax.Array) -> jax.Array:
    """A tap's channel of the mask. Its offsets are at twice that, and the one after."""
    return jnp.full((1, 1), offset_group * spec.taps + tap)


def locate(
    spec: DeformSpec,
    wide: jnp.dtype,
    tile: Pixels,
    offset_group: jax.Array,
    tap: jax.Array,
    offset: Matrix,
    mask: Matrix | None,
) -> Samples:
    column = field_column(spec, offset_group, tap)
    steps = split(tap, spec.conv.kernel[1])
    cells, fractions = [], []
    for i, axis in enumerate(spec.conv.axes):
        shift = offset.load((tile.row, 2 * column + i), tile.live)
        shift = shift.astype(arguments.accumulator(shift.dtype))
        # NaN fails this test too. What fails it moves to where neither corner is in the image.
        usable = (abs(shift) < 2.0**30) & tile.live
        shift = jnp.where(usable, shift, 0)
        whole = jnp.floor(shift)
        base = tile.place[i] * axis.stride + (steps[i] * axis.dilation - axis.low)
        cells.append(jnp.where(usable, base + whole.astype(jnp.int32), -2))
        fractions.append((shift - whole).astype(wide))
    height, width = (axis.size for axis in spec.conv.axes)
    corners = list(itertools.product(*((cell, cell + 1) for cell in cells)))
    if mask is None:
        modulation = jnp.ones(tile.row.shape, wide)
    else:
        modulation = mask.load((tile.row, column), tile.live).astype(wide)
    return Samples(
        [(tile.image * height + y) * width + x for y, x in corners],
        [within(y, height) & within(x, width) for y, x in corners],
        fractions,
        modulation,
    )
