"""Divides a sampler's queries into a few blocks, so that its memory follows that of its arrays.

The batch is never split or merged with another axis, so it can stay sharded.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arrays, dispatch

_T = TypeVar("_T")


class _Budget(NamedTuple):
    """The bytes that one block may gather: a multiple of the call's arrays, or else `least`."""

    multiple: int
    least: int


# A GPU's compiler fuses the gathers and the scatter, so what they move is never all in memory.
_FUSED = _Budget(multiple=6, least=1 << 28)
_STORED = _Budget(multiple=2, least=1 << 25)
# A tap's weight, row and their gradients take as much memory as this many channels.
_FEWEST_CHANNELS = 8


def _elements(shape: Sequence[Any]) -> int:
    """Under `jax.export` the batch size may be a symbol, which counts as 1."""
    return math.prod(1 if jax.export.is_symbolic_dim(extent) else extent for extent in shape)


def _size(queries: int, gathered: int, allowed: int) -> int:
    count = min(-(-gathered // allowed), queries)
    return -(-queries // count)


def sized(
    queries: int,
    taps: Sequence[Any],
    result: jax.ShapeDtypeStruct,
    rows: jax.Array,
    *others: jax.Array,
    run: Callable[..., _T],
    share: float = 1,
) -> Callable[..., _T]:
    """`run`, with the platform's number of queries in a block as its first argument.

    `taps` is the shape of all taps of the call that reads `rows` and `others`, and gives `result`.
    A block gets `share` of the usual budget.
    """
    held: list[Any] = [result, rows, *others]
    own = sum(_elements(a.shape) * a.dtype.itemsize for a in held)
    gathered = 4 * _elements(taps) * max(rows.shape[-1], _FEWEST_CHANNELS)
    fused, stored = (
        _size(queries, gathered, int(share * max(budget.multiple * own, budget.least)))
        for budget in (_FUSED, _STORED)
    )
    if fused == stored:
        return functools.partial(run, stored)
    forms = {"gpu": functools.partial(run, fused), "default": functools.partial(run, stored)}
    return functools.partial(dispatch.by_platform, **forms)


class Block(NamedTuple):
    """A run of axis 1. The last one moves back to end at the edge, so it repeats some queries."""

    size: int
    start: Any
    repeats: Any

    def read(self, x: jax.Array) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, self.start, self.size, 1, allow_negative_indices=False)

    def write(self, x: jax.Array, values: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            x, values, self.start, 1, allow_negative_indices=False
        )

    def once(self, values: jax.Array, repeated: Any = 0) -> jax.Array:
        """`values`, with `repeated` for the queries that an earlier block has covered."""
        fresh = jnp.arange(self.size, dtype=jnp.int32) >= self.repeats
        return jnp.where(arrays.along(fresh, 1, values.ndim), values, repeated)


def loop(step: Callable[[_T, Block], _T], carry: _T, queries: int, size: int) -> _T:
    """Folds `step` over the blocks of `size` that cover `queries`."""
    if size == queries:
        return step(carry, Block(size, np.int32(0), np.int32(0)))

    def visit(carry: _T, first: Any) -> tuple[_T, None]:
        start = jnp.minimum(first, queries - size)
        return step(carry, Block(size, start, first - start)), None

    return lax.scan(visit, carry, np.arange(0, queries, size, dtype=np.int32))[0]
