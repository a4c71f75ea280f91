"""Pasting a detector's masks into the image."""

from __future__ import annotations

import functools
from typing import Literal

import jax

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src.arguments import Array, Ints
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.paste_masks import native, xla
from jaxkernels._src.ops.paste_masks import spec as specs

# Up to this many elements in all, XLA's form runs in well under a millisecond.
_TINY_SIZE = 1 << 16


def _compute(
    static: tuple[tuple[int, ...], str | None], masks: jax.Array, boxes: jax.Array
) -> jax.Array:
    size, implementation = static
    boxes = boxes.astype(arguments.accumulation_dtype(masks.dtype, boxes.dtype))
    kernels = Kernels("paste_masks", implementation, native, None, tiny_size=_TINY_SIZE)

    def run(masks: jax.Array, boxes: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((masks.shape[0], *size), masks.dtype)
        return kernels.forward(functools.partial(xla.paste, size), result, masks, xla.frames(boxes))

    return batch_axes.as_one(run, 2, masks, boxes)


_paste_masks = dispatch.operator("paste_masks", _compute)


@arguments.unwrapping
def paste_masks(
    masks: Array,
    boxes: Array,
    size: Ints,
    *,
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Stretches each mask over its box, in an image of its own.

    Each pixel's centre samples the mask bilinearly, with zeros outside it, as in detectron2. An
    inverted box mirrors its mask. An empty, NaN or infinite box gives zeros, with gradient 0.

    Args:
      masks: `(..., height, width)`, usually `(K, 28, 28)`, of any float type.
      boxes: `(..., 4)`, as x1, y1, x2, y2, in pixels: pixel `i` reaches from `i` to `i + 1`.
      size: The image's `(height, width)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., *size)`, in the masks' type. Compare it with 0.5 for binary masks.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.paste_masks(jnp.ones((1, 1, 2)), jnp.array([[1.5, 0, 3.5, 1]]), (1, 5))
      Array([[[0. , 0.5, 1. , 0.5, 0. ]]], dtype=float32)
    """
    backend = dispatch.parse_implementation("paste_masks", implementation, "native")
    return _paste_masks((specs.parse(masks, boxes, size), backend), masks, boxes)
