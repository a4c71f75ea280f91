"""Portable resizing: a table of taps for each axis."""

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, data_format
from jaxkernels._src.ops.interpolate import long_axis, tables
from jaxkernels._src.ops.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps import sums

# A table is built on the host and becomes a constant of the program.
_MAX_TABLE_ENTRIES = 1 << 18


def resize(spec: InterpolateSpec, x: jax.Array) -> jax.Array:
    positions = data_format.spatial_axes(x.ndim, spec.channels_first)
    axes = dict(zip(positions, spec.axes, strict=True))
    if not any(_is_long(spec, axis) for axis in spec.axes):
        return sums.apply(x, {p: tables.taps(spec, axis) for p, axis in axes.items()})
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    y = x.astype(arguments.accumulation_dtype(x.dtype)) if is_float else x
    # Shrinking first keeps the arrays in between small.
    for position, axis in sorted(axes.items(), key=lambda item: -item[1].ratio):
        if _is_long(spec, axis):
            y = long_axis.resize(spec, axis, position, y)
        else:
            y = sums.apply(y, {position: tables.taps(spec, axis)})
    return y.astype(x.dtype)


def _is_long(spec: InterpolateSpec, axis: Resize) -> bool:
    return axis.is_simple and max(axis.size, axis.out * spec.slots(axis)) > _MAX_TABLE_ENTRIES
