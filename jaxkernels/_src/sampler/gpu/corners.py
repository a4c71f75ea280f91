"""The rows of an image that a tile of samples reads, inside a GPU kernel.

An image is a matrix with a row for each position. Every array here is one number for each sample.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkernels._src.pallas.gpu.block import Matrix, Span
from jaxkernels._src.pallas.indexing import floor, within
from jaxkernels._src.sampler.stencils import HUGE


@dataclasses.dataclass(frozen=True)
class Corners:
    """A sample is the sum of its corners' rows times their weights. Those outside read 0."""

    rows: Sequence[jax.Array]
    inside: Sequence[jax.Array]
    weights: Sequence[jax.Array]
    # `pull_back(weight_gradients, **outputs)` writes the gradients of what placed these corners.
    pull_back: Callable[..., None] | None = None

    def read(self, x: Matrix, span: Span) -> Iterator[jax.Array]:
        """Each corner's tile, in the weights' type."""
        # All loads come first, and each tile is widened only when it is used. In any other order
        # ptxas runs short of registers, and waits for each load before it starts the next.
        tiles = [x.load(*at, span) for at in zip(self.rows, self.inside, strict=True)]
        return (tile.astype(self.weights[0].dtype) for tile in tiles)

    def sample(self, x: Matrix, span: Span) -> jax.Array:
        terms = map(jnp.multiply, self.read(x, span), map(x.block.spread, self.weights))
        return functools.reduce(jnp.add, terms)

    def add_to(self, dx: Matrix, span: Span, g: jax.Array) -> None:
        """The transpose of `sample`."""
        for row, inside, weight in zip(self.rows, self.inside, self.weights, strict=True):
            dx.add(row, inside, span, g * dx.block.spread(weight))

    def add_weight_gradients(
        self, sums: Sequence[jax.Array], x: Matrix, span: Span, g: jax.Array
    ) -> list[jax.Array]:
        """`sums` plus what these channels give to the gradient of each weight."""
        parts = zip(sums, self.read(x, span), self.inside, strict=True)
        return [total + jnp.where(inside, (row * g).sum(1), 0) for total, row, inside in parts]


class Side(NamedTuple):
    """A linear sample on an axis of `size` cells, `fraction` of the way from `cell` onwards."""

    cell: jax.Array
    fraction: jax.Array
    size: Any
    # NaN where the position is, and 0 elsewhere.
    nan: Any = 0.0

    @classmethod
    def at(cls, position: jax.Array, size: Any, wide: Any, base: Any = 0) -> "Side":
        """At `base + position`. The whole `base` costs `position` none of its bits."""
        # NaN fails this test too. What fails it moves to where neither cell is in the image.
        near = abs(position) < HUGE
        nan = jnp.where((position < 0) | (position >= 0), 0, position).astype(wide)
        position = jnp.where(near, position, 0)
        whole = floor(position)
        fraction = position - whole.astype(position.dtype)
        return cls(jnp.where(near, base + whole, -2), fraction.astype(wide), size, nan)


def bilinear(
    y: Side, x: Side, first_row: jax.Array, pitch: int, live: jax.Array, scale: jax.Array
) -> Corners:
    """In row-major order, in an image that starts at `first_row` and has `pitch` rows a pixel."""
    cells = list(itertools.product((y.cell, y.cell + 1), (x.cell, x.cell + 1)))
    shares = itertools.product(*((1 - side.fraction, side.fraction) for side in (y, x)))
    scale += y.nan + x.nan
    return Corners(
        [first_row + (i * x.size + j) * pitch for i, j in cells],
        [live & within(i, y.size) & within(j, x.size) for i, j in cells],
        [down * scale * across for down, across in shares],
    )


def bilinear_gradients(
    y: Side, x: Side, scale: jax.Array, corners: Corners, weight_gradients: Sequence[jax.Array]
) -> list[jax.Array]:
    """Those of the position along `y` and along `x`, and of `scale`."""
    a, b, c, d = weight_gradients
    top, left = 1 - y.fraction, 1 - x.fraction
    upper, lower = left * a + x.fraction * b, left * c + x.fraction * d
    slopes = lower - upper, top * (b - a) + y.fraction * (d - c)
    # Outside, the gradient is 0 even if the scale is not finite.
    inside = functools.reduce(jnp.logical_or, corners.inside)
    positions = [jnp.where(inside, slope * scale, 0) for slope in slopes]
    return [*positions, top * upper + y.fraction * lower]
