"""The overlap of every box with every other, rounded step by step as in torchvision."""

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments


def _area(width: jax.Array, height: jax.Array) -> jax.Array:
    # The select changes no value. It keeps the product out of a fused multiply-add, after which a
    # box would not overlap itself by exactly 1.
    area = width * height
    return jnp.where(jnp.isnan(area), jnp.nan, area)


def _at_least_zero(extent: jax.Array) -> jax.Array:
    # Not `maximum`, which would halve the gradient of boxes that touch.
    return jnp.where(extent < 0, 0, extent)


def _quotient(a: jax.Array, b: jax.Array) -> jax.Array:
    """`a / b`. Where `b` is 0 its gradient is 0, so that masking such a pair leaves no NaN."""
    return jnp.where(b == 0, jax.lax.stop_gradient(a / b), a / jnp.where(b == 0, 1, b))


def pairwise(kind: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`(..., N, M)`, for boxes of one float type and with equally many axes."""
    ax1, ay1, ax2, ay2 = jnp.unstack(a[..., :, None, :], axis=-1)
    bx1, by1, bx2, by2 = jnp.unstack(b[..., None, :, :], axis=-1)
    intersection = _area(
        _at_least_zero(jnp.minimum(ax2, bx2) - jnp.maximum(ax1, bx1)),
        _at_least_zero(jnp.minimum(ay2, by2) - jnp.maximum(ay1, by1)),
    )
    union = _area(ax2 - ax1, ay2 - ay1) + _area(bx2 - bx1, by2 - by1) - intersection
    iou = _quotient(intersection, union)
    if kind == "iou":
        return iou
    hull = _area(
        _at_least_zero(jnp.maximum(ax2, bx2) - jnp.minimum(ax1, bx1)),
        _at_least_zero(jnp.maximum(ay2, by2) - jnp.minimum(ay1, by1)),
    )
    return iou - _quotient(hull - union, hull)


def box_iou(kind: str, a: jax.Array, b: jax.Array) -> jax.Array:
    wide = arguments.accumulation_dtype(a.dtype, b.dtype)
    is_one_float_type = a.dtype == b.dtype and jnp.issubdtype(a.dtype, jnp.floating)
    ndim = max(a.ndim, b.ndim)
    boxes = (jax.lax.broadcast_to_rank(x.astype(wide), ndim) for x in (a, b))
    return pairwise(kind, *boxes).astype(a.dtype if is_one_float_type else wide)
