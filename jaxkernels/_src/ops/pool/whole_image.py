"""Global pools: reductions over whole axes."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.ops.pool import argmax


def average(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    total = x.sum(axes, arguments.accumulation_dtype(x.dtype), keepdims=True)
    return (total / math.prod(x.shape[axis] for axis in axes)).astype(x.dtype)


def maximum(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    function = autodiff.differentiated_as(
        lambda x: maximum_with_argmax(x, axes)[0], lambda x: _largest(x, axes), keep_value=False
    )
    y: jax.Array = function(x)
    return y


def maximum_with_argmax(x: jax.Array, axes: Sequence[int]) -> tuple[jax.Array, jax.Array]:
    """The maxima, and their flat positions within `axes`."""
    reduce = functools.partial(lax.reduce, dimensions=axes)
    y, found = (jnp.expand_dims(a, axes) for a in argmax.find(reduce, x, axes))
    return argmax.following(functools.partial(follow, axes=axes), x, y, found), found


def follow(x: jax.Array, found: jax.Array, axes: Sequence[int]) -> jax.Array:
    """The elements of `x` at the positions `found`."""
    return jnp.where(found == argmax.positions(x.shape, axes), x, 0).sum(
        axes, x.dtype, keepdims=True
    )


def _largest(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    def plain(x: jax.Array) -> jax.Array:
        return x.max(axes, keepdims=True)

    def keeping_nan(x: jax.Array) -> jax.Array:
        # On JAX 0.10.2's CPU backend, a large max reduction skips NaN. This sum is NaN only where
        # an element is.
        magnitude = jnp.abs(x).sum(axes, arguments.accumulation_dtype(x.dtype), keepdims=True)
        return jnp.where(jnp.isnan(magnitude), magnitude.astype(x.dtype), plain(x))

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return plain(x)
    y: jax.Array = lax.platform_dependent(x, cpu=keeping_nan, default=plain)
    return y
