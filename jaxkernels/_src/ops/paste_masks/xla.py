"""Pasting as two passes: each mask is stretched to the image's width, and then its rows are mixed.

The second pass is one loop that writes the result. All that is kept between them is as many rows as
the mask has.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, arrays, isolation


def frames(boxes: jax.Array) -> jax.Array:
    """Boxes as x, y, width, height. An empty, NaN or infinite one is moved out of the image."""
    low, extent = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    usable = (jnp.isfinite(extent) & (extent != 0)).all(axis=1, keepdims=True)
    return jnp.hstack([jnp.where(usable, low, -4), jnp.where(usable, extent, 1)])


def _locate(low: jax.Array, extent: jax.Array, cells: int, pixels: int) -> tuple[jax.Array, ...]:
    """For each pixel, the first of its two cells in the bordered mask, and the second's weight."""
    centres = arrays.along(jnp.arange(pixels, dtype=low.dtype) + 0.5, 1, 2)
    position = (centres - low[:, None]) / extent[:, None] * cells + 0.5
    # Outside, both cells are of the border: a weight of 0 would not stop a NaN.
    inside = (position >= 0) & (position < cells + 1)
    position = jnp.where(inside, position, cells + 1)
    cell = jnp.floor(position)
    return cell.astype(np.int32), position - cell


def _mix(axis: int, mask: jax.Array, cell: jax.Array, weight: jax.Array) -> jax.Array:
    first, second = (arrays.take(mask, axis, index) for index in (cell, cell + 1))
    weight = jnp.expand_dims(weight.astype(mask.dtype), 1 - axis)
    return first * (1 - weight) + second * weight


def paste(size: tuple[int, ...], masks: jax.Array, frames: jax.Array) -> jax.Array:
    """`(K, *size)` from `(K, height, width)` and the `(K, 4)` frames."""
    wide = arguments.accumulation_dtype(masks.dtype)
    x, y, width, height = jnp.unstack(frames, axis=1)
    bordered = jnp.pad(masks.astype(wide), ((0, 0), (1, 2), (1, 2)))
    strips = jax.vmap(functools.partial(_mix, 1))(
        bordered, *_locate(x, width, masks.shape[2], size[1])
    )

    def mix_rows(*arrays: jax.Array) -> jax.Array:
        return jax.vmap(functools.partial(_mix, 0))(*arrays).astype(masks.dtype)

    return isolation.isolated_on_cpu(mix_rows, strips, *_locate(y, height, masks.shape[1], size[0]))
