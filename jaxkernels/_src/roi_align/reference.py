"""RoI align in NumPy float64, one box at a time."""

import math

import numpy as np

from jaxkernels._src import numpy_sampling
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels._src.roi_align import spec as specs


def roi_align(
    x: Array,
    boxes: Array,
    batch_indices: Array,
    size: Ints,
    *,
    spatial_scale: Float = 1.0,
    sampling_ratio: Int | None = None,
    aligned: Bool = True,
    reduction: str = "avg",
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.roi_align`."""
    options = spatial_scale, sampling_ratio, aligned, reduction, data_format
    return run(specs.parse(x, boxes, batch_indices, size, *options), x, boxes, batch_indices)


@np.errstate(invalid="ignore", over="ignore")
def run(spec: specs.RoiSpec, x: Array, boxes: Array, batch_indices: Array) -> Float64:
    images = np.moveaxis(widen(x), 1, -1) if spec.channels_first else widen(x)
    y = np.zeros((len(boxes), *spec.outs, images.shape[-1]))
    for k, box in enumerate(widen(boxes) * spec.spatial_scale):
        if not (abs(box) < specs.HUGE).all():
            continue
        left, top, right, bottom = box - (0.5 if spec.aligned else 0)
        rows, columns = _positions(spec, 0, top, bottom), _positions(spec, 1, left, right)
        for i, j in np.ndindex(spec.outs):
            y[k, i, j] = _pool(spec, images[int(batch_indices[k])], rows[i], columns[j])
    return np.moveaxis(y, -1, 1) if spec.channels_first else y


def _positions(spec: specs.RoiSpec, axis: int, start: float, end: float) -> Float64:
    """`(bins, samples)` along one axis, with NaN for a sample outside the image."""
    size, bins = spec.sizes[axis], spec.outs[axis]
    extent = (end - start if spec.aligned else max(end - start, 1)) / bins
    samples = spec.sampling_ratio or max(math.ceil(extent), 0)
    positions = start + extent * (np.arange(bins)[:, None] + (np.arange(samples) + 0.5) / samples)
    return np.where((positions >= -1) & (positions <= size), positions.clip(0, size - 1), np.nan)


def _pool(spec: specs.RoiSpec, image: Float64, rows: Float64, columns: Float64) -> Float64:
    count = rows.size * columns.size
    rows, columns = rows[~np.isnan(rows)], columns[~np.isnan(columns)]
    corners = np.stack(
        list(
            numpy_sampling.weighted_taps(
                image, [rows[:, None], columns], fold=lambda cell, size: cell.clip(0, size - 1)
            )
        )
    )
    if spec.reduction == "avg":
        result: Float64 = corners.sum(axis=(0, 1, 2)) / max(count, 1)
    else:
        all_inside = 0 < count == rows.size * columns.size
        candidates = corners if spec.max_of_corners else corners.sum(axis=0, keepdims=True)
        result = candidates.max(axis=(0, 1, 2), initial=-np.inf if all_inside else 0)
    return result
