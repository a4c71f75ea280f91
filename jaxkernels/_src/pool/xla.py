"""Portable sliding pools, on `reduce_window`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, data_format, separable
from jaxkernels._src.pool import tables, winners
from jaxkernels._src.pool.spec import PoolSpec

_Pair = tuple[jax.Array, jax.Array]


def max_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    filled = {p: tables.real_elements(a) > 0 for p, a in zip(axes, spec.axes, strict=True)}

    def maximum(x: jax.Array) -> jax.Array:
        reduce = functools.partial(_reduce, spec, identities=winners.lowest(x.dtype))
        y = lax.platform_dependent(
            x,
            cpu=functools.partial(reduce, combine=_larger_or_nan),
            default=functools.partial(reduce, combine=lax.max),
        )
        return winners.zero_empty(y, filled)

    def better(a: _Pair, b: _Pair) -> _Pair:
        tied = (a[0] == b[0]) | (jnp.isnan(a[0]) & jnp.isnan(b[0]))
        a_wins = jnp.where(tied, a[1] < b[1], (a[0] > b[0]) | jnp.isnan(a[0]))
        return lax.select(a_wins, a[0], b[0]), lax.select(a_wins, a[1], b[1])

    def find(x: jax.Array, _: jax.Array) -> jax.Array:
        places = jnp.zeros_like(x, jnp.int32) + winners.positions(x.shape, axes)
        found: jax.Array = _reduce(
            spec, (x, places), (winners.lowest(x.dtype), winners.NONE), better
        )[1]
        return found

    return winners.differentiable(x, axes, maximum, find)


def _larger_or_nan(a: jax.Array, b: jax.Array) -> jax.Array:
    """`lax.max`, spelled out: JAX 0.10.2 hands a plain one to a CPU library that skips NaN."""
    return lax.select((a > b) | (a != a), a, b)


def avg_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    wide = arguments.accumulator(x.dtype)
    total: jax.Array = _reduce(spec, x.astype(wide), wide.type(0), lax.add)
    axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    factors = [
        jnp.asarray(separable.along(factor, axis, x.ndim), wide)
        for axis, factor in zip(axes, tables.divisors(spec), strict=True)
    ]
    return (total / functools.reduce(jnp.multiply, factors)).astype(x.dtype)


def _reduce(spec: PoolSpec, operands: Any, identities: Any, combine: Any) -> Any:
    """`reduce_window` over one array or a tuple of them."""

    def per_axis(values: Sequence[Any], other: Any) -> tuple[Any, ...]:
        return (other, other, *values) if spec.channels_first else (other, *values, other)

    # Cropping comes first, since reduce_window's own negative padding has no gradient.
    kept, pads = [], []
    for axis in spec.axes:
        start = min(max(-axis.low, 0), axis.size)
        stop = max(start, min(axis.stop, axis.size + axis.overhang))
        low = min(max(axis.low, 0), axis.reach)
        kept.append(slice(start, stop))
        pads.append((low, axis.reach - low - (stop - start)))
    return lax.reduce_window(
        jax.tree.map(lambda x: x[per_axis(kept, slice(None))], operands),
        identities,
        combine,
        per_axis([axis.kernel for axis in spec.axes], 1),
        per_axis([axis.stride for axis in spec.axes], 1),
        per_axis(pads, (0, 0)),
        window_dilation=per_axis([axis.dilation for axis in spec.axes], 1),
    )
