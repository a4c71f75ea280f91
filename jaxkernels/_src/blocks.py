"""Loops over equal blocks of an array, which keep temporaries in cache and memory bounded.

The batch is never split or merged with another axis, so it can stay sharded.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import separable

_Carry = TypeVar("_Carry")


def known_batch(x: jax.Array) -> int:
    """The batch size to plan for: under `jax.export` it may be a symbol."""
    return 1 if jax.export.is_symbolic_dim(x.shape[0]) else x.shape[0]


def even_size(extent: int, limit: int) -> int:
    """The size that covers `extent` in the fewest equal blocks of at most `limit`."""
    return -(-extent // -(-extent // max(limit, 1)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Block:
    """A box in the axes after the batch. The last along an axis moves back to end at the edge."""

    sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    starts: Sequence[Any]
    # How many leading positions of each axis the previous block has covered already.
    repeats: Sequence[Any]

    def _corner(self, x: jax.Array) -> list[Any]:
        return [np.int32(0), *self.starts, *[np.int32(0)] * (x.ndim - 1 - len(self.starts))]

    def read(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[0], *self.sizes, *x.shape[1 + len(self.sizes) :])
        return lax.dynamic_slice(x, self._corner(x), shape, allow_negative_indices=False)

    def write(self, x: jax.Array, values: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice(x, values, self._corner(x), allow_negative_indices=False)

    def once(self, values: jax.Array) -> jax.Array:
        """Zeroes the positions that an earlier block has covered, for sums over all blocks."""
        for axis, (size, repeat) in enumerate(zip(self.sizes, self.repeats, strict=True), start=1):
            fresh = jnp.arange(size, dtype=jnp.int32) >= repeat
            values = jnp.where(separable.along(fresh, axis, values.ndim), values, 0)
        return values


def loop(
    step: Callable[[_Carry, Block], _Carry],
    carry: _Carry,
    extents: Sequence[int],
    sizes: Sequence[int],
) -> _Carry:
    """Folds `step` over the blocks of `sizes` that cover `extents`."""
    counts = [-(-extent // size) for extent, size in zip(extents, sizes, strict=True)]
    corners = np.indices(counts).reshape(len(counts), -1).T * np.array(sizes)
    starts = np.minimum(corners, np.subtract(extents, sizes))
    table = np.stack([starts, corners - starts], axis=1).astype(np.int32)

    def visit(carry: _Carry, row: Any) -> tuple[_Carry, None]:
        return step(carry, Block(tuple(sizes), list(row[0]), list(row[1]))), None

    if math.prod(counts) == 1:
        return visit(carry, table[0])[0]
    return lax.scan(visit, carry, table)[0]
