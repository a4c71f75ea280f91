"""The kernel of `max_unpool`."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import autodiff, data_format, dispatch
from jaxkernels._src.pool import winners
from jaxkernels._src.pool.spec import AdaptiveSpec


def place(spec: AdaptiveSpec, x: jax.Array, indices: jax.Array) -> jax.Array:
    first, *_ = axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    size = math.prod(spec.outs)
    shape = (*x.shape[:first], *spec.outs, *x.shape[axes[-1] + 1 :])
    if not x.size:
        return jnp.zeros_like(x, shape=shape)
    x, indices = (lax.collapse(array, first, axes[-1] + 1) for array in (x, indices))
    inside = (indices >= 0) & (indices <= min(size - 1, jnp.iinfo(indices.dtype).max))
    indices = jnp.where(inside, indices.astype(jnp.int32), winners.NONE)

    def scatter(values: jax.Array, indices: jax.Array, combine: str) -> jax.Array:
        def plane(values: jax.Array, indices: jax.Array) -> jax.Array:
            places = jnp.zeros_like(values, shape=(size,)).at[indices]
            result: jax.Array = getattr(places, combine)(
                values, mode="drop", wrap_negative_indices=False
            )
            return result

        channel = 0 if spec.channels_first else 1
        return jax.vmap(jax.vmap(plane, channel, channel))(values, indices)

    def numbers(indices: jax.Array) -> jax.Array:
        """Each element's position, from 1."""
        return jnp.ones_like(indices) + winners.positions(indices.shape, [first])

    def keep_last(values: jax.Array, indices: jax.Array) -> jax.Array:
        last = scatter(numbers(indices), indices, "max")
        return jnp.where(winners.follow(last, indices, [first]) == numbers(indices), values, 0)

    def forward(x: jax.Array, indices: jax.Array) -> jax.Array:
        # Only the CPU scatters in order.
        return dispatch.by_platform(
            x,
            indices,
            cpu=lambda x, indices: scatter(x, indices, "set"),
            default=lambda x, indices: scatter(keep_last(x, indices), indices, "add"),
        )

    def backward(g: jax.Array, indices: jax.Array) -> jax.Array:
        return keep_last(winners.follow(g, indices, [first]), indices)

    if jnp.issubdtype(x.dtype, jnp.floating):
        return autodiff.linear(forward, backward, x, indices).reshape(shape)
    return forward(x, indices).reshape(shape)
