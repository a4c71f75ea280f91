"""Grid sampling in NumPy float64, one image at a time."""

from __future__ import annotations

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkernels._src import arguments, batch_axes, reference_utils
from jaxkernels._src.arguments import Array, Bool, Float, Ints
from jaxkernels._src.ops.grid_sample import spec as specs
from jaxkernels._src.reference_utils import Float64, widen


@arguments.unwrapping
@np.errstate(invalid="ignore", over="ignore")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    method: str = "linear",
    boundary: str = "zeros",
    fill: Float | Sequence[Float] = 0,
    align_corners: Bool = False,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.grid_sample`."""
    spec = specs.parse(x, grid, method, boundary, align_corners, data_format)
    given = specs.parse_fill(spec, x, fill)
    outside = np.zeros(1) if given is None else widen(given)

    def fold(position: Float64, size: int) -> Float64:
        if spec.boundary == "reflection":
            low, span = (0.0, max(size - 1, 1)) if spec.align_corners else (-0.5, size)
            phase = (position - low) % (2 * span)
            position = low + np.minimum(phase, 2 * span - phase)
        return position if spec.boundary == "zeros" else np.clip(position, 0, size - 1)

    def in_pixels(coordinate: Float64, size: int) -> Float64:
        span = size - 1 if spec.align_corners else size
        position = (size - 1) / 2 + np.nan_to_num(coordinate, nan=np.nan) * (span / 2)
        if spec.boundary == "border":
            position = np.clip(position, -2, size + 1)
        position = np.where(abs(position) < 2**30, position, np.nan)
        return position if spec.method == "cubic" else fold(position, size)

    images = np.moveaxis(widen(x), 1, -1) if spec.channels_first else widen(x)
    y = np.zeros((*grid.shape[:-1], images.shape[-1]))
    for n, points in enumerate(widen(grid)):
        positions = [in_pixels(points[..., -1 - i], size) for i, size in enumerate(spec.sizes)]
        move = fold if spec.method == "cubic" else lambda cell, size: cell
        taps = reference_utils.weighted_taps(images[n], positions, spec.method, move, outside)
        y[n] = np.where(np.isnan(np.sum(positions, axis=0))[..., None], outside, sum(taps))
    if jnp.issubdtype(x.dtype, jnp.floating):
        y[np.isnan(widen(grid)).any(axis=-1)] = np.nan
    return reference_utils.as_pixels(np.moveaxis(y, -1, 1) if spec.channels_first else y, x)


def _mapped_centres(spec: specs.AffineGridSpec, matrix: Array) -> Float64:
    ends = [1 if spec.align_corners and n > 1 else 1 - 1 / n for n in spec.size]
    axes = [np.linspace(-end, end, n) for end, n in zip(ends, spec.size, strict=True)]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(spec.size)], axis=-1)
    return batch_axes.as_one(
        lambda t: widen(np.einsum("nij,...j->n...i", t, points)), 2, widen(matrix)
    )


@arguments.unwrapping
def affine_grid(
    theta: Array, size: Ints, *, align_corners: Bool = False, dtype: DTypeLike | None = None
) -> Float64:
    """Reference for `jaxkernels.affine_grid`."""
    return _mapped_centres(specs.parse_affine(theta, size, align_corners, dtype), theta)


@arguments.unwrapping
def perspective_grid(
    matrix: Array, size: Ints, *, align_corners: Bool = False, dtype: DTypeLike = jnp.float32
) -> Float64:
    """Reference for `jaxkernels.perspective_grid`."""
    points = _mapped_centres(specs.parse_perspective(matrix, size, align_corners, dtype), matrix)
    xy, w = points[..., :2], points[..., 2:]
    return np.where((w == 0) & ~np.isnan(xy), np.inf, xy / np.where(w == 0, 1, w))
