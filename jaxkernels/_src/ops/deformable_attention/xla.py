"""Deformable attention as one stencil for each query and head, over all levels and points."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.ops.deformable_attention.spec import AttentionSpec
from jaxkernels._src.sampler import resample, stencils


def _locate(spec: AttentionSpec, dtype: Any, _: Any, *fields: jax.Array) -> stencils.Stencil:
    wide = arguments.accumulation_dtype(dtype, *(field.dtype for field in fields))
    locations, weights = (field.astype(wide) for field in fields)
    heads, points = weights.shape[2], weights.shape[4]
    # All are (N, 1, levels * points, Q, heads).
    x, y, factor = (
        jnp.moveaxis(lax.collapse(field, 3, 5), 3, 1)[:, None]
        for field in (*jnp.unstack(locations, axis=-1), weights)
    )
    areas = np.prod(spec.levels, axis=1)
    height, width, first = (
        arrays.along(np.repeat(of_level, points).astype(np.int32), 2, x.ndim)
        for of_level in (*np.transpose(spec.levels), np.cumsum(areas) - areas)
    )

    def side(location: jax.Array, size: Any, pitch: Any) -> stencils.Side:
        position, near = stencils.drop_huge(location * size.astype(location.dtype) - 0.5)
        return stencils.side(*stencils.taps(position, "linear"), near, size, pitch)

    down, across = side(y, height, width * heads), side(x, width, heads)
    start = first * heads + arrays.along(jnp.arange(heads, dtype=jnp.int32), -1, x.ndim)
    down = stencils.Side(down.weight * factor, down.offset + start, down.inside)
    nan = stencils.nan_or_zero([y, x])
    return stencils.merge_samples(stencils.combine([down, across], dtype, nan))


def attend(
    spec: AttentionSpec, value: jax.Array, locations: jax.Array, weights: jax.Array
) -> jax.Array:
    locate = functools.partial(_locate, spec, arguments.accumulation_dtype(value.dtype))
    return lax.collapse(resample.resample(locate, lax.collapse(value, 1, 3), locations, weights), 2)
