"""Tap tables as sums of gathers, which XLA fuses into one loop on a CPU or a GPU.

A table's transpose is a table too, so a gradient needs no scatter.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import export, lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.taps.table import Taps

# The most taps in one loop. 4x4 cubic taps take as long fused as in two passes (0.9 ms on
# 2x64x64x64); beyond that, passes win, and unrolling only costs compile time.
_MAX_UNROLLED = 16
# Smaller sums between two passes are not worth `in_halves`' extra launches.
_HALVED_ELEMENTS = 1 << 21


def apply(x: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    """The sums, in the order of `tables`. They are wide, unless nothing is summed."""
    passes: list[dict[int, Taps]] = [{}]
    for axis, table in tables.items():
        if passes[-1] and math.prod(t.slots for t in (table, *passes[-1].values())) > _MAX_UNROLLED:
            passes.append({})
        passes[-1][axis] = table
    return functools.reduce(_one_pass, passes, x)


def transposed(tables: Mapping[int, Taps]) -> dict[int, Taps]:
    return {axis: table.transposed for axis, table in reversed(list(tables.items()))}


def in_halves(x: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    """As `apply`, rounded to `x`'s type. The wide sums between passes take no more bytes than
    narrow ones would, since half of the outputs are done before the others start.
    """
    first, (axis, last) = next(iter(tables.values())), list(tables.items())[-1]
    fused = len(tables) == 1 or math.prod(t.slots for t in tables.values()) <= _MAX_UNROLLED
    is_wide = x.dtype == arguments.accumulation_dtype(x.dtype)
    # A symbolic size may turn out small.
    is_small = export.is_symbolic_dim(x.size) or x.size // first.size * first.out < _HALVED_ELEMENTS
    if fused or is_wide or is_small or last.out == 1:
        return apply(x, tables)

    def half(x: jax.Array, outputs: slice) -> jax.Array:
        index = last.index[outputs]
        low, high = int(index.min()), int(index.max()) + 1
        divisor = None if last.divisor is None else last.divisor[outputs]
        table = Taps(high - low, index - low, last.weight[outputs], divisor)
        rows = lax.slice_in_dim(x, low, high, axis=axis)
        return apply(rows, {**tables, axis: table}).astype(x.dtype)

    top, x = lax.optimization_barrier((half(x, slice(last.out // 2)), x))
    return jnp.concatenate([top, half(x, slice(last.out // 2, None))], axis)


def _weigh(values: jax.Array, weights: list[Any]) -> jax.Array:
    """`values` times `weights`, and exactly 0 for an unused slot, even if it reads NaN."""
    values = values.astype(weights[0].dtype) * functools.reduce(jnp.multiply, weights)
    used = [w != 0 for w in weights if not (isinstance(w, np.ndarray) and w.all())]
    return jnp.where(functools.reduce(jnp.logical_and, used), values, 0) if used else values


def weighted_sum(x: jax.Array, entries: Mapping[int, tuple[Any, Any]]) -> jax.Array:
    """For each axis, `entries` has an index and a weight, `(out, slots)`. They may be traced."""

    def term(slots: tuple[int, ...]) -> jax.Array:
        values, weights = x, []
        for (axis, (index, weight)), slot in zip(entries.items(), slots, strict=True):
            values = arrays.take(values, axis, index[:, slot])
            weights.append(arrays.along(weight[:, slot], axis, x.ndim))
        return _weigh(values, weights)

    counts = [index.shape[1] for index, _ in entries.values()]
    if math.prod(counts) <= _MAX_UNROLLED:
        return functools.reduce(jnp.add, map(term, itertools.product(*map(range, counts))))
    ((axis, (index, weight)),) = entries.items()
    weight = weight.reshape(*[1] * axis, *weight.shape, *[1] * (x.ndim - axis - 1))
    return _weigh(arrays.take(x, axis, index), [weight]).sum(axis + 1)


def _one_pass(x: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    if all(table.only_selects for table in tables.values()):
        # Nothing is summed, so integers pass through whole.
        for axis, table in tables.items():
            x = arrays.take(x, axis, table.index[:, 0])
        return x
    wide = arguments.accumulation_dtype(x.dtype)
    total = weighted_sum(x, {a: (t.index, t.weight.astype(wide)) for a, t in tables.items()})
    for axis, table in tables.items():
        if table.divisor is not None:
            total /= arrays.along(table.divisor, axis, x.ndim).astype(wide)
    return total
