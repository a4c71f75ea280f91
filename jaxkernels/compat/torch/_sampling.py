"""PyTorch's `grid_sample` and `affine_grid`, and torchvision's `roi_align`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.grid_sample import api as grids
from jaxkernels._src.grid_sample import spec as grid_spec
from jaxkernels._src.grid_sample import xla as grid_xla
from jaxkernels._src.roi_align import api as regions
from jaxkernels.compat import _grids
from jaxkernels.compat.torch import _arguments

_METHODS = {"bilinear": "linear", "nearest": "nearest", "bicubic": "cubic"}


@_arguments.in_own_words
def grid_sample(
    input: Array,
    grid: Array,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: Bool | None = None,
) -> jax.Array:
    """`torch.nn.functional.grid_sample`."""
    arguments.array_type("input", input)
    return grids.grid_sample(
        input,
        grid,
        method=_METHODS[_arguments.mode("mode", mode, tuple(_METHODS))],
        boundary=_arguments.mode("padding_mode", padding_mode, _grids.BOUNDARIES),
        align_corners=_arguments.corners(align_corners),
        data_format=_arguments.FORMAT,
    )


def _float32_centres(size: int, align_corners: bool) -> Any:
    """PyTorch's `linspace`, to the bit: its rounding decides a sample that falls between pixels."""
    if size == 1:
        return np.zeros(1)
    index, step = np.arange(size), float(np.float32(2 / (size - 1)))
    from_nearer_end = np.where(index < size // 2, step * index - 1, 1 - step * index[::-1])
    centres = from_nearer_end.astype(np.float32)
    return centres if align_corners else centres * np.float32(size - 1) / np.float32(size)


_float32_grid = dispatch.operator(
    "affine_grid", functools.partial(grid_xla.affine_grid, centres=_float32_centres)
)


def affine_grid(theta: Array, size: Ints, align_corners: Bool | None = None) -> jax.Array:
    """`torch.nn.functional.affine_grid`. `size` is `(N, C, *spatial)`."""
    outs, corners = _grids.spatial_size(theta, size), _arguments.corners(align_corners)
    if arguments.array_type("theta", theta) == np.float32:
        return _float32_grid(grid_spec.parse_affine(theta, outs, corners), theta)
    return grids.affine_grid(theta, outs, align_corners=corners)


@_arguments.in_own_words
def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: Float = 1.0,
    sampling_ratio: Int = -1,
    aligned: Bool = False,
) -> jax.Array:
    """`torchvision.ops.roi_align`.

    `boxes` is `(K, 5)` with the image's index first, or a list with one `(K, 4)` for each image.
    """
    arguments.array_type("input", input)
    arguments.image_shape("input", input, 2, channels_first=True)
    ratio = arguments.integer("sampling_ratio", sampling_ratio, minimum=None)
    return regions.roi_align(
        input,
        *_corners_and_images(boxes, input.shape[0]),
        arguments.integers("output_size", output_size, 2),
        spatial_scale=spatial_scale,
        sampling_ratio=ratio if ratio > 0 else None,
        aligned=aligned,
        data_format=_arguments.FORMAT,
    )


def _corners_and_images(boxes: Array | Sequence[Array], batch: int) -> tuple[Array, Array]:
    def check(array: Array, columns: int) -> None:
        arguments.array_type("boxes", array)
        if array.shape[1:] != (columns,):
            raise ValueError(
                f"boxes must be a (K, 5) array or a list of (K, 4) arrays, got shape {array.shape}"
            )

    if not isinstance(boxes, Sequence):
        check(boxes, 5)
        return boxes[:, 1:], _images(boxes[:, 0], batch)
    if not 1 <= len(boxes) <= batch:
        raise ValueError(f"boxes has {len(boxes)} entries, but input has {batch} images")
    for array in boxes:
        check(array, 4)
    counts = [len(array) for array in boxes]
    wide = np.result_type(*(arguments.accumulator(jnp.result_type(array)) for array in boxes))
    corners = jnp.concatenate([array.astype(wide) for array in boxes])
    return corners, np.repeat(np.arange(len(boxes), dtype=np.int32), counts)


def _images(column: Array, batch: int) -> Array:
    """The boxes' batch indices. Converted as it is, a NaN would become image 0."""
    if isinstance(column, jax.core.Tracer):
        return jnp.where(jnp.isnan(column), -1, column).astype(np.int32)
    known = np.asarray(column, np.float64)
    stop = arguments.MAX_IMAGE_ELEMENTS if jax.export.is_symbolic_dim(batch) else batch
    if (stray := known[~((known > -1) & (known < stop))]).size:
        raise ValueError(f"boxes holds the batch index {stray[0]}, but input has {batch} images")
    return known.astype(np.int32)
