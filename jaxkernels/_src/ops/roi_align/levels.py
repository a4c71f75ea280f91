"""Which level of a feature pyramid each box is pooled from."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.ops.roi_align.spec import PADDING, PyramidSpec


def of_boxes(spec: PyramidSpec, boxes: jax.Array, given: jax.Array | None) -> jax.Array:
    """`(K,)` int32 places in the pyramid, and `PADDING` for a box that has none."""
    if given is not None:
        known = (given >= 0) & (given < len(spec.levels))
        return jnp.where(known, given.astype(np.int32), PADDING)
    x1, y1, x2, y2 = jnp.unstack(boxes.astype(arguments.accumulation_dtype(boxes.dtype)), axis=1)
    area = (x2 - x1) * (y2 - y1)
    levels = jnp.zeros_like(area, np.int32)
    # Comparing areas needs no logarithm, whose last bit differs between platforms.
    for least in spec.least_areas():
        levels += (area >= least).astype(np.int32)
    return jnp.where(area >= 0, levels, PADDING) if len(spec.levels) > 1 else levels


def sources(batch_indices: jax.Array, batch: int, levels: jax.Array | int) -> jax.Array:
    """Numbers the images of all levels in a row, and gives each box its own, or `PADDING`."""
    if batch_indices.dtype.itemsize < 4:
        batch_indices = batch_indices.astype(np.int32)
    known = (batch_indices >= 0) & (batch_indices < jnp.asarray(batch, batch_indices.dtype))
    return jnp.where(
        known & (levels >= 0), levels * batch + batch_indices.astype(np.int32), PADDING
    )
