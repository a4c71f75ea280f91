"""RoI align in NumPy float64, one box at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from jaxkernels._src import arguments, reference_utils
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.ops.roi_align import spec as specs
from jaxkernels._src.reference_utils import Float64, widen


@arguments.unwrapping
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


@arguments.unwrapping
@np.errstate(invalid="ignore", over="ignore")
def multiscale_roi_align(
    features: Sequence[Array],
    boxes: Array,
    batch_indices: Array,
    size: Ints,
    *,
    spatial_scales: Sequence[Float] | Array,
    levels: Array | None = None,
    sampling_ratio: Int | None = None,
    aligned: Bool = True,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.multiscale_roi_align`."""
    arrays = specs.pyramid(features)
    options = size, spatial_scales, sampling_ratio, aligned, data_format
    spec = specs.parse_pyramid(arrays, boxes, batch_indices, levels, *options)
    if levels is None:
        areas = (widen(boxes)[:, 2:] - widen(boxes)[:, :2]).prod(axis=1)
        least_areas = [0, *spec.least_areas()] if len(arrays) > 1 else [-np.inf]
        levels = np.searchsorted(least_areas, areas, side="right") - 1
    images = np.asarray(batch_indices).astype(np.int64)
    pooled = [
        run(level, x, boxes, np.where(np.asarray(levels) == i, images, specs.PADDING))
        for i, (level, x) in enumerate(zip(spec.levels, arrays, strict=True))
    ]
    return widen(np.sum(pooled, axis=0))


@np.errstate(invalid="ignore", over="ignore")
def run(spec: specs.RoiSpec, x: Array, boxes: Array, batch_indices: Array) -> Float64:
    images = np.moveaxis(widen(x), 1, -1) if spec.channels_first else widen(x)
    y = np.zeros((len(boxes), *spec.outs, images.shape[-1]))
    for k, box in enumerate(widen(boxes) * spec.spatial_scale):
        if int(batch_indices[k]) == specs.PADDING:
            continue
        if not (abs(box) < specs.HUGE).all():
            y[k] = np.nan if np.isnan(box).any() else 0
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
            reference_utils.weighted_taps(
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
