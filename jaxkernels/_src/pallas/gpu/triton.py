"""Runs a GPU kernel on Pallas's Triton backend, for JAX before 0.11.2. JAX 0.12.2 has removed it.

This file, and its branch in `launch.py`, can go once the oldest supported JAX is 0.11.2.
"""

from typing import Any

import jax
from jax.experimental.pallas import triton

from jaxkernels._src.pallas.gpu import block, interpreter

_triton: Any = triton


class Block(block.Block):
    def gather(self, ref: Any, index: jax.Array, live: jax.Array) -> jax.Array:
        values: jax.Array = _triton.load(ref.at[index], mask=live, other=ref.dtype.type(0))
        return values

    def scatter(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        _triton.store(ref.at[index], values, mask=live)

    def scatter_add(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        _triton.atomic_add(ref, index, values, mask=live)


def call(launch: block.Launch, *inputs: jax.Array) -> list[jax.Array]:
    parameters = _triton.CompilerParams(num_warps=8 if launch.product else 4, num_stages=1)
    return interpreter.pallas_call(Block, launch, *inputs, compiler_params=parameters)
