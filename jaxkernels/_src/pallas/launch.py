"""Runs a Pallas kernel, or says why it cannot run where the program is going.

The platform and the number of devices are known only when a program is lowered. So a launch is a
primitive, which checks both there and then becomes a `pallas_call`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxkernels._src import arguments, dispatch

_SHARDED = (
    "a Pallas kernel cannot be partitioned, so every device would gather the whole batch; call it "
    "inside jax.shard_map over all mesh axes, or use implementation='xla'"
)


def refusal(arrays: Sequence[jax.Array], result_size: int) -> str | None:
    """Why no kernel can take `arrays`, if there is a reason."""
    if reason := size_refusal([result_size, *(array.size for array in arrays)]):
        return reason
    for array in arrays:
        mesh = jax.typeof(array).sharding.mesh
        if any(size > 1 and axis not in mesh.manual_axes for axis, size in mesh.shape.items()):
            return _SHARDED
    return None


def size_refusal(sizes: Sequence[int]) -> str | None:
    if any(map(jax.export.is_symbolic_dim, sizes)):
        return "the batch size is symbolic, and a kernel's grid must be known"
    if max(sizes) > arguments.MAX_IMAGE_ELEMENTS:
        return f"an array has {max(sizes)} elements, and the kernels index at most 2**31 - 1"
    return None


def run(
    name: str,
    call: Callable[..., Sequence[jax.Array]],
    arrays: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    *,
    has_effects: bool = False,
) -> list[jax.Array]:
    """`call(*arrays)`, which gives `outputs` from a `pallas_call`, on each device's own data."""
    structs = [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]
    effects = frozenset(jax.make_jaxpr(call)(*structs).effects if has_effects else ())
    with jax.named_scope(name):
        results: list[jax.Array] = _launch_p.bind(
            *arrays, call=call, outputs=tuple(outputs), side_effects=effects
        )
    return results


def out_shapes(outputs: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    """`outputs`, as a `pallas_call` wants them under `shard_map` too."""
    unvarying = jax.typeof(jnp.zeros(())).manual_axis_type
    return [jax.ShapeDtypeStruct(o.shape, o.dtype, manual_axis_type=unvarying) for o in outputs]


def _shapes(*avals: Any, outputs: Sequence[Any], side_effects: Any, **_: Any) -> Any:
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    return [_like(avals[0], out, varying) for out in outputs], side_effects


def _like(aval: Any, struct: Any, varying: frozenset[Any]) -> Any:
    """An array of `struct`'s shape and type on `aval`'s mesh."""
    return aval.update(
        shape=struct.shape,
        dtype=struct.dtype,
        weak_type=False,
        sharding=aval.sharding.update(spec=jax.sharding.PartitionSpec()),
        manual_axis_type=aval.manual_axis_type.update(varying=varying),
    )


def _program_refusal(ctx: Any) -> str | None:
    if len(platforms := ctx.platforms or ctx.module_context.platforms) > 1:
        return f"a kernel is for one platform, but this program is for {' and '.join(platforms)}"
    if dispatch.partitions(ctx) > 1:
        return _SHARDED
    # Again, since a `vmap` may have added axes.
    return size_refusal([aval.size for aval in (*ctx.avals_in, *ctx.avals_out)])


def _lower(ctx: Any, *args: Any, call: Any, **_: Any) -> Any:
    if reason := _program_refusal(ctx):
        raise NotImplementedError(f"{reason}. implementation=None and 'xla' always run")
    # A kernel sees one device's data, so which mesh axes that varies over is not its concern.
    local = ctx.replace(
        avals_in=[_like(aval, aval, frozenset()) for aval in ctx.avals_in],
        avals_out=[_like(aval, aval, frozenset()) for aval in ctx.avals_out],
    )
    results = mlir.lower_fun(call, multiple_results=True)(local, *args)
    ctx.set_tokens_out(local.tokens_out)
    return results


def _batch(mapped: Any, args: Any, axes: Any, *, call: Any, outputs: Any, **params: Any) -> Any:
    if all(axis is None for axis in axes):
        return _launch_p.bind(*args, call=call, outputs=outputs, **params), [None] * len(outputs)
    outputs = tuple(jax.ShapeDtypeStruct((mapped.size, *o.shape), o.dtype) for o in outputs)
    results = _launch_p.bind(*args, call=jax.vmap(call, tuple(axes)), outputs=outputs, **params)
    return results, [0] * len(results)


def _evaluate(*args: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return jax.jit(functools.partial(_launch_p.bind, **params))(*args)


_launch_p = Primitive("pallas_kernel")
_launch_p.multiple_results = True
_launch_p.def_impl(_evaluate)
_launch_p.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_launch_p, _lower)
batching.fancy_primitive_batchers[_launch_p] = _batch
