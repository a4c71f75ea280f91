"""Applies a tap table to each of several axes: the kernel of interpolation and of pooling.

XLA fuses a sum of gathers into one loop, and vectorises it along the axes after the gathered ones.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, fusion
from jaxkernels._src.taps import Taps

Tables = Mapping[int, Taps]

# The most taps in one loop. 4x4 cubic taps take as long fused as in two passes (0.9 ms on
# 2x64x64x64); beyond that, passes win, and unrolling only costs compile time.
MAX_UNROLLED = 16
# float32 lanes in an AVX2 register. Gathering shorter runs than this is scalar code.
_LANES = 8


def take(x: jax.Array, axis: int, index: Any) -> jax.Array:
    """`x` indexed along `axis`, with indices that are known to be in range."""
    where = (slice(None),) * (axis % x.ndim) + (index,)
    return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def take_or_zero(x: jax.Array, axis: int, index: Any, real: Any) -> jax.Array:
    """`x` indexed along `axis` with a vector, and 0 where `real` is false."""
    taken = take(x, axis, index.clip(0, x.shape[axis] - 1))
    return jnp.where(along(real, axis, x.ndim), taken, 0)


def along(values: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along `axis` of an `ndim`-axis array."""
    return values.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])


@dataclasses.dataclass(frozen=True)
class _Column:
    """One slot of one table. `index` and `weight` are traced when a loop picks the slot."""

    axis: int
    index: Any
    weight: Any
    masked: bool
    weighted: bool


@dataclasses.dataclass(frozen=True)
class Tap:
    """One slot from each table of a pass."""

    columns: Sequence[_Column]

    def read(self, x: jax.Array) -> jax.Array:
        """What this tap reads for every output; where it is unused, what another tap reads."""
        for column in self.columns:
            x = take(x, column.axis, column.index)
        return x

    def weigh(self, values: jax.Array) -> jax.Array:
        """`values` times this tap's weight, and exactly 0 where it is unused."""
        weights = [(c, along(c.weight, c.axis, values.ndim)) for c in self.columns]
        if factors := [jnp.asarray(w, values.dtype) for c, w in weights if c.weighted]:
            values = values * functools.reduce(jnp.multiply, factors)
        if used := [w != 0 for c, w in weights if c.masked]:
            values = jnp.where(functools.reduce(jnp.logical_and, used), values, 0)
        return values


def fold(
    tables: Tables,
    term: Callable[[Tap], jax.Array],
    combine: Callable[[jax.Array, jax.Array], jax.Array],
    identity: Any,
) -> jax.Array:
    """Combines `term(tap)` over every tap. A single long table becomes a loop."""

    def column(axis: int, index: Any, weight: Any, known: Any) -> _Column:
        masked, weighted = bool((known == 0).any()), not np.isin(known, (0, 1)).all()
        return _Column(axis, index, weight, masked, weighted)

    if len(tables) != 1 or min(taps.slots for taps in tables.values()) <= MAX_UNROLLED:
        columns = [
            [column(axis, i, w, w) for i, w in zip(taps.index.T, taps.weight.T, strict=True)]
            for axis, taps in tables.items()
        ]
        return functools.reduce(combine, (term(Tap(c)) for c in itertools.product(*columns)))

    ((axis, taps),) = tables.items()
    steps = -(-taps.slots // MAX_UNROLLED)
    filler = ((0, -taps.slots % steps), (0, 0))
    index = np.pad(taps.index.T, filler, mode="edge").reshape(steps, -1, taps.out)
    weight = np.pad(taps.weight.T, filler).reshape(index.shape)

    def step(total: jax.Array, slots: Any) -> tuple[jax.Array, None]:
        terms = (term(Tap([column(axis, i, w, weight)])) for i, w in zip(*slots, strict=True))
        return functools.reduce(combine, terms, total), None

    like = term(Tap([column(axis, index[0, 0], weight[0, 0], weight)]))
    return lax.scan(step, jnp.full_like(like, identity), (index, weight))[0]


def passes(tables: Tables, shape: Sequence[int]) -> list[Tables]:
    """Orders the axes and joins those that the CPU should gather in one loop."""
    last = max(tables)

    def order(axis: int) -> float:
        # The last axis has the shortest runs, so it goes where the array is smallest.
        return 0 if axis == last else tables[axis].out / tables[axis].size - 1

    groups: list[dict[int, Taps]] = []
    joinable = False
    for axis in sorted(sorted(tables), key=order):
        vectorised = math.prod(shape[axis + 1 :]) >= _LANES
        slots = math.prod(taps.slots for taps in groups[-1].values()) if groups else 0
        if joinable and vectorised and slots * tables[axis].slots <= MAX_UNROLLED:
            groups[-1][axis] = tables[axis]
        else:
            groups.append({axis: tables[axis]})
        joinable = vectorised
    return list(groups)


def weighted_sum(x: jax.Array, tables: Tables, dtype: Any = None) -> jax.Array:
    """One pass over `tables`. Sums in float32 or wider, and rounds the result to `dtype`."""
    if all(taps.only_selects for taps in tables.values()):
        # Nothing is summed, so integers pass through whole.
        return fold(tables, lambda tap: tap.read(x), jnp.add, 0).astype(dtype or x.dtype)
    wide = arguments.accumulator(x.dtype)
    total = fold(tables, lambda tap: tap.weigh(tap.read(x).astype(wide)), jnp.add, 0)
    divisors = [
        jnp.asarray(along(taps.divisor, axis, x.ndim), wide)
        for axis, taps in tables.items()
        if taps.divisor is not None
    ]
    if divisors:
        total /= functools.reduce(jnp.multiply, divisors)
    return total.astype(dtype or wide)


def apply(x: jax.Array, tables: Tables) -> jax.Array:
    """Applies each table along its axis. The gradient applies the transposed tables."""
    tables = {axis: taps for axis, taps in tables.items() if not taps.is_identity}
    if not tables:
        return x
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return _apply(x, tables)
    return autodiff.linear(
        lambda x: _apply(x, tables),
        lambda g: _apply(g, {axis: taps.transposed for axis, taps in tables.items()}),
        x,
    )


def _apply(x: jax.Array, tables: Tables) -> jax.Array:
    *inner, last = passes(tables, x.shape)
    steps = [functools.partial(weighted_sum, tables=group) for group in inner]
    steps.append(functools.partial(weighted_sum, tables=last, dtype=x.dtype))
    for step in steps:
        x = fusion.isolated_on_cpu(step, x)
    return x
