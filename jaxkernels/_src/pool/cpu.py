"""Sliding pools on CPU, where `reduce_window` is scalar code: fused gathers from tap tables."""

import jax

from jaxkernels._src import separable
from jaxkernels._src.pool import gathered, tables, xla
from jaxkernels._src.pool.spec import PoolSpec

# Tables are constants of the program. Only very long signals go past this many entries.
_MAX_TABLE_ENTRIES = 1 << 19


def _tables_fit(spec: PoolSpec) -> bool:
    return all(max(axis.out * axis.kernel, axis.size) <= _MAX_TABLE_ENTRIES for axis in spec.axes)


def max_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    return gathered.maximum(x, tables.sliding(spec)) if _tables_fit(spec) else xla.max_pool(spec, x)


def avg_pool(spec: PoolSpec, x: jax.Array) -> jax.Array:
    return separable.apply(x, tables.sliding(spec)) if _tables_fit(spec) else xla.avg_pool(spec, x)
