"""The overlap of boxes, and the suppression of those that overlap."""

from __future__ import annotations

import functools
from typing import Literal

import jax
import numpy as np
from jax import lax

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src.arguments import Array, Float, Int
from jaxkernels._src.native import choice
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.boxes import native, overlap, xla
from jaxkernels._src.ops.boxes import spec as specs


def _suppress(static: tuple[int, str | None], *arrays: jax.Array) -> jax.Array:
    max_outputs, implementation = static
    boxes, scores, classes, iou_threshold, score_threshold = lax.stop_gradient(arrays)
    boxes, scores = (x.astype(arguments.accumulation_dtype(x.dtype)) for x in (boxes, scores))
    portable, refusal = functools.partial(xla.suppress, max_outputs), None
    if classes is not None and classes.dtype.itemsize > 4:
        refusal = f"the kernel compares classes as int32, not as {classes.dtype}"
    elif classes is not None:
        classes = classes.astype(np.int32)
    # XLA's loops take longer to compile than the kernel does, so no call is tiny.
    kernels = Kernels("nms", implementation, native, None, unbatched=(2,), tiny_size=0)

    def run(boxes: jax.Array, keys: jax.Array, classes: jax.Array | None) -> jax.Array:
        operands = jax.tree.leaves((boxes, keys, iou_threshold.astype(boxes.dtype), classes))
        if not max_outputs:
            return portable(*operands)
        result = jax.ShapeDtypeStruct((boxes.shape[0], max_outputs), np.int32)
        reason = refusal or choice.array_refusal(scores)
        return kernels.forward(portable, result, *operands, refusal=reason)

    keys = xla.sort_keys(boxes, scores, score_threshold)
    return batch_axes.as_one(run, 2, boxes, keys, classes)


_box_iou = dispatch.operator("box_iou", overlap.box_iou)
_nms = dispatch.operator("nms", _suppress)


@arguments.unwrapping
def box_iou(a: Array, b: Array, *, kind: Literal["iou", "giou"] = "iou") -> jax.Array:
    """The intersection over union of each box of `a` with each box of `b`, as in torchvision.

    A pair whose union is 0, such as two empty boxes, gives NaN. Its gradient is 0, so masking the
    result is enough to leave out padding.

    Args:
      a: `(..., N, 4)`, as x1, y1, x2, y2, of any float or integer type.
      b: `(..., M, 4)`. Its batch axes broadcast against those of `a`.
      kind: `"iou"`, or `"giou"`, which subtracts the share of the smallest enclosing box that the
        union leaves empty.

    Returns:
      `(..., N, M)`, in the float type that `a` and `b` share, or else in float32 or float64.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.box_iou(jnp.array([[0.0, 0, 4, 1]]), jnp.array([[0.0, 0, 1, 1], [5, 0, 8, 1]]))
      Array([[0.25, 0.  ]], dtype=float32)
    """
    return _box_iou(specs.parse_iou(a, b, kind), a, b)


@arguments.unwrapping
def nms(
    boxes: Array,
    scores: Array,
    *,
    iou_threshold: Float,
    max_outputs: Int,
    score_threshold: Float | None = None,
    classes: Array | None = None,
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Greedy non-maximum suppression: the boxes that no chosen box of higher score overlaps.

    It chooses what torchvision's `nms` and `batched_nms` do. Equal scores keep their order. A box
    with a NaN score or coordinate is never chosen, which is how to pad the input.

    Args:
      boxes: `(..., N, 4)`, as x1, y1, x2, y2, of any float or integer type.
      scores: `(..., N)`, of any float type.
      iou_threshold: A box is suppressed if its `box_iou` with a chosen one is above this. It may
        be traced.
      max_outputs: The length of the result. The work ends when that many are chosen.
      score_threshold: Only boxes that score above this are chosen. It may be traced.
      classes: `(..., N)` integers. Only boxes of one class suppress each other.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, and XLA elsewhere.

    Returns:
      `(..., max_outputs)` int32 indices of the chosen boxes by falling score, padded with -1.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> boxes = jnp.array([[0.0, 0, 4, 4], [0, 0, 4, 5], [6, 6, 9, 9]])
      >>> jk.nms(boxes, jnp.array([0.8, 0.9, 0.7]), iou_threshold=0.5, max_outputs=3)
      Array([ 1,  2, -1], dtype=int32)
    """
    count = specs.parse_nms(boxes, scores, classes, max_outputs)
    least_overlap = specs.iou_threshold(iou_threshold, boxes)
    least_score = specs.score_threshold(score_threshold, scores)
    backend = dispatch.parse_implementation("nms", implementation, "native")
    return _nms((count, backend), boxes, scores, classes, least_overlap, least_score)
