"""Runs a GPU kernel over a grid, or says why it cannot run where the program is going.

The platform and the number of devices are known only when a program is lowered. So a launch is a
primitive, which checks both there and then becomes a `pallas_call`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxkernels._src import arguments, triton

_SHARDED = (
    "a Pallas kernel cannot be partitioned, so every device would gather the whole batch; call it "
    "inside jax.shard_map over all mesh axes, or use implementation='xla'"
)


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
    sizes = [result_size, *(array.size for array in arrays)]
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the batch size is symbolic, and a kernel's grid must be known"
    if max(sizes) > arguments.MAX_IMAGE_ELEMENTS:
        return f"an array has {max(sizes)} elements, and the kernels index at most 2**31 - 1"
    for array in arrays:
        mesh = jax.typeof(array).sharding.mesh
        if any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items()):
            return _SHARDED
    return None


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
        unvarying = jax.typeof(zeros[0]).manual_axis_type
        results = pl.pallas_call(
            body,
            [
                jax.ShapeDtypeStruct(out.shape, out.dtype, manual_axis_type=unvarying)
                for out in flat[len(arrays) :]
            ],
            grid=grid,
            input_output_aliases=aliases,
            compiler_params=None if interpret else triton.compiler_params(tile.warps, tile.stages),
            interpret=interpret,
            name=name,
        )(*flat[: len(arrays) + len(aliases)])
        return [result.reshape(out.shape) for result, out in zip(results, zeros, strict=True)]

    with jax.named_scope(name):
        results: list[jax.Array] = _launch_p.bind(
            *given.values(), call=call, outputs=tuple(outputs.values()), interpret=interpret
        )
    return results


def _shapes(*avals: Any, outputs: Sequence[jax.ShapeDtypeStruct], **_: Any) -> list[Any]:
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [_like(avals[0], out, varying) for out in outputs]


def _like(aval: Any, struct: Any, varying: frozenset[Any]) -> Any:
    """An array of `struct`'s shape and type on `aval`'s mesh."""
    return aval.update(
        shape=struct.shape,
        dtype=struct.dtype,
        weak_type=False,
        sharding=aval.sharding.update(spec=jax.sharding.PartitionSpec()),
        manual_axis_type=aval.manual_axis_type.update(varying=varying),
    )


def _lower(ctx: Any, *args: Any, call: Any, interpret: bool, **_: Any) -> Any:
    platforms = tuple(ctx.platforms or ctx.module_context.platforms)
    if not interpret and platforms != ("cuda",):
        raise NotImplementedError(
            "implementation='pallas' needs an NVIDIA GPU, but this program is for "
            f"{' and '.join(platforms)}; use None or 'xla', or 'interpret_gpu' to check the kernel"
        )
    # Under shard_map the context describes a mesh instead, which `refusal` has checked.
    if getattr(ctx.module_context.axis_context, "num_devices", 1) > 1:
        raise NotImplementedError(_SHARDED)
    # A kernel sees one device's data, so which mesh axes that varies over is not its concern.
    local = ctx.replace(
        avals_in=[_like(aval, aval, frozenset()) for aval in ctx.avals_in],
        avals_out=[_like(aval, aval, frozenset()) for aval in ctx.avals_out],
    )
    return mlir.lower_fun(call, multiple_results=True)(local, *args)


def _batch(args: Any, axes: Any, *, call: Any, outputs: Any, interpret: bool) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    results = _launch_p.bind(
        *args,
        call=jax.vmap(call, tuple(axes)),
        outputs=tuple(jax.ShapeDtypeStruct((size, *out.shape), out.dtype) for out in outputs),
        interpret=interpret,
    )
    return results, [0] * len(results)


def _evaluate(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_launch_p.bind, **params))(*args)


_launch_p = Primitive("gpu_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(_evaluate)
_launch_p.def_abstract_eval(_shapes)
mlir.register_lowering(_launch_p, _lower)
batching.primitive_batchers[_launch_p] = _batch
