"""Validation of `paste_masks`'s arguments."""

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array


def parse(masks: Array, boxes: Array, size: object) -> tuple[int, ...]:
    """The image's height and width."""
    arguments.array_type("masks", masks)
    arguments.array_type("boxes", boxes, integers=True)
    extents = masks.shape[-2:]
    if len(extents) < 2 or any(map(jax.export.is_symbolic_dim, extents)) or 0 in extents:
        raise ValueError(
            f"masks has shape {masks.shape}, but must be (..., height, width), "
            "with a known height and width of at least 1"
        )
    if boxes.shape != (*masks.shape[:-2], 4):
        raise ValueError(
            f"boxes has shape {boxes.shape}, but must be {(*masks.shape[:-2], 4)}: "
            f"x1, y1, x2, y2 for each of the masks, which have shape {masks.shape}"
        )
    outs = arguments.integers("size", arguments.extents("size", size, 4), 2)
    arguments.check_image_size(f"the result of size={outs}", outs, 1)
    arguments.check_sampled(f"the result of size={outs}", outs)
    return outs
