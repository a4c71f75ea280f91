"""Portable resizing: a table of taps for each axis."""

import jax

from jaxkernels._src import data_format
from jaxkernels._src.ops.interpolate import formula, tables
from jaxkernels._src.ops.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps import sums
from jaxkernels._src.taps.formula import Table

# A table is built on the host and becomes a constant of the program.
_MAX_TABLE_ENTRIES = 1 << 18


def resize(spec: InterpolateSpec, x: jax.Array) -> jax.Array:
    positions = data_format.spatial_axes(x.ndim, spec.channels_first)
    taps = {p: _taps(spec, axis) for p, axis in zip(positions, spec.axes, strict=True)}
    return sums.apply(x, taps)


def _taps(spec: InterpolateSpec, axis: Resize) -> Table:
    is_long = max(axis.size, axis.out * spec.slots(axis)) > _MAX_TABLE_ENTRIES
    return formula.taps(spec, axis) if is_long and axis.is_simple else tables.taps(spec, axis)
