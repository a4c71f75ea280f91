"""Convolution with one input channel a group: a sum of shifted copies, with no matrix product."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import blocks, epilogue, fusion, separable
from jaxkernels._src.conv_spec import ConvSpec
from jaxkernels._src.windows import Sliding

# The most taps in one loop; larger kernels take several steps.
_MAX_UNROLLED = 32


def forward(spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """The sums of a channels-last convolution, in the wide type of `weight`."""
    padded = _padded(spec.axes, x, weight)
    return _correlate(spec.axes, padded, weight.reshape(-1, spec.out_channels), bias)


def backward(spec: ConvSpec, g: jax.Array, x: jax.Array, weight: jax.Array) -> list[jax.Array]:
    """The wide gradients of `x` and `weight`."""
    taps = weight.reshape(-1, spec.out_channels)
    if all(axis.stride == 1 for axis in spec.axes):
        reverse = [axis.reversed for axis in spec.axes]
        dx = _correlate(reverse, _padded(reverse, g, taps), taps[::-1], None)
    else:
        dx = _strided_input_gradient(spec.axes, g, taps)
    if spec.out_channels > spec.groups:
        dx = dx.reshape(*x.shape, spec.out_channels // spec.groups).sum(-1)
    return [dx, _weight_gradient(spec.axes, _padded(spec.axes, x, taps), g).reshape(weight.shape)]


def _padded(axes: Sequence[Sliding], x: jax.Array, weight: jax.Array) -> jax.Array:
    """Exactly what the windows cover, with the type and the output channels of `weight`."""
    dtype, copies = weight.dtype, weight.shape[-1] // x.shape[-1]

    def pad(x: jax.Array) -> jax.Array:
        for position, axis in enumerate(axes, start=1):
            index = np.arange(axis.reach) - axis.low
            x = separable.take_or_zero(x, position, index, (index >= 0) & (index < axis.size))
        return jnp.repeat(x.astype(dtype), copies, axis=-1)

    return fusion.isolated(pad, x)


def _total(terms: Sequence[jax.Array]) -> jax.Array:
    # Three chains of additions hide their latency: 1.3 ms for 1.6 on 2x8x28x28x96.
    chains = [functools.reduce(jnp.add, terms[i::3]) for i in range(min(3, len(terms)))]
    return functools.reduce(jnp.add, chains)


def _correlate(
    axes: Sequence[Sliding], padded: jax.Array, weight: jax.Array, bias: jax.Array | None
) -> jax.Array:
    """`weight` is `(taps, channels)`."""
    shifts = _shifts(axes)

    def unrolled(padded: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
        def term(shift: Sequence[int], factors: jax.Array) -> jax.Array:
            spans = zip(shift, axes, strict=True)
            values = padded[:, *(slice(s, s + a.reach - a.span + 1, a.stride) for s, a in spans)]
            return jnp.multiply(values, separable.along(factors, -1, values.ndim))

        return epilogue.add_bias(_total(list(map(term, shifts, jnp.unstack(weight)))), bias)

    if len(shifts) <= _MAX_UNROLLED:
        return fusion.isolated(unrolled, padded, weight, bias)

    def term(index: Any, padded: jax.Array, weight: jax.Array) -> jax.Array:
        tap, *places = index
        for position, place in enumerate(places, start=1):
            padded = separable.take(padded, position, place)
        return jnp.multiply(
            padded, separable.along(separable.take(weight, 0, tap), -1, padded.ndim)
        )

    starts = [np.arange(axis.out) * axis.stride for axis in axes]
    tables = [np.arange(len(shifts))[:, None], *map(np.add.outer, shifts.T, starts)]
    return epilogue.add_bias(_sum_over(tables, term, padded, weight), bias)


def _sum_over(
    tables: Sequence[Any], term: Callable[..., jax.Array], *arrays: jax.Array
) -> jax.Array:
    """The sum of `term(rows, *arrays)` over the rows of int `tables`, several terms a pass."""
    count = len(tables[0])
    size = blocks.even_size(count, _MAX_UNROLLED)
    steps = np.arange(-(-count // size) * size).reshape(-1, size)
    stacked = [table[np.minimum(steps, count - 1)].astype(np.int32) for table in tables]

    def add(sums: Any, rows: Any, real: Any, *arrays: jax.Array) -> jax.Array:
        terms = [term([row[i] for row in rows], *arrays) for i in range(size)]
        for i in np.flatnonzero(steps[-1] >= count):
            terms[i] = jnp.where(real[i], terms[i], 0)
        return _total(terms if sums is None else [sums, *terms])

    def step(sums: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
        return fusion.isolated(add, sums, *inputs, *arrays), None

    if len(steps) == 1:
        return fusion.isolated(functools.partial(add, None, [s[0] for s in stacked], None), *arrays)
    zeros = jnp.zeros_like(term([table[0, 0] for table in stacked], *arrays))
    return lax.scan(step, zeros, (stacked, steps < count))[0]


def _shifts(axes: Sequence[Sliding]) -> Any:
    """`(taps, rank)`: where each tap lies in its window."""
    taps = np.indices([axis.kernel for axis in axes]).reshape(len(axes), -1).T
    return taps * np.array([axis.dilation for axis in axes])


def _strided_input_gradient(axes: Sequence[Sliding], g: jax.Array, weight: jax.Array) -> jax.Array:
    """Each input looks up the few taps that met it, so no zeros are put between the outputs."""
    tables = []
    for axis in axes:
        reach = np.arange(axis.kernel)[:, None] * axis.dilation
        output, rest = np.divmod(np.arange(axis.size) + axis.low - reach, axis.stride)
        met = (rest == 0) & (output >= 0) & (output < axis.out)
        tap = np.argsort(~met, axis=0, kind="stable")[: max(met.sum(axis=0).max(), 1)]
        output, met = (np.take_along_axis(a, tap, 0) for a in (output.clip(0, axis.out - 1), met))
        tables.append((output, tap, met))
    slots = np.indices([len(table[0]) for table in tables]).reshape(len(axes), -1)

    def term(rows: Any, g: jax.Array, weight: jax.Array) -> jax.Array:
        factors, used = weight.reshape(1, *(axis.kernel for axis in axes), -1), []
        for i in range(len(axes)):
            output, tap, met = rows[3 * i : 3 * i + 3]
            g, factors = separable.take(g, i + 1, output), separable.take(factors, i + 1, tap)
            used.append(separable.along(met != 0, i + 1, g.ndim))
        return jnp.where(functools.reduce(jnp.logical_and, used), g * factors, 0)

    rows = [column[slot] for table, slot in zip(tables, slots, strict=True) for column in table]
    return _sum_over(rows, term, g, weight)


def _weight_gradient(axes: Sequence[Sliding], padded: jax.Array, g: jax.Array) -> jax.Array:
    """Sums a few rows of the output at a time, since XLA does not vectorise a long reduction."""
    *outer, last = axes
    pitch = np.array([math.prod(a.reach for a in outer[i + 1 :]) for i in range(len(outer))], int)
    rows = np.indices([a.out for a in outer]).reshape(len(outer), -1).T
    row_starts = (rows * [a.stride for a in outer]) @ pitch
    row_shifts = (_shifts(outer) @ pitch).astype(np.int32)
    columns = np.add.outer(
        np.arange(last.kernel) * last.dilation, np.arange(last.out) * last.stride
    )
    padded, g = (lax.collapse(array, 1, len(axes)) for array in (padded, g))
    size = blocks.even_size(len(rows), separable.MAX_UNROLLED)

    def add(sums: jax.Array, padded: jax.Array, g: jax.Array, index: jax.Array) -> jax.Array:
        for i in range(size):
            inputs = separable.take(separable.take(padded, 1, index[i]), 2, columns)
            sums += inputs * g[:, i, None, None]
        return sums

    def step(sums: jax.Array, block: blocks.Block) -> jax.Array:
        index = block.read(jnp.asarray(np.add.outer(row_starts, row_shifts)[None], jnp.int32))[0]
        rows = fusion.isolated(lambda g, b: b.once(b.read(g)), g, block)
        return fusion.isolated(add, sums, padded, rows, index)

    sums = jnp.zeros_like(g, shape=(g.shape[0], len(row_shifts), *columns.shape, g.shape[-1]))
    sums = blocks.loop(step, sums, [len(rows)], [size])
    return sums.sum((0, 3)).reshape(-1, g.shape[-1])
