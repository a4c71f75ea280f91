"""Turns a grid into stencils for the sampler, and an affine map into a grid."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.ops.grid_sample.spec import AffineGridSpec, GridSampleSpec
from jaxkernels._src.sampler import resample, stencils


def in_pixels(coordinate: jax.Array, size: int, align_corners: bool) -> jax.Array:
    """Takes a grid's coordinate, where the image spans -1 to 1, to a position in pixels."""
    if not align_corners:
        return (coordinate + 1) * (size / 2) - 0.5
    if size > 1:
        return (coordinate + 1) * ((size - 1) / 2)
    return stencils.nan_or_zero([coordinate])


def _reflect(position: jax.Array, size: int, align_corners: bool) -> jax.Array:
    """Mirrors at the centres of the outer pixels, or else at their outer edges."""
    low, span = (0.0, size - 1) if align_corners else (-0.5, size)
    if not span:
        return jnp.zeros_like(position)
    # Not a remainder, which the CPU computes one element at a time.
    turns = jnp.round((position - low) / (2 * span))
    return abs(position - low - turns * (2 * span)) + low


def _side(spec: GridSampleSpec, coordinate: jax.Array, axis: int) -> stencils.Side:
    size, cubic = spec.sizes[axis], spec.method == "cubic"
    position = in_pixels(coordinate, size, spec.align_corners)
    if spec.boundary == "border":
        reach = 2 if cubic else 0
        position = stencils.clamp(position, -reach, size - 1 + reach)
    position, near = stencils.drop_huge(position)
    # As in PyTorch, the boundary rule moves each tap of a cubic, but otherwise the sample.
    if spec.boundary == "reflection" and not cubic:
        position = stencils.clamp(_reflect(position, size, spec.align_corners), 0, size - 1)
    weight, cell = stencils.taps(position, spec.method)
    if spec.boundary == "reflection" and cubic:
        cell = _reflect(cell.astype(position.dtype), size, spec.align_corners).astype(jnp.int32)
    if spec.boundary != "zeros" and cubic:
        cell = jnp.clip(cell, 0, size - 1)
    return stencils.side(weight, cell, near, size, math.prod(spec.sizes[axis + 1 :]))


def locate(spec: GridSampleSpec, dtype: Any, _: Any, points: jax.Array) -> stencils.Stencil:
    points = points.astype(arguments.accumulation_dtype(dtype, points.dtype))
    coordinates = jnp.unstack(points[:, None], axis=-1)[::-1]
    sides = [_side(spec, c, axis) for axis, c in enumerate(coordinates)]
    return stencils.combine(sides, dtype, stencils.nan_or_zero(coordinates))


def sample(spec: GridSampleSpec, x: jax.Array, grid: jax.Array) -> jax.Array:
    """The samples of a channels-last `x`."""
    stencil = functools.partial(locate, spec, arguments.accumulation_dtype(x.dtype))
    samples = resample.resample(stencil, lax.collapse(x, 1, -1), lax.collapse(grid, 1, -1))
    return samples.reshape(*grid.shape[:-1], x.shape[-1])


def pixel_centres(size: int, align_corners: bool) -> Any:
    return (2 * np.arange(size) + 1 - size) / max(size - align_corners, 1)


def affine_grid(
    spec: AffineGridSpec, theta: jax.Array, centres: Callable[[int, bool], Any] = pixel_centres
) -> jax.Array:
    """A sum of broadcast terms: a matrix product would inherit the platform's low precision."""
    rank, wide = len(spec.size), arguments.accumulation_dtype(theta.dtype)
    *columns, grid = jnp.unstack(jnp.expand_dims(theta.astype(wide), range(1, rank + 1)), axis=-1)
    for axis, (size, column) in enumerate(zip(spec.size, columns[::-1], strict=True), start=1):
        positions = centres(size, spec.align_corners).astype(wide)
        grid += column * arrays.along(positions, axis, rank + 2)
    return grid
