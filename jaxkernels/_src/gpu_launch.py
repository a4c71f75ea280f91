"""Runs a GPU kernel over a grid."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkernels._src import launch, triton


@dataclasses.dataclass(frozen=True)
class Tile:
    """The work of one program of a kernel, and how it is compiled. Extents are powers of two."""

    pixels: int
    channels: int
    outputs: int = 1  # Output channels, for kernels with a matrix product.
    warps: int = 4
    stages: int = 1


def refusal(arrays: Sequence[jax.Array], result_size: int, *, interpret: bool) -> str | None:
    """Why no GPU kernel can take `arrays`, if there is a reason."""
    if not interpret and not triton.installed():
        return f"JAX {jax.__version__} has no Triton backend for Pallas; 0.10.2 to 0.12.1 have one"
    return launch.refusal(arrays, result_size)


def run(
    name: str,
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    tile: Tile,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    *,
    interpret: bool,
    zeroed: bool = False,
) -> list[jax.Array]:
    """Calls `kernel(*position, **matrices)` at each position of `grid`, first axis fastest.

    Every array reaches the kernel as a `triton.Matrix` whose columns are its last axis; an input
    that is `None` is left out. Outputs start as zeros if `zeroed`, and undefined otherwise.
    """
    given = {key: array for key, array in inputs.items() if array is not None}
    matrix = triton.InterpretedMatrix if interpret else triton.Matrix

    def body(*refs: Any) -> None:
        used = refs[: len(given)] + refs[-len(outputs) :]
        matrices = dict(zip([*given, *outputs], map(matrix, used), strict=True))
        kernel(*map(pl.program_id, range(len(grid))), **matrices)

    def call(*arrays: jax.Array) -> list[jax.Array]:
        zeros = [jnp.zeros(out.shape, out.dtype) for out in outputs.values()]
        if any(array.size == 0 for array in arrays):
            return zeros
        flat = [array.reshape(-1, array.shape[-1]) for array in (*arrays, *zeros)]
        aliases = {len(arrays) + i: i for i in range(len(zeros))} if zeroed else {}
        results = pl.pallas_call(
            body,
            launch.out_shapes(flat[len(arrays) :]),
            grid=grid,
            input_output_aliases=aliases,
            compiler_params=None if interpret else triton.compiler_params(tile.warps, tile.stages),
            interpret=interpret,
            name=name,
        )(*flat[: len(arrays) + len(aliases)])
        return [result.reshape(out.shape) for result, out in zip(results, zeros, strict=True)]

    return launch.run(name, call, list(given.values()), list(outputs.values()))
