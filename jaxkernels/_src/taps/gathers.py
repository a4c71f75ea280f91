"""Tap tables as sums of gathers, which XLA fuses into one loop on a CPU or a GPU.

A table's transpose is a table too, so a gradient needs no scatter, unless the program computes the
positions.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, arrays
from jaxkernels._src.taps.formula import Formula, Table

# The most taps in one loop. 4x4 cubic taps take as long fused as in two passes (0.9 ms on
# 2x64x64x64); beyond that, passes win, and unrolling only costs compile time.
_MAX_UNROLLED = 16


def apply(x: jax.Array, tables: Mapping[int, Table]) -> jax.Array:
    """The sums, in the order of `tables`. They are wide, unless nothing is summed."""
    passes: list[dict[int, Table]] = [{}]
    for axis, table in tables.items():
        if passes[-1] and math.prod(t.slots for t in (table, *passes[-1].values())) > _MAX_UNROLLED:
            passes.append({})
        passes[-1][axis] = table
    return functools.reduce(_one_pass, passes, x)


def transpose(g: jax.Array, tables: Mapping[int, Table]) -> jax.Array:
    known = {axis: t.transposed for axis, t in tables.items() if not isinstance(t, Formula)}
    if known:
        g = apply(g, dict(reversed(known.items())))
    for axis, table in tables.items():
        if isinstance(table, Formula):
            g = g.astype(arguments.accumulation_dtype(g.dtype))
            like = jnp.zeros_like(g, shape=(*g.shape[:axis], table.size, *g.shape[axis + 1 :]))
            (g,) = jax.linear_transpose(functools.partial(_one_pass, tables={axis: table}), like)(g)
    return g


def _entries(table: Table, dtype: Any) -> tuple[Any, Any]:
    """The index and the weight, `(out, slots)`."""
    if not isinstance(table, Formula):
        return table.index, table.weight.astype(dtype)
    outputs = jnp.arange(table.out, dtype=jnp.int32)[:, None]
    index = table.first(outputs) + jnp.arange(table.slots, dtype=jnp.int32)[None]
    return index, table.weights(outputs, index, dtype)


def _weigh(values: jax.Array, weights: list[Any]) -> jax.Array:
    """`values` times `weights`, and exactly 0 for an unused slot, even if it reads NaN."""
    values = values.astype(weights[0].dtype) * functools.reduce(jnp.multiply, weights)
    used = [w != 0 for w in weights if not (isinstance(w, np.ndarray) and w.all())]
    return jnp.where(functools.reduce(jnp.logical_and, used), values, 0) if used else values


def _one_pass(x: jax.Array, tables: Mapping[int, Table]) -> jax.Array:
    wide = arguments.accumulation_dtype(x.dtype)
    entries = {axis: _entries(table, wide) for axis, table in tables.items()}

    def read(slots: tuple[int, ...]) -> jax.Array:
        values = x
        for (axis, (index, _)), slot in zip(entries.items(), slots, strict=True):
            values = arrays.take(values, axis, index[:, slot])
        return values

    def term(slots: tuple[int, ...]) -> jax.Array:
        pairs = zip(entries.items(), slots, strict=True)
        return _weigh(read(slots), [arrays.along(w[:, s], a, x.ndim) for (a, (_, w)), s in pairs])

    if all(table.only_selects for table in tables.values()):
        # Nothing is summed, so integers pass through whole.
        return read((0,) * len(tables))
    if math.prod(table.slots for table in tables.values()) <= _MAX_UNROLLED:
        slots = itertools.product(*(range(table.slots) for table in tables.values()))
        total = functools.reduce(jnp.add, map(term, slots))
    else:
        ((axis, (index, weight)),) = entries.items()
        weight = weight.reshape(*[1] * axis, *weight.shape, *[1] * (x.ndim - axis - 1))
        total = _weigh(arrays.take(x, axis, index), [weight]).sum(axis + 1)
    for axis, table in tables.items():
        if table.divisor is not None:
            total /= arrays.along(table.divisor, axis, x.ndim).astype(wide)
    return total
