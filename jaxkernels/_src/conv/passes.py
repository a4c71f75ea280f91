"""The passes that turn a block of a convolution into a batch of matrix products, and back.

Images are `(*points, N, *spatial, C)`. An axis with Winograd tiles adds an axis of points, which
are independent products. A direct axis adds its taps to the contraction, as im2col does.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import fusion, separable
from jaxkernels._src.conv import winograd
from jaxkernels._src.conv.plan import Plan, Tiling


def total(terms: Iterable[jax.Array]) -> jax.Array:
    return functools.reduce(lax.add, terms)


def _tiled(plan: Plan) -> list[tuple[int, Tiling]]:
    """The axes with Winograd tiles, counted from an image's end."""
    return [(i - len(plan) - 1, t) for i, t in enumerate(plan) if t.tile > 1]


def _combine(parts: Sequence[jax.Array], matrix: Any, new_axis: int) -> jax.Array:
    """`matrix` times the list `parts`, with its rows on `new_axis`."""
    shape = (*parts[0].shape[:new_axis], len(matrix), *parts[0].shape[new_axis:])
    others = [axis for axis in range(len(shape)) if axis != new_axis]
    return total(
        lax.broadcast_in_dim(part, shape, others)
        * lax.broadcast_in_dim(column.astype(part.dtype), shape, [new_axis])
        for part, column in zip(parts, matrix.T, strict=True)
    )


def _spread(matrix: Any, step: int, axis: int, points: int, x: jax.Array) -> jax.Array:
    """Applies `matrix` every `step` along `axis`, and puts its rows after the `points` so far.

    There, and not in front, what the rows share stays in cache.
    """
    last = x.shape[axis] - matrix.shape[1] + 1
    parts = [lax.slice_in_dim(x, i, i + last, step, axis) for i in range(matrix.shape[1])]
    return _combine(parts, matrix, points)


def _collect(matrix: Any, axis: int, points: int, shape: Sequence[int], y: jax.Array) -> jax.Array:
    """The transpose of a `_spread` whose tiles do not overlap."""
    y = y.reshape(shape)
    parts = [lax.index_in_dim(y, i, points, keepdims=False) for i in range(len(matrix))]
    axis %= parts[0].ndim
    return lax.collapse(_combine(parts, matrix.T, axis + 1), axis, axis + 2)


def spread(plan: Plan, kind: str, x: jax.Array) -> jax.Array:
    """Winograd's transform of an `"input"`, a `"weight"` or the cotangent of an `"output"`."""
    for points, (axis, t) in enumerate(_tiled(plan)):
        matrix = getattr(winograd.transforms(t.tile), kind)
        x = fusion.isolated(functools.partial(_spread, matrix, t.tile, axis, points), x)
    return x


def collect(plan: Plan, kind: str, y: jax.Array, shape: Sequence[int]) -> jax.Array:
    """The transpose of `spread`, for an `"output"` or a `"weight"`. `y` is read as `shape`."""
    for points, (axis, t) in reversed(list(enumerate(_tiled(plan)))):
        matrix = getattr(winograd.transforms(t.tile), kind)
        y = fusion.isolated(functools.partial(_collect, matrix, axis, points, shape), y)
        shape = y.shape
    return y.reshape(shape)


def unfold(plan: Plan, v: jax.Array) -> jax.Array:
    """Puts the taps of the direct axes before the channels, in one pass."""
    first = v.ndim - 1 - len(plan)
    direct = [(first + i, t) for i, t in enumerate(plan) if t.tile == 1 and t.span > t.tiles]

    def gather(v: jax.Array) -> jax.Array:
        for axis, t in reversed(direct):
            starts = np.arange(t.tiles, dtype=np.int32) * t.axis.stride
            if axis == v.ndim - 2 and t.axis.dilation == 1:
                # Neighbouring taps are one run of memory, which vectorises even with 3 channels.
                run = functools.partial(
                    lax.dynamic_slice_in_dim,
                    lax.collapse(v, axis),
                    slice_size=t.taps * v.shape[-1],
                    axis=axis,
                    allow_negative_indices=False,
                )
                v = jax.vmap(run, out_axes=axis)(starts * v.shape[-1])
            else:
                taps = np.arange(t.taps, dtype=np.int32) * t.axis.dilation
                v = separable.take(v, axis, np.add.outer(starts, taps))
                v = jnp.moveaxis(v, axis + 1, first + len(plan))
        return v

    return fusion.isolated(gather, v) if direct else v


def fold(plan: Plan, batch: int, channels: int, columns: jax.Array) -> jax.Array:
    """The transpose of `unfold` for a direct plan, rounded up to whole strides."""
    rank = len(plan)
    shifts = [-(-t.axis.span // t.axis.stride) for t in plan]

    def add_overlaps(axes: Sequence[int], shape: Sequence[int], v: jax.Array) -> jax.Array:
        """Along `axes`, turns outputs and taps into cells of one stride and places in a cell."""

        def shifted(steps: Sequence[int]) -> jax.Array:
            edges = [(0, 0, 0)] * len(shape)
            for i, step in zip(axes, steps, strict=True):
                a = plan[i].axis
                edges[1 + i] = (step, shifts[i] - 1 - step, 0)
                edges[1 + rank + i] = (
                    -step * a.stride,
                    (step + 1) * a.stride - a.span,
                    a.dilation - 1,
                )
            return lax.pad(v.reshape(shape), v.dtype.type(0), edges)

        v = total(map(shifted, itertools.product(*(range(shifts[i]) for i in axes))))
        if axes[-1] < rank - 1:
            return v
        v = v.transpose(0, *(j for i in range(1, rank + 1) for j in (i, rank + i)), v.ndim - 1)
        return v.reshape(v.shape[0], *np.multiply(v.shape[1:-1:2], v.shape[2:-1:2]), channels)

    shape = (batch, *(t.tiles for t in plan), *(t.taps for t in plan), channels)
    at_once = math.prod(shifts) <= separable.MAX_UNROLLED
    for axes in [range(rank)] if at_once else [[i] for i in range(rank)]:
        columns = fusion.isolated(functools.partial(add_overlaps, axes, shape), columns)
        shape = columns.shape
    return columns
