"""The gradient of a sliding maximum, without a scatter.

Each input visits the windows that cover it, and takes the cotangent of those whose argmax it is.
Neighbouring inputs share their windows, so slices and broadcasts can line the two up. Where many
windows cover an input, the axes are done one at a time: the work then grows with the sum of the
window's extents, not their product.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, data_format
from jaxkernels._src.ops.pool import argmax
from jaxkernels._src.ops.pool.spec import PoolSpec
from jaxkernels._src.windows import Sliding

# More windows over one input than this are looked up in a loop.
_MAX_UNROLLED = 16


def follow(spec: PoolSpec, x: jax.Array, found: jax.Array) -> jax.Array:
    """The elements of `x` at the argmax `found`, and 0 for an empty window."""
    route = functools.partial(_route, spec)

    def pick(x: jax.Array, found: jax.Array) -> jax.Array:
        _, pull = jax.vjp(lambda g: route(g, found), jnp.zeros_like(x, shape=found.shape))
        picked: jax.Array = pull(x)[0]
        return picked

    return autodiff.linear(pick, route, x, found)


def _lags(axis: Sliding) -> list[int]:
    """The windows that may cover an input, counted back from the last to start at or before it.

    With 3 taps and stride 2, these are [0, 1]: input 4 lies in window 2, which starts there, and
    in window 1, which starts at input 2.
    """
    return sorted({tap * axis.dilation // axis.stride for tap in range(axis.kernel)})


def _route(spec: PoolSpec, g: jax.Array, found: jax.Array) -> jax.Array:
    """Adds each cotangent to the input at its argmax."""
    sums = g.astype(arguments.accumulation_dtype(g.dtype))
    axes = list(zip(data_format.spatial_axes(g.ndim, spec.channels_first), spec.axes, strict=True))
    few = math.prod(len(_lags(axis)) for axis in spec.axes) <= _MAX_UNROLLED
    pitch = math.prod(axis.size for axis in spec.axes)
    for group in [dict(axes)] if few else [dict([pair]) for pair in axes]:
        pitch //= math.prod(axis.size for axis in group.values())
        sums, found = _route_along(group, pitch, sums, found)
    return sums.astype(g.dtype)


def _route_along(
    axes: dict[int, Sliding], pitch: int, g: jax.Array, found: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Moves each cotangent, along `axes` only, from its window's position to that of its argmax.

    `found` holds flat indices, in which one step along the last of `axes` counts `pitch`. Returns
    the summed cotangents, and what is left of each index for the axes still to do.

    Take the height of an image. Windows in one column of the output cover the same input columns.
    If several have their maximum in the same input row, it is therefore the same element, so their
    cotangents can be added now and moved along the width together.
    """
    shape = [axes[i].size if i in axes else 1 for i in range(g.ndim)]
    rows = argmax.positions(shape, list(axes)) * pitch

    def look_up(lags: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        share, source = g, found
        for (position, axis), lag in zip(axes.items(), lags, strict=True):
            share = _over_inputs(share, 0, position, axis, lag)
            source = _over_inputs(source, argmax.NONE, position, axis, lag)
        in_row = (source >= rows) & (source < rows + pitch)
        return jnp.where(in_row, share, 0), jnp.where(in_row, source - rows, argmax.NONE)

    def add(totals: Any, lags: Sequence[Any]) -> tuple[jax.Array, jax.Array]:
        share, source = look_up(lags)
        return totals[0] + share, jnp.minimum(totals[1], source)

    first, *others = itertools.product(*map(_lags, axes.values()))
    if len(others) < _MAX_UNROLLED:
        return functools.reduce(add, others, look_up(first))
    return lax.scan(lambda *a: (add(*a), None), look_up(first), np.array(others, np.int32))[0]


def _over_inputs(y: jax.Array, fill: Any, position: int, axis: Sliding, lag: Any) -> jax.Array:
    """For each input `i` of an axis, `y` at window `(i + low) // stride - lag`, or else `fill`."""
    # Runs of `width` inputs share that window, so `y` is sliced and then repeated. Padding takes up
    # the first `skipped` places of the first run.
    latest, into = divmod(axis.low, axis.stride)
    width = min(axis.stride, axis.size)
    skipped = width - min(width, axis.stride - into)
    runs = -(-(skipped + axis.size) // width)
    before = max((axis.span - 1) // axis.stride - latest, 0)
    edges = [(0, 0, 0)] * y.ndim
    edges[position] = before, max(latest + runs - axis.out, 0), 0
    y, start = lax.pad(y, y.dtype.type(fill), edges), before + latest - lag
    if isinstance(lag, int):
        y = lax.slice_in_dim(y, start, start + runs, axis=position)
    else:
        y = lax.dynamic_slice_in_dim(y, start, runs, position, allow_negative_indices=False)
    y = jnp.repeat(y, width, position)
    return lax.slice_in_dim(y, skipped, skipped + axis.size, axis=position)
