"""Convolution with one input channel a group: a sum of shifted copies, with no matrix product."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, blocks, fusion, separable
from jaxkernels._src.conv_spec import ConvSpec
from jaxkernels._src.windows import Sliding

# The most taps in one loop; larger kernels take several steps.
_MAX_UNROLLED = 32


def convolve(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums of a channels-last convolution whose groups have one input channel each."""
    wide = arguments.accumulator(x.dtype)
    x = jnp.repeat(x.astype(wide), spec.out_channels // spec.groups, axis=-1)
    return autodiff.with_gradient(
        lambda x, weight: _correlate(spec.axes, _padded(spec.axes, x), weight),
        functools.partial(_backward, spec.axes),
        x,
        weight.astype(wide).reshape(-1, spec.out_channels),
    )


def _padded(
    axes: Sequence[Sliding], x: jax.Array, spacing: Sequence[int] | None = None
) -> jax.Array:
    """Exactly what the windows cover, of `x` with its elements `spacing` apart."""

    def pad(x: jax.Array) -> jax.Array:
        for position, axis in enumerate(axes, start=1):
            step = spacing[position - 1] if spacing else 1
            index, between = np.divmod(np.arange(axis.reach) - axis.low, step)
            real = (index >= 0) & (index < x.shape[position]) & (between == 0)
            x = separable.take_or_zero(x, position, index, real)
        return x

    return fusion.isolated(pad, x)


def _correlate(axes: Sequence[Sliding], padded: jax.Array, weight: jax.Array) -> jax.Array:
    """`weight` is `(taps, channels)`."""
    shifts = _shifts(axes)

    def total(terms: Sequence[jax.Array]) -> jax.Array:
        # Three chains of additions hide their latency: 1.3 ms for 1.6 on 2x8x28x28x96.
        chains = [functools.reduce(jnp.add, terms[i::3]) for i in range(min(3, len(terms)))]
        return functools.reduce(jnp.add, chains)

    def times(values: jax.Array, channel_weights: jax.Array) -> jax.Array:
        return values * separable.along(channel_weights, -1, values.ndim)

    def unrolled(padded: jax.Array, weight: jax.Array) -> jax.Array:
        def shifted(shift: Sequence[int]) -> jax.Array:
            spans = zip(shift, axes, strict=True)
            return padded[:, *(slice(s, s + a.reach - a.span + 1, a.stride) for s, a in spans)]

        return total([times(shifted(shift), w) for shift, w in zip(shifts, weight, strict=True)])

    if len(shifts) <= _MAX_UNROLLED:
        return fusion.isolated(unrolled, padded, weight)

    size = blocks.even_size(len(shifts), _MAX_UNROLLED)
    steps = np.arange(-(-len(shifts) // size) * size, dtype=np.int32).reshape(-1, size)

    def step(y: jax.Array, taps: jax.Array) -> tuple[jax.Array, None]:
        def add(y: jax.Array, padded: jax.Array, weight: jax.Array, index: Any, real: Any) -> Any:
            terms = []
            for i in range(size):
                values = padded
                for position, table in enumerate(index, start=1):
                    values = separable.take(values, position, table[i])
                term = times(values, weight[i])
                terms.append(term if steps[-1, i] < len(shifts) else jnp.where(real[i], term, 0))
            return y + total(terms)

        known = jnp.minimum(taps, len(shifts) - 1)
        index = [
            jnp.asarray(np.add.outer(shift, np.arange(a.out) * a.stride), jnp.int32)[known]
            for shift, a in zip(shifts.T, axes, strict=True)
        ]
        return fusion.isolated(add, y, padded, weight[known], index, taps == known), None

    shape = (padded.shape[0], *(axis.out for axis in axes), padded.shape[-1])
    return lax.scan(step, jnp.zeros_like(padded, shape=shape), steps)[0]


def _shifts(axes: Sequence[Sliding]) -> Any:
    """`(taps, rank)`: where each tap lies in its window."""
    taps = np.indices([axis.kernel for axis in axes]).reshape(len(axes), -1).T
    return taps * np.array([axis.dilation for axis in axes])


def _backward(
    axes: Sequence[Sliding], g: jax.Array, x: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    # The input's gradient is the convolution of the spaced-out cotangent with the flipped weight.
    reverse = [
        dataclasses.replace(axis, stride=1, low=axis.span - 1 - axis.low, out=axis.size)
        for axis in axes
    ]
    dx = _correlate(reverse, _padded(reverse, g, [axis.stride for axis in axes]), weight[::-1])
    return dx, _weight_gradient(axes, _padded(axes, x), g)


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
