"""Which level of a feature pyramid each box is pooled from."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.ops.roi_align.spec import INVALID, PADDING, PyramidSpec


def _checked(indices: jax.Array, count: int) -> jax.Array:
    """As int32, with `INVALID` for what is neither in `[0, count)` nor `PADDING`."""
    if indices.dtype.itemsize < 4:
        indices = indices.astype(np.int32)
    lowest = PADDING if indices.dtype.kind == "i" else 0
    known = (indices >= lowest) & (indices < jnp.asarray(count, indices.dtype))
    return jnp.where(known, indices.astype(np.int32), INVALID)


def of_boxes(spec: PyramidSpec, boxes: jax.Array, given: jax.Array | None) -> jax.Array:
    """`(K,)` int32 places in the pyramid, or else `PADDING` or `INVALID`."""
    if given is not None:
        return _checked(given, len(spec.levels))
    x1, y1, x2, y2 = jnp.unstack(boxes.astype(arguments.accumulation_dtype(boxes.dtype)), axis=1)
    area = (x2 - x1) * (y2 - y1)
    levels = jnp.zeros_like(area, np.int32)
    # Comparing areas needs no logarithm, whose last bit differs between platforms.
    for least in spec.least_areas():
        levels += (area >= least).astype(np.int32)
    return jnp.where(area < 0, PADDING, levels) if len(spec.levels) > 1 else levels


def sources(
    boxes: jax.Array, batch_indices: jax.Array, batch: int, levels: jax.Array | int
) -> jax.Array:
    """Each box's image, numbered through all levels, or else `PADDING` or `INVALID`.

    A padding box may hold anything.
    """
    images = _checked(batch_indices, batch)
    is_invalid = (images == INVALID) | (levels == INVALID) | jnp.isnan(boxes).any(axis=1)
    numbers = jnp.where(is_invalid, INVALID, levels * batch + images)
    return jnp.where((images == PADDING) | (levels == PADDING), PADDING, numbers)
