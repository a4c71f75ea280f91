"""Resizes with a front end's own tap tables, on the backends of `jaxkernels.interpolate`."""

import functools
from collections.abc import Mapping

import jax

from jaxkernels._src import arguments, data_format
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.taps import filters, sums
from jaxkernels._src.taps.native import limits
from jaxkernels._src.taps.native import sums as native_sums
from jaxkernels._src.taps.table import Taps


def apply(name: str, x: jax.Array, tables: Mapping[int, Taps]) -> jax.Array:
    """Applies each table along its axis of `x`. Any axes may have one."""
    tables = {axis: taps for axis, taps in tables.items() if not taps.is_identity}
    on_xla = functools.partial(sums.apply, tables=tables)
    channels_first = 1 not in tables
    axes = data_format.spatial_axes(x.ndim, channels_first)
    is_image = len(axes) <= arguments.MAX_RANK and tables.keys() <= set(axes)
    if not tables or not is_image or not all(type(n) is int and n for n in x.shape[1:]):
        return on_xla(x)
    every = tuple(tables.get(axis) or filters.identity(x.shape[axis]) for axis in axes)
    shape = data_format.resized(x.shape, [taps.out for taps in every], channels_first)
    return Kernels(name, None, native_sums, (every, channels_first), defers_xla=True).linear(
        on_xla,
        jax.ShapeDtypeStruct(shape, x.dtype),
        x,
        refusal=limits.refusal(x, [(taps.size, taps.out, taps.slots) for taps in every]),
    )
