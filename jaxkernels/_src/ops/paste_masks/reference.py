"""Pasting in NumPy float64, one mask at a time."""

from __future__ import annotations

import numpy as np

from jaxkernels._src import arguments, reference_utils
from jaxkernels._src.arguments import Array, Ints
from jaxkernels._src.ops.paste_masks import spec as specs
from jaxkernels._src.reference_utils import Float64, widen


@arguments.unwrapping
@np.errstate(invalid="ignore", over="ignore")
def paste_masks(masks: Array, boxes: Array, size: Ints) -> Float64:
    """Reference for `jaxkernels.paste_masks`."""
    height, width = specs.parse(masks, boxes, size)
    all_masks, all_boxes = widen(masks), widen(boxes)
    y = np.zeros((*boxes.shape[:-1], height, width))
    for k in np.ndindex(boxes.shape[:-1]):
        x1, y1, x2, y2 = all_boxes[k]
        if np.isfinite(all_boxes[k]).all() and x1 != x2 and y1 != y2:
            rows = (np.arange(height) + 0.5 - y1) / (y2 - y1) * masks.shape[-2] - 0.5
            columns = (np.arange(width) + 0.5 - x1) / (x2 - x1) * masks.shape[-1] - 0.5
            taps = reference_utils.weighted_taps(all_masks[k][..., None], [rows[:, None], columns])
            y[k] = np.sum(list(taps), axis=0)[..., 0]
    return y
