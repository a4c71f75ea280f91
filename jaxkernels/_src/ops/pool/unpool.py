"""The kernel of `max_unpool`. Each image is one flat array, which XLA scatters into fastest."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import autodiff, data_format, dispatch
from jaxkernels._src.ops.pool import argmax
from jaxkernels._src.ops.pool.spec import AdaptiveSpec


def _read(images: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.take_along_axis(images, targets, 1, mode="fill", fill_value=0)


def place(spec: AdaptiveSpec, x: jax.Array, indices: jax.Array) -> jax.Array:
    axes = data_format.spatial_axes(x.ndim, spec.channels_first)
    shape = (*x.shape[: axes[0]], *spec.outs, *x.shape[axes[-1] + 1 :])
    if 0 in x.shape:
        return jnp.zeros_like(x, shape=shape)
    pixels, channel_axis = math.prod(spec.outs), 1 if spec.channels_first else x.ndim - 1
    inside = (indices >= 0) & (indices <= min(pixels - 1, jnp.iinfo(indices.dtype).max))
    pixel, channel = (
        indices.astype(jnp.int32),
        lax.broadcasted_iota(jnp.int32, x.shape, channel_axis),
    )
    flat = channel * pixels + pixel if spec.channels_first else pixel * x.shape[-1] + channel
    targets = lax.collapse(jnp.where(inside, flat, argmax.NONE), 1)

    def scatter(values: jax.Array, targets: jax.Array, combine: str) -> jax.Array:
        def image(values: jax.Array, targets: jax.Array) -> jax.Array:
            places = jnp.zeros_like(values, shape=(math.prod(shape[1:]),)).at[targets]
            result: jax.Array = getattr(places, combine)(
                values, mode="drop", wrap_negative_indices=False
            )
            return result

        return jax.vmap(image)(values, targets)

    def keep_last(values: jax.Array, targets: jax.Array) -> jax.Array:
        numbers = jnp.ones_like(targets) + argmax.positions(targets.shape, [1])
        last = _read(scatter(numbers, targets, "max"), targets)
        return jnp.where(last == numbers, values, 0)

    def forward(x: jax.Array, targets: jax.Array) -> jax.Array:
        # Only the CPU scatters in order.
        return dispatch.by_platform(
            x,
            targets,
            cpu=lambda x, targets: scatter(x, targets, "set"),
            default=lambda x, targets: scatter(keep_last(x, targets), targets, "add"),
        )

    def backward(g: jax.Array, targets: jax.Array) -> jax.Array:
        return keep_last(_read(g, targets), targets)

    if jnp.issubdtype(x.dtype, jnp.floating):
        return autodiff.linear(forward, backward, lax.collapse(x, 1), targets).reshape(shape)
    return forward(lax.collapse(x, 1), targets).reshape(shape)
