"""Every use of Pallas's Triton backend, and what stands in for it in the interpreter.

JAX 0.12.2 no longer has that backend, so it is imported only when a kernel is compiled for a GPU.
"""

import dataclasses
import functools
import importlib
import importlib.util
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src.indexing import within

_MODULE = "jax.experimental.pallas.triton"

Index = tuple[jax.Array, jax.Array]


def installed() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


def compiler_params(warps: int, stages: int) -> Any:
    return importlib.import_module(_MODULE).CompilerParams(num_warps=warps, num_stages=stages)


@dataclasses.dataclass(frozen=True)
class Matrix:
    """A 2-D array in GPU memory, as a kernel sees it.

    An index is a pair of int32 arrays, rows and columns, that broadcast together. It is not
    followed where `live` is false, and must be in bounds everywhere else.
    """

    ref: Any

    def load(self, index: Index, live: jax.Array) -> jax.Array:
        """The elements at `index`, and 0 where not `live`."""
        values: jax.Array = importlib.import_module(_MODULE).load(
            self.ref.at[index], mask=_spread(live, index), other=self.ref.dtype.type(0)
        )
        return values

    def store(self, index: Index, live: jax.Array, values: jax.Array) -> None:
        importlib.import_module(_MODULE).store(
            self.ref.at[index], values.astype(self.ref.dtype), mask=_spread(live, index)
        )

    def add(self, index: Index, live: jax.Array, values: jax.Array) -> None:
        """Adds atomically, in no fixed order."""
        importlib.import_module(_MODULE).atomic_add(
            self.ref, index, values, mask=_spread(live, index)
        )


class InterpretedMatrix(Matrix):
    """A `Matrix` in plain JAX, where a live index that is out of bounds turns floats into NaN.

    Triton's own interpreter rules would wrap such an index, and lose adds that repeat one.
    """

    def load(self, index: Index, live: jax.Array) -> jax.Array:
        values: jax.Array = _gather(self.ref[...], index, live)
        return values

    def store(self, index: Index, live: jax.Array, values: jax.Array) -> None:
        self.ref[...] = _scatter("set", self.ref[...], index, live, values.astype(self.ref.dtype))

    def add(self, index: Index, live: jax.Array, values: jax.Array) -> None:
        self.ref[...] = _scatter("add", self.ref[...], index, live, values)


@jax.jit
def _gather(array: jax.Array, index: Index, live: jax.Array) -> jax.Array:
    place, stray = _flat(array, index)
    values = array.ravel().at[place].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(live, _spoil(values, stray), 0)


@functools.partial(jax.jit, static_argnums=0)
def _scatter(
    method: str, array: jax.Array, index: Index, live: jax.Array, values: jax.Array
) -> jax.Array:
    place, stray = _flat(array, index)
    target = array.ravel().at[jnp.where(live, place, array.size)]
    result = getattr(target, method)(values, mode="drop", wrap_negative_indices=False)
    return _spoil(result.reshape(array.shape), (stray & live).any())


def _flat(array: jax.Array, index: Index) -> tuple[jax.Array, jax.Array]:
    """Flat positions, which compile faster than pairs, and where `index` is out of bounds."""
    (rows, columns), (height, width) = index, array.shape
    inside = within(rows, height) & within(columns, width)
    return jnp.where(inside, rows * width + columns, 0), ~inside


def _spoil(values: jax.Array, stray: jax.Array) -> jax.Array:
    floating = jnp.issubdtype(values.dtype, jnp.floating)
    return jnp.where(stray, jnp.nan, values) if floating else values


def _spread(live: jax.Array, index: Index) -> jax.Array:
    return jnp.broadcast_to(live, jnp.broadcast_shapes(index[0].shape, index[1].shape))
