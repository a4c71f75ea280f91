"""Sampling an image at the points of a grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, DataFormat, Float, Ints
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.grid_sample import native, pixel_types, xla
from jaxkernels._src.ops.grid_sample import spec as specs
from jaxkernels._src.pallas import backends

_NAME = "grid_sample"


def _sample_floats(
    spec: specs.GridSampleSpec, implementation: str | None, x: jax.Array, grid: jax.Array
) -> jax.Array:
    def in_format(sample: Callable[..., jax.Array], x: jax.Array, grid: jax.Array) -> jax.Array:
        y = sample(spec, formats.to_channels_last(x, spec.channels_first), grid)
        return formats.from_channels_last(y, spec.channels_first)

    if backends.is_pallas(implementation):
        from jaxkernels._src.ops.grid_sample import gpu

        pallas = functools.partial(backends.run, _NAME, implementation, {"gpu": gpu}, xla.sample)
        return in_format(pallas, x, grid)
    shape = formats.resized(x.shape, grid.shape[1:-1], spec.channels_first)
    kernels = Kernels(_NAME, implementation, native, spec)
    portable = functools.partial(in_format, xla.sample)
    return kernels.sampler(portable, jax.ShapeDtypeStruct(shape, x.dtype), [x], [grid])


def _compute(
    static: tuple[specs.GridSampleSpec, str | None],
    x: jax.Array,
    grid: jax.Array,
    fill: jax.Array | None,
) -> jax.Array:
    return pixel_types.sample(functools.partial(_sample_floats, *static), static[0], x, grid, fill)


def _mapped_centres(spec: specs.AffineGridSpec, matrix: jax.Array) -> jax.Array:
    """`matrix @ (*p, 1)` for each pixel `p`, before it is rounded to the grid's dtype."""
    wide = arguments.accumulation_dtype(matrix.dtype, spec.dtype)
    return batch_axes.as_one(functools.partial(xla.affine_grid, spec), 2, matrix.astype(wide))


def _affine(spec: specs.AffineGridSpec, theta: jax.Array) -> jax.Array:
    return _mapped_centres(spec, theta).astype(spec.dtype)


def _perspective(spec: specs.AffineGridSpec, matrix: jax.Array) -> jax.Array:
    xy, w = jnp.split(_mapped_centres(spec, matrix), [2], axis=-1)
    is_infinite = (w == 0) & ~jnp.isnan(xy)
    return jnp.where(is_infinite, jnp.inf, xy / jnp.where(w == 0, 1, w)).astype(spec.dtype)


_grid_sample = dispatch.operator(_NAME, _compute)
_affine_grid = dispatch.operator("affine_grid", _affine)
_perspective_grid = dispatch.operator("perspective_grid", _perspective)


@arguments.unwrapping
def grid_sample(
    x: Array,
    grid: Array,
    *,
    method: Literal["nearest", "linear", "cubic"] = "linear",
    boundary: Literal["zeros", "border", "reflection"] = "zeros",
    fill: Float | Sequence[Float] = 0,
    align_corners: Bool = False,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """Samples each image of `x` at the points of its grid, as PyTorch does.

    Along an axis of `n` pixels, the coordinate `u` reads the pixel `((u + 1) * n - 1) / 2`, or
    `(u + 1) * (n - 1) / 2` with `align_corners`. This is the sampler of
    [Spatial Transformer Networks](https://arxiv.org/abs/1506.02025).

    A point with a NaN coordinate gives NaN, or `fill` if `x`'s type has no NaN. One that is
    infinite or 2**30 pixels away gives `fill`, unless `boundary` is `"border"`. Both get
    gradient 0.

    Args:
      x: `(N, H, W, C)` or `(N, D, H, W, C)`. 8- and 16-bit integers are filtered in float32, then
        rounded and clipped once. `"nearest"` takes any integer dtype or bool, and copies exactly.
      grid: `(N, *out, rank)` in either data format, of any float dtype. The last axis runs x, y, z,
        the reverse of the image's axes; -1 and 1 are the ends of the image.
      method: `"nearest"` (halves go to the even pixel), `"linear"` or `"cubic"` (a = -0.75).
      boundary: what lies outside the image: `"zeros"`, `"border"` or `"reflection"`.
      fill: what `"zeros"` reads outside: a number, or one for each channel. It may be traced.
      align_corners: whether -1 and 1 are the centres of the outer pixels, not their outer edges.
      data_format: `"channels_last"`, or `"channels_first"` for `x` and the result.
      implementation: `"native"` for the compiled CPU kernel, `"pallas"` for the GPU's,
        `"interpret_gpu"` for that in an interpreter, or `"xla"`. `None` takes the CPU kernel where
        it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(N, *out, C)`, in `x`'s dtype and format.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([0.0, 10.0]).reshape(1, 1, 2, 1)
      >>> grid = jnp.array([[-1.0, 0], [0.5, 0]]).reshape(1, 1, 2, 2)
      >>> jk.grid_sample(x, grid, align_corners=True).ravel().tolist()
      [0.0, 7.5]
    """
    spec = specs.parse(x, grid, method, boundary, align_corners, data_format)
    backend = dispatch.parse_implementation(_NAME, implementation, "native", "pallas")
    return _grid_sample((spec, backend), x, grid, specs.parse_fill(spec, x, fill))


@arguments.unwrapping
def affine_grid(
    theta: Array, size: Ints, *, align_corners: Bool = False, dtype: DTypeLike | None = None
) -> jax.Array:
    """The grid for `grid_sample` that sends each output pixel `p` to `theta @ (*p, 1)`.

    Args:
      theta: `(..., 2, 3)` or `(..., 3, 4)`. Rows and columns run x, y, z.
      size: the output's spatial extents, `(H, W)` or `(D, H, W)`. An axis of 1 lies at 0.
      align_corners: as in `grid_sample`; give both the same.
      dtype: the grid's float dtype, or `None` for float32, and float64 if `theta` is. Half
        precision is too coarse to place pixels: such a grid blurs a 224x224 image.

    Returns:
      `(..., *size, rank)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> mirror = jnp.array([[-1.0, 0, 0], [0, 1, 0]])
      >>> jk.affine_grid(mirror, (1, 2))[..., 0].tolist()
      [[0.5, -0.5]]
    """
    return _affine_grid(specs.parse_affine(theta, size, align_corners, dtype), theta)


@arguments.unwrapping
def perspective_grid(
    matrix: Array, size: Ints, *, align_corners: Bool = False, dtype: DTypeLike = jnp.float32
) -> jax.Array:
    """The grid for `grid_sample` of a homography from the output's pixels to the input's.

    With `(u, v, w) = matrix @ (x, y, 1)`, the output pixel `(x, y)` reads `(u / w, v / w)`. Where
    `w` is 0 the point is infinite, with gradient 0.

    Args:
      matrix: `(..., 3, 3)`. As in `affine_grid`, -1 and 1 are the ends of both images.
      size: the output's `(H, W)`.
      align_corners: as in `grid_sample`; give both the same.
      dtype: the grid's float dtype.

    Returns:
      `(..., H, W, 2)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> tilt = jnp.array([[1.0, 0, 0], [0, 1, 0], [1, 0, 3]])
      >>> jk.perspective_grid(tilt, (1, 3), align_corners=True)[0, :, 0]
      Array([-0.5 ,  0.  ,  0.25], dtype=float32)
    """
    return _perspective_grid(specs.parse_perspective(matrix, size, align_corners, dtype), matrix)
