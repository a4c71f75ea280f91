"""Portable sliding pools, on `reduce_window`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, arrays, autodiff, data_format
from jaxkernels._src.ops.pool import argmax, routing, tables
from jaxkernels._src.ops.pool.spec import PoolSpec

_Pair = tuple[jax.Array, jax.Array]


def max_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    def maxima(x: jax.Array) -> jax.Array:
        reduce = functools.partial(_reduce, spec, identities=argmax.lowest(x.dtype))
        y = lax.platform_dependent(
            x,
            cpu=functools.partial(reduce, combine=_larger_or_nan),
            default=functools.partial(reduce, combine=lax.max),
        )
        return _zero_empty(spec, y)

    def with_argmax(x: jax.Array) -> jax.Array:
        return max_pool_with_argmax(spec, x)[0]

    y: jax.Array = autodiff.differentiated_as(with_argmax, maxima, keep_value=False)(x)
    return y


def max_pool_with_argmax(spec: PoolSpec, x: jax.Array) -> _Pair:
    """`max_pool`, and where each output lies in `x`."""
    axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    y, found = argmax.find(functools.partial(_reduce, spec), x, axes)
    follow = functools.partial(routing.follow, spec)
    return argmax.following(follow, x, _zero_empty(spec, y), found), found


def _zero_empty(spec: PoolSpec, y: jax.Array) -> jax.Array:
    axes = zip(data_format.spatial_axes(y.ndim, spec.channels_first), spec.axes, strict=True)
    filled = {p: tables.real_elements(a) > 0 for p, a in axes if tables.may_be_empty(a)}
    return argmax.zero_empty(y, filled)


def _larger_or_nan(a: jax.Array, b: jax.Array) -> jax.Array:
    """`lax.max`, spelled out: JAX 0.10.2 hands a plain one to a CPU library that skips NaN."""
    return lax.select((a > b) | (a != a), a, b)


def avg_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    wide = arguments.accumulation_dtype(x.dtype)
    total: jax.Array = _reduce(spec, x.astype(wide), wide.type(0), lax.add)
    axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    factors = [
        jnp.asarray(arrays.along(factor, axis, x.ndim), wide)
        for axis, factor in zip(axes, tables.divisors(spec, compact=True), strict=True)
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
