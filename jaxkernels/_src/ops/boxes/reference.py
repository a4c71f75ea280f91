"""Overlap and suppression in NumPy float64, one box at a time."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Float, Int
from jaxkernels._src.ops.boxes import spec as specs
from jaxkernels._src.reference_utils import Float64, widen


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _overlap(a: Float64, b: Float64, kind: str = "iou") -> Float64:
    def area(low: Float64, high: Float64, least: float = -np.inf) -> Any:
        return np.maximum(high - low, least).prod(axis=-1)

    lows, highs = (a[..., :2], b[..., :2]), (a[..., 2:], b[..., 2:])
    intersection = area(np.maximum(*lows), np.minimum(*highs), 0)
    union = sum(map(area, lows, highs)) - intersection
    hull = area(np.minimum(*lows), np.maximum(*highs), 0)
    return widen(intersection / union - ((hull - union) / hull if kind == "giou" else 0))


@arguments.unwrapping
def box_iou(a: Array, b: Array, *, kind: str = "iou") -> Float64:
    """Reference for `jaxkernels.box_iou`."""
    name = specs.parse_iou(a, b, kind)
    return _overlap(widen(a)[..., :, None, :], widen(b)[..., None, :, :], name)


@arguments.unwrapping
def nms(
    boxes: Array,
    scores: Array,
    *,
    iou_threshold: Float,
    max_outputs: Int,
    score_threshold: Float | None = None,
    classes: Array | None = None,
) -> npt.NDArray[np.int32]:
    """Reference for `jaxkernels.nms`. Overlaps are rounded to the type that it compares them in."""
    count = specs.parse_nms(boxes, scores, classes, max_outputs)
    least_overlap = np.asarray(specs.iou_threshold(iou_threshold, boxes))
    rounding = arguments.accumulation_dtype(arguments.array_type("boxes", boxes, integers=True))
    least_score = specs.score_threshold(score_threshold, scores)
    all_boxes, all_scores = widen(boxes), widen(scores)
    labels = np.zeros(scores.shape) if classes is None else np.asarray(classes)
    allowed = ~np.isnan(all_scores) & ~np.isnan(all_boxes).any(axis=-1)
    if least_score is not None:
        allowed &= all_scores > widen(least_score)
    indices = np.full((*scores.shape[:-1], count), -1, np.int32)
    for image in np.ndindex(scores.shape[:-1]):
        order = np.argsort(-all_scores[image], kind="stable")
        waiting = order[allowed[image][order]]
        for place in range(count):
            if not waiting.size:
                break
            best, waiting = waiting[0], waiting[1:]
            indices[image][place] = best
            overlaps = _overlap(all_boxes[image][best], all_boxes[image][waiting])
            clash = overlaps.astype(rounding) > least_overlap.astype(rounding)
            waiting = waiting[~(clash & (labels[image][waiting] == labels[image][best]))]
    return indices
