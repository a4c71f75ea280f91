"""Tap tables as slices and matrix products, for a TPU, which gathers one element at a time.

A table is a banded matrix. A long axis is multiplied a block of outputs at a time, each by the
window of the inputs that it reads.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.taps.table import Taps

# The most entries in one block of the matrix.
_MAX_ENTRIES = 1 << 20
# The most slices that a selection is joined from.
_MAX_SLICES = 32


def apply(x: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    """The sums, in the order of `tables`. They are wide, unless nothing is summed."""
    for axis, table in tables.items():
        sliced = _sliced(x, axis, table) if table.only_selects else None
        x = _divided(_multiply(x, axis, table), axis, table) if sliced is None else sliced
    return x


def transpose(g: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    g = g.astype(arguments.accumulation_dtype(g.dtype))
    for axis, table in reversed(list(tables.items())):
        if copies := _copies(table):
            g = g.reshape(*g.shape[:axis], table.size, copies, *g.shape[axis + 1 :]).sum(axis + 1)
        else:
            g = _multiply_transposed(_divided(g, axis, table), axis, table)
    return g


def _divided(x: jax.Array, axis: int, table: Taps) -> jax.Array:
    if table.divisor is None or table.only_selects:
        return x
    quotient: jax.Array = x / arrays.along(table.divisor, axis, x.ndim).astype(x.dtype)
    return quotient


def _copies(table: Taps) -> int:
    """How often the table repeats each input, or 0 if it does anything else."""
    copies, rest = divmod(table.out, table.size)
    if rest or not table.only_selects:
        return 0
    return copies * np.array_equal(table.index[:, 0], np.arange(table.out) // copies)


def _sliced(x: jax.Array, axis: int, taps: Taps) -> jax.Array | None:
    """What `taps` selects, if it repeats each input or is a few evenly spaced runs."""
    if copies := _copies(taps):
        return jnp.repeat(x, copies, axis)
    index = taps.index[:, 0]
    runs: list[tuple[int, int, int]] = []
    while len(index):
        if len(runs) == _MAX_SLICES:
            return None
        steps = np.diff(index)
        step = max(int(steps[0]), 1) if len(steps) else 1
        length = 1 + int(np.append(steps != step, True).argmax())
        runs.append((int(index[0]), int(index[length - 1]) + 1, step))
        index = index[length:]
    return jnp.concatenate([lax.slice_in_dim(x, *run, axis) for run in runs], axis)


def _band(table: Taps, dtype: Any) -> tuple[int, int, Callable[[Any], tuple[Any, jax.Array]]]:
    """A block's outputs and inputs, and `block(first output)`: its first input and its matrix."""

    def lows_and_width(count: int) -> tuple[Any, int]:
        if count == table.out:
            return np.zeros(1, np.int32), table.size
        firsts, used = np.arange(0, table.out, count), table.weight != 0
        lows = np.minimum.reduceat(np.where(used, table.index, table.size).min(1), firsts)
        highs = np.maximum.reduceat(np.where(used, table.index, 0).max(1), firsts)
        return lows.astype(np.int32), max(int((highs - lows).max()) + 1, 1)

    count = table.out if table.out * table.size <= _MAX_ENTRIES else min(table.out, 1 << 10)
    while count > 1 and count * lows_and_width(count)[1] > _MAX_ENTRIES:
        count //= 2
    lows, width = lows_and_width(count)

    def block(first: Any) -> tuple[Any, jax.Array]:
        low: Any = lax.dynamic_index_in_dim(lows, first // count, keepdims=False)
        low = np.int32(0) if width == table.size else jnp.minimum(low, table.size - width)
        inputs = low + jnp.arange(width, dtype=jnp.int32)[None]
        index, weight = (
            lax.dynamic_slice_in_dim(np.pad(a, ((0, -table.out % count), (0, 0))), first, count)
            for a in (table.index, table.weight.astype(dtype))
        )
        return low, jnp.where(index[..., None] == inputs[None], weight[..., None], 0).sum(1)

    return count, width, block


def _over_blocks(
    step: Any, like: jax.Array, dtype: Any, axis: int, extent: int, firsts: Any
) -> Any:
    """Folds `step(total, first output)` over the blocks, from zeros of `extent` along `axis`."""
    total = jnp.zeros_like(like, dtype, (*like.shape[:axis], extent, *like.shape[axis + 1 :]))
    if len(firsts) == 1:
        return step(total, firsts[0])
    return lax.scan(lambda total, first: (step(total, first), None), total, firsts)[0]


def _multiply(x: jax.Array, axis: int, table: Taps) -> jax.Array:
    dtype = x.dtype if table.only_selects else arguments.accumulation_dtype(x.dtype)
    count, width, block = _band(table, np.float32 if table.only_selects else dtype)
    product = _selection if table.only_selects else _product

    def step(y: jax.Array, first: Any) -> jax.Array:
        low, matrix = block(first)
        part = product(matrix, lax.dynamic_slice_in_dim(x, low, width, axis), axis)
        return lax.dynamic_update_slice_in_dim(y, part, first, axis)

    firsts = np.arange(0, table.out, count, dtype=np.int32)
    y = _over_blocks(step, x, dtype, axis, len(firsts) * count, firsts)
    return lax.slice_in_dim(y, 0, table.out, axis=axis)


def _multiply_transposed(g: jax.Array, axis: int, table: Taps) -> jax.Array:
    count, width, block = _band(table, g.dtype)
    g = jnp.pad(g, [(0, -table.out % count if i == axis else 0) for i in range(g.ndim)])

    def step(total: jax.Array, first: Any) -> jax.Array:
        low, matrix = block(first)
        part = _product(matrix.T, lax.dynamic_slice_in_dim(g, first, count, axis), axis)
        part += lax.dynamic_slice_in_dim(total, low, width, axis)
        return lax.dynamic_update_slice_in_dim(total, part, low, axis)

    firsts = np.arange(0, table.out, count, dtype=np.int32)
    total: jax.Array = _over_blocks(step, g, g.dtype, axis, table.size, firsts)
    return total


def _along(matrix: jax.Array, x: jax.Array, axis: int, **options: Any) -> jax.Array:
    return jnp.moveaxis(jnp.tensordot(x, matrix, (axis, 1), **options), -1, axis)


def _exact(matrix: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """The product of whole numbers below 256, which one bfloat16 pass gets exactly."""
    matrix, x = matrix.astype(jnp.bfloat16), x.astype(jnp.bfloat16)
    return _along(matrix, x, axis, precision="default", preferred_element_type=jnp.float32)


def _product(matrix: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """`matrix` along `axis`, where NaN and infinity reach only the outputs that weigh them.

    A plain product would spread them, times 0, over the whole axis. So they are counted apart.
    """
    x = x.astype(matrix.dtype)
    sums = _along(matrix, jnp.where(jnp.isfinite(x), x, 0), axis, precision="highest")
    count = _exact(matrix != 0, ~jnp.isfinite(x), axis)
    signs = _exact(jnp.sign(matrix), jnp.where(jnp.isinf(x), jnp.sign(x), 0), axis)
    # Infinities of one sign add up to that infinity, and any other mixture to NaN.
    special = jnp.where(signs == count, np.inf, jnp.where(signs == -count, -np.inf, np.nan))
    return jnp.where(count == 0, sums, special.astype(sums.dtype))


def _selection(matrix: jax.Array, x: jax.Array, axis: int) -> jax.Array:
    """The elements that a matrix of zeros and ones picks, a byte at a time to keep every bit."""
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, unsigned)
    shifts = np.arange(0, 8 * unsigned.itemsize, 8, dtype=unsigned)
    picked = sum(_exact(matrix, (bits >> s) & 255, axis).astype(unsigned) << s for s in shifts)
    return lax.bitcast_convert_type(picked, x.dtype)
