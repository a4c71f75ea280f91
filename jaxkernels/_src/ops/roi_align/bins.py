"""Where the samples of each box lie. A step takes the same few samples from every bin."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arrays
from jaxkernels._src.ops.roi_align.spec import HUGE, SPARE_SAMPLES, RoiSpec
from jaxkernels._src.sampler import resample, stencils

CORNERS = 4


class Bins(NamedTuple):
    """Pairs run y, x."""

    # (K, 2, 2), in pixels: where the first bin starts, and the extents of a bin.
    frame: jax.Array
    # (K, 2): the samples of a bin along each axis, or 0 for a box that gives zeros.
    samples: jax.Array
    # (K, 3): the height and the width of the box's image, and its first row.
    image: jax.Array


# Rounding decides whether a sample on the cut-off counts, so each step rounds as in torchvision.
# No NaN reaches these selects: they keep XLA from using a reciprocal or a fused multiply-add.
def _quotient(a: jax.Array, b: Any) -> jax.Array:
    return a / jnp.where(jnp.isnan(a), 1, b)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.where(jnp.isnan(a * b), 0, a * b)


def divide(spec: RoiSpec, boxes: jax.Array, batch_indices: jax.Array, batch: int) -> Bins:
    corners = boxes.reshape(boxes.shape[0], 2, 2)[..., ::-1] * spec.spatial_scale
    known = (batch_indices >= 0) & (batch_indices < batch)
    valid = (known & (abs(corners) < HUGE).all(axis=(1, 2)))[:, None]
    corners = jnp.where(valid[..., None], corners, 0) - (0.5 if spec.aligned else 0)
    start, extent = corners[:, 0], corners[:, 1] - corners[:, 0]
    if not spec.aligned:
        extent = jnp.where(extent < 1, 1, extent)
    outs = np.array([spec.outs], np.int32)
    # In integers: XLA divides floats by a reciprocal, which takes 21 / 7 above 3.
    samples = spec.sampling_ratio or -(-jnp.ceil(extent).astype(jnp.int32).clip(min=0) // outs)
    extent = _quotient(extent, outs.astype(extent.dtype))
    height, width = spec.sizes
    first_row = jnp.where(known, batch_indices, 0) * (height * width)
    return Bins(
        jnp.stack([start, extent], axis=1),
        jnp.where(valid, jnp.full(extent.shape, samples, jnp.int32), 0),
        jnp.stack(jnp.broadcast_arrays(np.int32(height), np.int32(width), first_row), axis=1),
    )


def samples_per_step(spec: RoiSpec) -> int:
    if spec.sampling_ratio is None or spec.reduction == "max":
        return 1
    return resample.largest_divisor(spec.sampling_ratio**2, resample.MAX_UNROLLED // CORNERS)


def _visited(spec: RoiSpec, samples: jax.Array) -> jax.Array:
    """Many adaptive samples lie a pixel apart, so the image's extent bounds those within it."""
    if spec.sampling_ratio is not None:
        return samples
    return jnp.minimum(samples, np.array([spec.sizes], np.int32) + SPARE_SAMPLES)


def _skipped(
    start: jax.Array, extent: jax.Array, total: jax.Array, visited: jax.Array
) -> jax.Array:
    """How many of a bin's adaptive samples, all before the image, are not visited."""
    before = jnp.floor((-1 - start) * total / jnp.maximum(extent, 1)) - 1
    return lax.stop_gradient(before.clip(0, total - visited.astype(total.dtype)))


def tables(spec: RoiSpec, frame: jax.Array, samples: jax.Array) -> list[jax.Array]:
    """For a kernel: the samples that each box visits, `(K, 2)`, and for each axis `(K, bins, 4)`.

    Those hold where a bin starts, its extent, its samples, and how many of them are skipped.
    """
    visited = _visited(spec, samples)

    def along(axis: int) -> jax.Array:
        total = samples[:, axis, None].clip(min=1).astype(frame.dtype)
        extent, number = frame[:, 1, axis, None], jnp.arange(spec.outs[axis], dtype=frame.dtype)
        start = frame[:, 0, axis, None] + _product(number[None], extent)
        skipped = _skipped(start, extent, total, jnp.maximum(visited[:, axis, None], 1))
        return jnp.stack(jnp.broadcast_arrays(start, extent, total, skipped), axis=-1)

    return [visited, along(0), along(1)]


def steps(spec: RoiSpec, samples: jax.Array) -> Any:
    """The steps that each box takes; one int for all, if the ratio is fixed."""
    if spec.sampling_ratio is None:
        count: Any = _visited(spec, samples).prod(axis=1, dtype=jnp.int32)
    else:
        count = spec.sampling_ratio**2 // samples_per_step(spec)
    return count * CORNERS if spec.max_of_corners else count


def locate(
    spec: RoiSpec,
    dtype: Any,
    frame: jax.Array,
    samples: jax.Array,
    image: jax.Array,
    step: jax.Array,
) -> stencils.Stencil:
    """One step's stencil, `(1, taps, K, *size)`. For an average, its weights hold the divisor."""

    def per_box(values: jax.Array) -> jax.Array:
        return values.reshape(1, 1, 1, -1, 1, 1)

    corner, count = step % CORNERS, samples_per_step(spec)
    step = step // CORNERS if spec.max_of_corners else step
    sample = arrays.along(step * count + jnp.arange(count, dtype=jnp.int32), 2, 6)
    visited = [per_box(v) for v in jnp.unstack(_visited(spec, samples), axis=1)]
    live = sample < visited[0] * visited[1]

    # The boxes that fill up a block have an image of no extent.
    sizes = [per_box(image[:, axis]).clip(min=1) for axis in range(2)]

    def side(axis: int, index: jax.Array, pitch: Any) -> stencils.Side:
        start, extent = map(per_box, jnp.unstack(frame[..., axis], axis=1))
        size = sizes[axis]
        end: Any = size.astype(frame.dtype)
        total = per_box(samples[:, axis]).clip(min=1).astype(frame.dtype)
        number = arrays.along(jnp.arange(spec.outs[axis], dtype=frame.dtype), 4 + axis, 6)
        start += _product(number, extent)
        index = index.astype(frame.dtype)
        if spec.sampling_ratio is None:
            index += _skipped(start, extent, total, visited[axis])
        position = start + _quotient((index + 0.5) * extent, total)
        near = live & (position >= -1) & (position <= end)
        weight, cell = stencils.taps(stencils.clamp(position, 0, end - 1), "linear")
        if spec.reduction == "avg":
            weight /= total
        return stencils.side(weight, jnp.minimum(cell, size - 1), near, size, pitch)

    row, column = jnp.divmod(sample, visited[1].clip(min=1))
    down, across = side(0, row, sizes[1]), side(1, column, 1)
    down = down._replace(offset=down.offset + per_box(image[:, 2]))
    stencil = stencils.merge_samples(stencils.combine([down, across], dtype))
    if spec.max_of_corners:
        return stencils.Stencil(*(lax.dynamic_slice_in_dim(a, corner, 1, 1) for a in stencil))
    return stencil
