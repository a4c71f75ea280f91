"""Global pools: reductions over every spatial axis."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, dispatch, fusion
from jaxkernels._src.pool import winners

# XLA's CPU reductions take no fused input, so each term of one costs a pass over the image. One
# loop that first folds this many slices together is 2 to 6 times as fast; 8 were slower.
_SLICES = 16

_Term = Callable[..., jax.Array]


def average(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    total = x.sum(axes, arguments.accumulator(x.dtype), keepdims=True)
    return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def maximum(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.max(axes, keepdims=True)
    pixels = math.prod(x.shape[axis] for axis in axes)
    portable = functools.partial(_maximum, axes, _unfolded)
    # Slices shorter than a few vectors lose: 3.0 ms for 1.4 on channels-first 32x2048x7x7.
    if pixels < _SLICES or math.prod(x.shape[axes[0] :]) < 12 * _SLICES:
        return portable(x)
    return dispatch.by_platform(x, cpu=functools.partial(_maximum, axes, _folded), default=portable)


def _maximum(axes: Sequence[int], fold: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
    def largest(x: jax.Array) -> jax.Array:
        part = fold(axes, lax.max, lambda values, _: values, x)
        # On JAX 0.10.2's CPU backend, a large max reduction skips NaN. This sum is NaN only where
        # an element is.
        magnitude = jnp.abs(part).sum(axes, arguments.accumulator(x.dtype), keepdims=True)
        y = part.max(axes, keepdims=True)
        return jnp.where(jnp.isnan(magnitude), magnitude.astype(x.dtype), y.astype(x.dtype))

    def find(x: jax.Array, y: jax.Array) -> jax.Array:
        found = fold(axes, lax.min, lambda values, at, y: winners.candidates(values, y, at), x, y)
        # The CPU reduces floats four times as fast, and float32 holds such positions exactly.
        if math.prod(x.shape[axis] for axis in axes) <= 1 << 24:
            found = found.astype(jnp.float32)
        return found.min(axes, keepdims=True).astype(jnp.int32)

    def route(g: jax.Array, found: jax.Array) -> jax.Array:
        return jnp.where(found == winners.positions(x.shape, axes), g, 0)

    return winners.differentiable(x, axes, largest, find, route)


def _unfolded(
    axes: Sequence[int], combine: winners.Binary, term: _Term, x: jax.Array, *others: jax.Array
) -> jax.Array:
    return term(x, winners.positions(x.shape, axes), *others)


def _folded(
    axes: Sequence[int], combine: winners.Binary, term: _Term, x: jax.Array, *others: jax.Array
) -> jax.Array:
    """`term(values, positions, *others)` of slices of the pixels, combined. They may overlap."""
    pixels = math.prod(x.shape[axis] for axis in axes)
    length = -(-pixels // _SLICES)
    starts = dict.fromkeys(min(index * length, pixels - length) for index in range(_SLICES))

    def stage(x: jax.Array, *others: jax.Array) -> jax.Array:
        wide = arguments.accumulator(x.dtype)
        x, *flat = (lax.collapse(a, axes[0], axes[-1] + 1) for a in (x, *others))
        flat = [other.astype(wide) for other in flat]
        slices = [lax.slice_in_dim(x, start, start + length, axis=axes[0]) for start in starts]
        places = winners.positions(slices[0].shape, axes[:1])
        terms = (
            term(values.astype(wide), places + start, *flat)
            for values, start in zip(slices, starts, strict=True)
        )
        return functools.reduce(combine, terms)

    return jnp.expand_dims(fusion.isolated(stage, x, *others), axes[:-1])
