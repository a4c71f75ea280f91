"""Applies a tap table to each of several axes, with gathers or with matrix products."""

import functools
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from jaxkernels._src import autodiff, dispatch
from jaxkernels._src.taps import gathers, products
from jaxkernels._src.taps.table import Taps

Tables = Mapping[int, Taps]
Form = Callable[[jax.Array, Tables], jax.Array]


def apply(x: jax.Array, tables: Tables) -> jax.Array:
    """Applies each table along its axis. Sums are float32 or wider, and are rounded once."""
    # Shrinking first keeps the arrays in between small.
    ordered = sorted(tables.items(), key=lambda item: (item[1].out / item[1].size, item[0]))
    tables = {axis: table for axis, table in ordered if not table.is_identity}
    if not tables:
        return x
    if x.dtype == jnp.bool_:
        return apply(x.astype(jnp.uint8), tables) != 0

    def run(transposed: bool, x: jax.Array) -> jax.Array:
        def rounded(form: Form, tables: Tables) -> Callable[[jax.Array], jax.Array]:
            return lambda x: form(x, tables).astype(x.dtype)

        gathered = gathers.transposed(tables) if transposed else tables
        return dispatch.by_platform(
            x,
            tpu=rounded(products.transpose if transposed else products.apply, tables),
            gpu=rounded(gathers.in_halves, gathered),
            default=rounded(gathers.apply, gathered),
        )

    if not jnp.issubdtype(x.dtype, jnp.floating):
        return run(False, x)
    return autodiff.linear(functools.partial(run, False), functools.partial(run, True), x)
