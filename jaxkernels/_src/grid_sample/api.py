"""Sampling an image at the points of a grid."""

import jax

from jaxkernels._src import data_format as formats
from jaxkernels._src import dispatch
from jaxkernels._src.arguments import Array, Bool, Ints
from jaxkernels._src.grid_sample import spec as specs
from jaxkernels._src.grid_sample import xla


def _compute(spec: specs.GridSampleSpec, x: jax.Array, grid: jax.Array) -> jax.Array:
    y = xla.sample(spec, formats.to_channels_last(x, spec.channels_first), grid)
    return formats.from_channels_last(y, spec.channels_first)


_grid_sample = dispatch.operator("grid_sample", _compute)
_affine_grid = dispatch.operator("affine_grid", xla.affine_grid)


def grid_sample(
    x: Array,
    grid: Array,
    *,
    method: str = "linear",
    boundary: str = "zeros",
    align_corners: Bool = False,
    data_format: str = "channels_last",
) -> jax.Array:
    """Samples each image of `x` at the points of its grid, as PyTorch does.

    A point with a NaN coordinate gives 0 and gets gradient 0. So does one that is infinite or
    2**30 pixels away, unless `boundary` is `"border"`.

    Args:
      x: `(N, H, W, C)` or `(N, D, H, W, C)`.
      grid: `(N, *out, rank)` in either data format, of any float type. The last axis runs x, y, z,
        the reverse of the image's axes; -1 and 1 are the ends of the image.
      method: `"nearest"` (halves go to the even pixel), `"linear"` or `"cubic"` (a = -0.75).
      boundary: What lies outside the image: `"zeros"`, `"border"` or `"reflection"`.
      align_corners: Whether -1 and 1 are the centres of the outer pixels, not their outer edges.
      data_format: `"channels_last"`, or `"channels_first"` for `x` and the result.

    Returns:
      `(N, *out, C)`, in `x`'s type and format.
    """
    spec = specs.parse(x, grid, method, boundary, align_corners, data_format)
    return _grid_sample(spec, x, grid)


def affine_grid(theta: Array, size: Ints, *, align_corners: Bool = False) -> jax.Array:
    """The grid for `grid_sample` that sends each output pixel `p` to `theta @ (*p, 1)`.

    Args:
      theta: `(N, 2, 3)` or `(N, 3, 4)`. Rows and columns run x, y, z.
      size: The output's spatial extents, `(H, W)` or `(D, H, W)`. An axis of 1 lies at 0.
      align_corners: As in `grid_sample`; give both the same.

    Returns:
      `(N, *size, rank)`, in `theta`'s type.
    """
    return _affine_grid(specs.parse_affine(theta, size, align_corners), theta)
