"""Adaptive pools. Windows of one length are a sliding pool; others are read through tap tables."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import data_format
from jaxkernels._src.ops.pool import argmax, tables, whole_image, xla
from jaxkernels._src.ops.pool.spec import AdaptiveSpec, PoolSpec
from jaxkernels._src.taps import sums
from jaxkernels._src.taps.table import Taps
from jaxkernels._src.windows import Sliding


def _as_sliding(spec: AdaptiveSpec, divisor: str | None) -> PoolSpec | None:
    pairs = list(zip(spec.sizes, spec.outs, strict=True))
    if any(size % out for size, out in pairs):
        return None
    axes = tuple(Sliding(size, size // out, size // out, 1, 0, 0, out) for size, out in pairs)
    return PoolSpec(axes, spec.channels_first, divisor)


def average(spec: AdaptiveSpec, x: jax.Array) -> jax.Array:
    if max(spec.outs) == 1:
        return whole_image.average(x, data_format.spatial_axes(x.ndim, spec.channels_first))
    if sliding := _as_sliding(spec, "window"):
        return xla.avg_pool(sliding, x)
    return sums.apply(x, tables.adaptive(spec, average=True))


def maximum(spec: AdaptiveSpec, x: jax.Array) -> jax.Array:
    if max(spec.outs) == 1:
        return whole_image.maximum(x, data_format.spatial_axes(x.ndim, spec.channels_first))
    if sliding := _as_sliding(spec, None):
        return xla.max_pool(sliding, x)
    return maximum_with_argmax(spec, x)[0]


def maximum_with_argmax(spec: AdaptiveSpec, x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`maximum`, and where each output lies in `x`."""
    if sliding := _as_sliding(spec, None):
        return xla.max_pool_with_argmax(sliding, x)
    windows = tables.adaptive(spec, average=False)
    found = jnp.zeros_like(x, jnp.int32) + argmax.positions(x.shape, list(windows))
    # Wide, so that the gradient is rounded once.
    y = x.astype(jnp.float32) if x.dtype in (jnp.float16, jnp.bfloat16) else x
    # The first row that holds a maximum, and the first place in that row, is the first of all.
    for axis, taps in reversed(windows.items()):
        y, slot = whole_image.maximum_with_argmax(_windows(y, axis, taps), [axis + 1])
        found = whole_image.follow(_windows(found, axis, taps), slot, [axis + 1])
        y, found = y.squeeze(axis + 1), found.squeeze(axis + 1)
    return y.astype(x.dtype), found


def _windows(x: jax.Array, axis: int, taps: Taps) -> jax.Array:
    """`x`, with an axis of windows and an axis of their elements in the place of `axis`."""
    index = taps.index.reshape(-1, 1)
    picked = sums.apply(x, {axis: Taps(taps.size, index, np.ones(index.shape))})
    return picked.reshape(*x.shape[:axis], *taps.index.shape, *x.shape[axis + 1 :])
