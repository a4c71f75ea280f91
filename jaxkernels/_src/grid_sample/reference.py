"""Grid sampling in NumPy float64, one image at a time."""

import numpy as np

from jaxkernels._src import numpy_sampling
from jaxkernels._src.arguments import Array, Bool, Ints
from jaxkernels._src.grid_sample import spec as specs
from jaxkernels._src.numpy_float64 import Float64, widen


@np.errstate(invalid="ignore", over="ignore")
def grid_sample(
    x: Array,
    grid: Array,
    *,
    method: str = "linear",
    boundary: str = "zeros",
    align_corners: Bool = False,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.grid_sample`."""
    spec = specs.parse(x, grid, method, boundary, align_corners, data_format)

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
        if spec.method == "cubic":
            y[n] = sum(numpy_sampling.weighted_taps(images[n], positions, spec.method, fold))
        else:
            y[n] = sum(numpy_sampling.weighted_taps(images[n], positions, spec.method))
    return np.moveaxis(y, -1, 1) if spec.channels_first else y


def affine_grid(theta: Array, size: Ints, *, align_corners: Bool = False) -> Float64:
    """Reference for `jaxkernels.affine_grid`."""
    spec = specs.parse_affine(theta, size, align_corners)
    ends = [1 if spec.align_corners and n > 1 else 1 - 1 / n for n in spec.size]
    axes = [np.linspace(-end, end, n) for end, n in zip(ends, spec.size, strict=True)]
    points = np.stack([*np.meshgrid(*axes, indexing="ij")[::-1], np.ones(spec.size)], axis=-1)
    grid: Float64 = np.einsum("nij,...j->n...i", widen(theta), points)
    return grid
