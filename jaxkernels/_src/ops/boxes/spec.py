"""Validation of the arguments of `box_iou` and `nms`."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array


def _check_boxes(name: str, boxes: Array) -> None:
    arguments.array_type(name, boxes, integers=True)
    if boxes.ndim < 2 or boxes.shape[-1] != 4:
        raise ValueError(
            f"{name} has shape {boxes.shape}, but must be (..., boxes, 4), as x1, y1, x2, y2"
        )


def parse_iou(a: Array, b: Array, kind: object) -> str:
    _check_boxes("a", a)
    _check_boxes("b", b)
    batches = itertools.zip_longest(a.shape[-3::-1], b.shape[-3::-1], fillvalue=1)
    if any(m != n and 1 not in (m, n) for m, n in batches):
        raise ValueError(
            f"a has shape {a.shape} and b has shape {b.shape}, but their batch axes must broadcast"
        )
    name: str = arguments.choice("kind", kind, ("iou", "giou"))
    return name


def parse_nms(boxes: Array, scores: Array, classes: Array | None, max_outputs: object) -> int:
    """Checks the arrays, and returns `max_outputs`."""
    _check_boxes("boxes", boxes)
    if not jax.export.is_symbolic_dim(boxes.shape[-2]):
        arguments.check_int32("the number of boxes", boxes.shape[-2:-1])
    arguments.array_type("scores", scores)
    if classes is not None:
        arguments.index_type("classes", classes)
    for name, array in (("scores", scores), ("classes", classes)):
        if array is not None and array.shape != boxes.shape[:-1]:
            raise ValueError(
                f"{name} has shape {array.shape}, but must be {boxes.shape[:-1]}: "
                "one for each of the boxes"
            )
    return arguments.integer("max_outputs", max_outputs, minimum=0)


def iou_threshold(value: object, boxes: Array) -> Any:
    """The threshold in the type of the overlaps, unless it is a JAX array."""
    number = arguments.scalar("iou_threshold", value)
    if not isinstance(number, jax.core.Tracer) and not 0 <= float(number) <= 1:
        raise ValueError(f"iou_threshold must be from 0 to 1, got {number}")
    if isinstance(number, jax.Array):
        return number
    # torchvision compares a float32 overlap with a float64 threshold. Rounding down does the same.
    rounded = arguments.accumulation_dtype(jnp.result_type(boxes)).type(number)
    return rounded if float(rounded) <= number else np.nextafter(rounded, rounded - 1)


def score_threshold(value: object, scores: Array) -> Any:
    """The threshold in the type in which scores are compared, unless it is a JAX array or None."""
    number = None if value is None else arguments.scalar("score_threshold", value)
    if not isinstance(number, float):
        return number
    with np.errstate(over="ignore"):
        return arguments.accumulation_dtype(jnp.result_type(scores)).type(number)
