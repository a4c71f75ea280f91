"""Runs a GPU kernel in plain JAX, on any platform.

A live access that would fault on a GPU, out of bounds or misaligned, turns floats into NaN.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkernels._src.pallas import launch as pallas_launch
from jaxkernels._src.pallas.gpu import block
from jaxkernels._src.pallas.indexing import within


class Block(block.Block):
    def gather(self, ref: Any, index: jax.Array, live: jax.Array) -> jax.Array:
        values: jax.Array = _gather(self.tile.vector, ref[...], index, live)
        return values

    def scatter(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        ref[...] = _scatter("set", self.tile.vector, ref[...], index, live, values)

    def scatter_add(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        ref[...] = _scatter("add", self.tile.vector, ref[...], index, live, values)


def call(launch: block.Launch, *inputs: jax.Array) -> list[jax.Array]:
    return pallas_call(Block, launch, *inputs, interpret=True)


def pallas_call(
    block_type: Any, launch: block.Launch, *inputs: jax.Array, **options: Any
) -> list[jax.Array]:
    zeros = [jnp.zeros(out.shape, out.dtype) for out in launch.outputs if launch.zeroed]

    def body(*refs: Any) -> None:
        used = refs[: len(inputs)] + refs[len(inputs) + len(zeros) :]
        launch.body(block_type(launch.tile, launch.product), pl.program_id(0), *used)

    results = pl.pallas_call(
        body,
        pallas_launch.out_shapes(launch.outputs),
        grid=(launch.blocks,),
        input_output_aliases={len(inputs) + i: i for i in range(len(zeros))},
        name=launch.name,
        **options,
    )(*inputs, *zeros)
    return list(results)


@functools.partial(jax.jit, static_argnums=0)
def _gather(vector: int, array: jax.Array, index: jax.Array, live: jax.Array) -> jax.Array:
    values = array.at[index].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(live, _spoil(values, _faults(vector, array, index)), 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _scatter(
    method: str, vector: int, array: jax.Array, index: jax.Array, live: jax.Array, values: jax.Array
) -> jax.Array:
    target = array.at[jnp.where(live, index, -1)]
    result = getattr(target, method)(values, mode="drop", wrap_negative_indices=False)
    return _spoil(result, (_faults(vector, array, index) & live).any())


def _faults(vector: int, array: jax.Array, index: jax.Array) -> jax.Array:
    outside = ~within(index, array.size)
    return outside if index.ndim == 1 else outside | (index[:, :1] & (vector - 1) != 0)


def _spoil(values: jax.Array, faults: jax.Array) -> jax.Array:
    floating = jnp.issubdtype(values.dtype, jnp.floating)
    return jnp.where(faults, jnp.nan, values) if floating else values
