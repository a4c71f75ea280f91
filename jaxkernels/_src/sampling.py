"""The sampler: weighted sums of an image's rows, and their backward pass.

A row holds all the channels that share a position, which XLA gathers as a vector. `Grid` finds the
rows in a copy of the image with a border of zeros; `stencils` finds them in the image itself.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import separable

# Both corners of a sample that is wholly outside must be zeros.
BORDER = 2


def read_rows(rows: jax.Array, index: jax.Array) -> jax.Array:
    """`(N, rows, C)` at an `index` of `(N, ...)`, as `(N, ..., C)`."""
    return jax.vmap(lambda rows, index: separable.take(rows, 0, index))(rows, index)


def add_rows(rows: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
    """The transpose of `read_rows`, added to `rows`."""

    def add(rows: jax.Array, index: jax.Array, values: jax.Array) -> jax.Array:
        return rows.at[index].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.vmap(add)(rows, index, values)


def weighted_sum(values: Sequence[jax.Array], weights: Sequence[jax.Array]) -> jax.Array:
    """Unrolled, since XLA fuses that with the gathers of `values`, but not a sum over an axis."""
    terms = zip(values, weights, strict=True)
    return functools.reduce(jnp.add, (v.astype(w.dtype) * w[..., None] for v, w in terms))


def weight_gradients(values: Sequence[jax.Array], g: jax.Array) -> Sequence[jax.Array]:
    """The gradient of each weight of `weighted_sum`, for the cotangent `g`."""
    # One reduction for all is fused with their gathers; separate ones are not.
    sums: Sequence[jax.Array] = lax.reduce(
        [value * g for value in values],
        [g.dtype.type(0)] * len(values),
        lambda left, right: [a + b for a, b in zip(left, right, strict=True)],
        [g.ndim - 1],
    )
    return sums


@dataclasses.dataclass(frozen=True)
class Grid:
    """The rows of a bordered image whose channels form `groups` that are sampled separately.

    A multilinear sample needs no mask there, and its corners lie at fixed distances from one row.
    """

    sizes: tuple[int, ...]
    groups: int

    @property
    def _bordered(self) -> tuple[int, ...]:
        return tuple(size + 2 * BORDER for size in self.sizes)

    @property
    def _pitches(self) -> list[int]:
        return [math.prod(self._bordered[i + 1 :]) * self.groups for i in range(len(self.sizes))]

    @property
    def corners(self) -> list[int]:
        """How many rows after a sample's first corner each of its corners lies."""
        return [sum(steps) for steps in itertools.product(*((0, p) for p in self._pitches))]

    def rows(self, x: jax.Array) -> jax.Array:
        """`(N, *sizes, C)` to `(N, rows, C / groups)`."""
        padded = jnp.pad(x, [(0, 0), *[(BORDER, BORDER)] * len(self.sizes), (0, 0)])
        count = math.prod(self._bordered) * self.groups
        return padded.reshape(x.shape[0], count, x.shape[-1] // self.groups)

    def image(self, rows: jax.Array) -> jax.Array:
        """The inverse and the transpose of `rows`."""
        padded = rows.reshape(rows.shape[0], *self._bordered, rows.shape[-1] * self.groups)
        return padded[:, *[slice(BORDER, -BORDER)] * len(self.sizes)]

    def locate(
        self, bases: Sequence[jax.Array], offsets: Sequence[jax.Array]
    ) -> tuple[list[jax.Array], jax.Array]:
        """The weight of each corner, and the row of the first, for samples at `base + offset`.

        There is an int32 base and a float offset for each axis, with groups on their last axis.
        The two are never added as floats, so an offset keeps all its bits however wide the image.
        """
        row = separable.along(jnp.arange(self.groups, dtype=jnp.int32), -1, offsets[0].ndim)
        sides = []
        for base, offset, size, pitch in zip(
            bases, offsets, self.sizes, self._pitches, strict=True
        ):
            # False for NaN. Comparing before converting keeps huge offsets from wrapping around.
            near = abs(offset) < 2.0**30
            offset = jnp.where(near, offset, 0)
            whole = jnp.floor(offset)
            cell = jnp.where(near, base + whole.astype(jnp.int32), np.int32(-BORDER))
            row += (jnp.clip(cell, -BORDER, size) + BORDER) * pitch
            inside = (cell >= -1) & (cell < size)
            fraction = offset - whole
            sides.append([jnp.where(inside, weight, 0) for weight in (1 - fraction, fraction)])
        return [functools.reduce(jnp.multiply, side) for side in itertools.product(*sides)], row

    def read_corners(self, rows: jax.Array, first: jax.Array) -> list[jax.Array]:
        """For `first` of `(N, ...)`, each corner's `(N, ..., C / groups)`."""
        return [read_rows(rows, first + corner) for corner in self.corners]

    def sample(self, rows: jax.Array, weights: Sequence[jax.Array], first: jax.Array) -> jax.Array:
        return weighted_sum(self.read_corners(rows, first), weights)

    def add_samples(
        self, rows: jax.Array, weights: Sequence[jax.Array], first: jax.Array, values: jax.Array
    ) -> jax.Array:
        """The transpose of `sample`, added to `rows`."""
        for corner, weight in zip(self.corners, weights, strict=True):
            rows = add_rows(rows, first + corner, values * weight[..., None])
        return rows
