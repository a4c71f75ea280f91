"""PyTorch's `grid_sample` and `affine_grid`, and torchvision's `roi_align`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.ops.grid_sample import api as grids
from jaxkernels._src.ops.grid_sample import spec as grid_spec
from jaxkernels._src.ops.grid_sample import xla as grid_xla
from jaxkernels._src.ops.roi_align import api as regions
from jaxkernels._src.ops.roi_align import spec as region_spec
from jaxkernels.compat import _grids
from jaxkernels.compat.torch import _arguments

_METHODS: dict[str, Literal["linear", "nearest", "cubic"]] = {
    "bilinear": "linear",
    "nearest": "nearest",
    "bicubic": "cubic",
}


@arguments.unwrapping
@_arguments.with_torch_names
def grid_sample(
    input: Array,
    grid: Array,
    mode: Literal["bilinear", "nearest", "bicubic"] = "bilinear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: Bool | None = None,
) -> jax.Array:
    """`torch.nn.functional.grid_sample`: reads `input` at the points of `grid`.

    Args:
      input: `(N, C, H, W)` or `(N, C, D, H, W)`.
      grid: `(N, H_out, W_out, 2)` or `(N, D_out, H_out, W_out, 3)`. Each point is x, y and then z,
        and the image spans -1 to 1.
      mode: how to interpolate. `"bilinear"` is trilinear in a volume.
      padding_mode: what lies outside the image: zeros, the nearest edge pixel, or a mirror image.
      align_corners: if true, -1 and 1 are the centres of the corner pixels, else their outer edges.
        `None` is false.

    Returns:
      `(N, C, *grid.shape[1:-1])`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.array([[[[0.0, 10.0, 20.0, 40.0]]]])
      >>> F.grid_sample(x, jnp.array([[[[0.0, 0.0], [0.75, 0.0]]]]))
      Array([[[[15., 40.]]]], dtype=float32)
    """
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
    """Pixel centres, rounded as PyTorch's `linspace` rounds them, so that ties break alike."""
    if size == 1:
        return np.zeros(1)
    index, step = np.arange(size), float(np.float32(2 / (size - 1)))
    from_nearer_end = np.where(index < size // 2, step * index - 1, 1 - step * index[::-1])
    centres = from_nearer_end.astype(np.float32)
    return centres if align_corners else centres * np.float32(size - 1) / np.float32(size)


_float32_grid = dispatch.operator(
    "affine_grid", functools.partial(grid_xla.affine_grid, centres=_float32_centres)
)


@arguments.unwrapping
def affine_grid(theta: Array, size: Ints, align_corners: Bool | None = None) -> jax.Array:
    """`torch.nn.functional.affine_grid`: the grid that sends each pixel `p` to `theta @ (*p, 1)`.

    Args:
      theta: `(N, 2, 3)` or `(N, 3, 4)`. Rows and columns run x, y, z.
      size: the shape of the warped image, `(N, C, H, W)` or `(N, C, D, H, W)`.
      align_corners: as in `grid_sample`; give both the same value.

    Returns:
      `(N, H, W, 2)` or `(N, D, H, W, 3)`, in float32 unless `theta` is float64. PyTorch would keep
      a half-precision type, which blurs the image; `grid_sample` here takes a grid of any type.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.affine_grid(jnp.eye(2, 3)[None], (1, 3, 1, 2)).tolist()
      [[[[-0.5, 0.0], [0.5, 0.0]]]]
    """
    outs, corners = _grids.spatial_size(theta, size), _arguments.corners(align_corners)
    if arguments.array_type("theta", theta) == np.float64:
        return grids.affine_grid(theta, outs, align_corners=corners)
    return _float32_grid(grid_spec.parse_affine(theta, outs, corners), theta)


@arguments.unwrapping
@_arguments.with_torch_names
def roi_align(
    input: Array,
    boxes: Array | Sequence[Array],
    output_size: Ints,
    spatial_scale: Float = 1.0,
    sampling_ratio: Int = -1,
    aligned: Bool = False,
) -> jax.Array:
    """`torchvision.ops.roi_align`: the mean of bilinear samples in each bin of each box.

    See He et al., "Mask R-CNN" (2017).

    Args:
      input: `(N, C, H, W)`.
      boxes: `(K, 5)`, as the image's index and then x1, y1, x2, y2; or a list with a `(K_i, 4)`
        array for each image. An index of -1 marks a padding box, which gives zeros.
      output_size: the number of bins: an int, or `(height, width)`.
      spatial_scale: the factor that takes the boxes' coordinates to `input`'s pixels.
      sampling_ratio: the samples along each axis of a bin. If it is not positive, the bin's size
        in pixels, rounded up.
      aligned: subtract half a pixel from the scaled coordinates, as detectron2 does. If false, a
        box is also made at least one pixel wide and high.

    Returns:
      `(K, C, *output_size)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.arange(16.0).reshape(1, 1, 4, 4)
      >>> F.roi_align(x, [jnp.array([[0.0, 0.0, 2.0, 2.0]])], 1, aligned=True)
      Array([[[[2.5]]]], dtype=float32)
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
    if not 1 <= len(boxes) <= _most_images(batch):
        raise ValueError(f"boxes has {len(boxes)} entries, but input has {batch} images")
    boxes = [arguments.unwrapped(array) for array in boxes]
    for array in boxes:
        check(array, 4)
    wide = arguments.accumulation_dtype(*map(jnp.result_type, boxes))
    corners = jnp.concatenate([array.astype(wide) for array in boxes])
    images = [jnp.full(array.shape[:1], i, np.int32) for i, array in enumerate(boxes)]
    return corners, jnp.concatenate(images)


def _most_images(batch: int) -> int:
    return arguments.MAX_IMAGE_ELEMENTS if jax.export.is_symbolic_dim(batch) else batch


def _images(column: Array, batch: int) -> Array:
    """The boxes' batch indices as int32. A plain cast would turn a NaN into image 0."""
    if isinstance(column, jax.core.Tracer):
        return jnp.where(jnp.isnan(column), region_spec.INVALID, column).astype(np.int32)
    known = np.asarray(column, np.float64)
    if (stray := known[~((known >= -1) & (known < _most_images(batch)))]).size:
        raise ValueError(f"boxes holds the batch index {stray[0]}, but input has {batch} images")
    return known.astype(np.int32)
