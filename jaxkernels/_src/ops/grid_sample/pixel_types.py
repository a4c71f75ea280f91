"""Integer and bool images and a fill value, around a sampler that knows only floats and zeros."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.ops.grid_sample import xla
from jaxkernels._src.ops.grid_sample.spec import GridSampleSpec
from jaxkernels._src.sampler import stencils

# Samples a float image at a grid. Both the image and the result are in the spec's data format.
Sampler = Callable[[jax.Array, jax.Array], jax.Array]


def _without_nan(sampler: Sampler, x: jax.Array, grid: jax.Array) -> jax.Array:
    """For a type that has no NaN, a NaN point counts as one outside the image."""
    y = sampler(x, grid)
    return jnp.where(jnp.isnan(y), 0, y)


def _nearest_integers(sampler: Sampler, axis: int, x: jax.Array, grid: jax.Array) -> jax.Array:
    """float32 holds 24 bits, so a wider integer goes through as several channels of 16."""
    if x.dtype.itemsize <= 2:
        return sampler(x.astype(np.float32), grid).astype(x.dtype)
    parts = jnp.unstack(lax.bitcast_convert_type(x, np.uint16), axis=-1)
    y = sampler(jnp.concatenate(parts, axis).astype(np.float32), grid).astype(np.uint16)
    return lax.bitcast_convert_type(jnp.stack(jnp.split(y, len(parts), axis), axis=-1), x.dtype)


def _share_outside(spec: GridSampleSpec, grid: jax.Array) -> jax.Array:
    """The weight of a sample's taps outside the image: exactly 0 if none is, and 1 if all are."""
    shares = []
    for size, coordinate in zip(spec.sizes, jnp.unstack(grid[:, None], axis=-1)[::-1], strict=True):
        position, near = stencils.drop_huge(xla.in_pixels(coordinate, size, spec.align_corners))
        weight, cell = stencils.taps(position, spec.method)
        outside = jnp.unstack(~near | (cell < 0) | (cell >= size), axis=1)
        terms = (
            jnp.where(o, w, 0) for o, w in zip(outside, jnp.unstack(weight, axis=1), strict=True)
        )
        shares.append(jnp.where(jnp.stack(outside).all(axis=0), 1, sum(terms)))
    return 1 - functools.reduce(jnp.multiply, (1 - share for share in shares))


def sample(
    sampler: Sampler, spec: GridSampleSpec, x: jax.Array, grid: jax.Array, fill: jax.Array | None
) -> jax.Array:
    """`fill` has one value, or one for each channel. `None` stands for zeros."""
    axis, is_float = 1 if spec.channels_first else x.ndim - 1, jnp.issubdtype(x.dtype, jnp.floating)
    if is_float and fill is None:
        return sampler(x, grid)
    if not is_float:
        sampler = functools.partial(_without_nan, sampler)
    wide = arguments.accumulation_dtype(x.dtype)
    if spec.method == "nearest":
        y = sampler(x, grid) if is_float else _nearest_integers(sampler, axis, x, grid)
        if fill is None:
            return y
        # Only the sampler knows which way it rounds a point on the edge, so it samples ones too.
        ones = jnp.ones_like(lax.slice_in_dim(x, 0, min(x.shape[axis], 1), axis=axis), wide)
        outside = sampler(ones, lax.stop_gradient(grid)) == 0
        # A float fill is broadcast while wide, so that its gradient is summed wide.
        fill = arrays.along(fill.astype(wide if is_float else x.dtype), axis, x.ndim)
        return jnp.where(outside, jnp.broadcast_to(fill, y.shape).astype(x.dtype), y)
    # Widened once, so that the image's and the fill's parts of its gradient add up before rounding.
    grid = grid.astype(arguments.accumulation_dtype(x.dtype, grid.dtype))
    y = sampler(x.astype(wide), grid)
    if fill is not None:
        share = jnp.expand_dims(_share_outside(spec, grid).astype(wide), axis)
        fill = arrays.along(fill.astype(wide), axis, x.ndim)
        # A NaN or infinite fill reaches only the samples that give it a weight.
        y += jnp.where(jnp.isfinite(fill) | (share != 0), fill, 0) * share
    return arrays.rounded(y, x.dtype)
