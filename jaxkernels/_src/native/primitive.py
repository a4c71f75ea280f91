"""A JAX primitive that becomes a native kernel where one can run, and XLA's operations elsewhere.

The platform, the number of devices and whether the program is exported are known only when it is
lowered, so that is when the choice is made. Nothing before it imports LLVM.
"""

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jaxkernels._src import dispatch
from jaxkernels._src.native import entry

Shape = jax.ShapeDtypeStruct

_SHARDED = (
    "a native kernel cannot be partitioned, so every device would gather the whole batch; call it "
    "inside jax.shard_map over all mesh axes"
)


class Operation(Protocol):
    """One call, less its arrays. It is hashable, and equal ones share a kernel."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """The public operator that it belongs to."""

    @property
    def implementation(self) -> str | None:
        """`"native"`, `"xla"`, or `None` for whichever suits the program."""

    def has_batch(self, count: int) -> Sequence[bool]:
        """Whether axis 0 is the batch, for each of `count` arguments and then for the results."""

    def results(self, *arrays: Shape) -> Sequence[Shape]: ...

    def is_tiny(self, *arrays: Shape) -> bool:
        """Whether XLA's form takes too little time to be worth compiling a kernel."""

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]: ...

    def write(self, *refs: Any) -> None:
        """Writes the kernel, for the arguments followed by the results."""


def refusal(*arrays: jax.Array | None) -> str | None:
    """Why no kernel can take `arrays`, as far as that is known when tracing."""
    for array in jax.tree.leaves(arrays):
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            return "the batch size is symbolic, and a kernel is compiled for exact shapes"
        if array.dtype == np.float64:
            return "the kernels have no float64"
    return None


def define(name: str) -> Primitive:
    """A primitive that is bound as `bind(*arrays, operation=..., depth=0)`. It has no derivative.

    Where `vmap` cannot join the batch, every array gains a leading axis, of size 1 if it is not
    mapped. `depth` counts those axes.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(_results)
    mlir.register_lowering(primitive, _lower)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    return primitive


def _evaluate(primitive: Primitive, *arrays: Any, **params: Any) -> Any:
    with jax.disable_jit(False):
        return _jitted(primitive, **params)(*arrays)


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def _like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(
        shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
    )


def _unmapped(avals: Sequence[Any], depth: int) -> list[Shape]:
    return [Shape(aval.shape[depth:], aval.dtype) for aval in avals]


def _results(*avals: Any, operation: Operation, depth: int) -> list[Any]:
    mapped = np.broadcast_shapes(*(aval.shape[:depth] for aval in avals))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    first = avals[0].update(manual_axis_type=avals[0].manual_axis_type.update(varying=varying))
    results = operation.results(*_unmapped(avals, depth))
    return [_like(first, (*mapped, *result.shape), result.dtype) for result in results]


def _on_xla(*arrays: jax.Array, operation: Operation, depth: int) -> Sequence[jax.Array]:
    return over_depth(operation.on_xla, depth, *arrays)


def over_depth(
    function: Callable[..., Sequence[jax.Array]], depth: int, *arrays: jax.Array
) -> Sequence[jax.Array]:
    """`function(*arrays)`, mapped over the `depth` leading axes that `vmap` has added."""
    if not depth:
        return list(function(*arrays))
    size = np.broadcast_shapes(*(array.shape[:1] for array in arrays))[0]
    axes = [0 if array.shape[0] == size else None for array in arrays]
    inner = functools.partial(over_depth, function, depth - 1)
    return jax.vmap(inner, axes)(*(a if a.shape[0] == size else a[0] for a in arrays))


def _batch(
    primitive: Primitive, axis: Any, arrays: Any, dims: Any, *, operation: Operation, depth: int
) -> tuple[Sequence[jax.Array], list[int | None]]:
    bind: Callable[..., Sequence[jax.Array]] = functools.partial(
        primitive.bind, operation=operation
    )
    if all(dim is None for dim in dims):
        results = bind(*arrays, depth=depth)
        return results, [None] * len(results)
    if any(any(jax.typeof(array).sharding.spec) for array in arrays):
        reason: str | None = _SHARDED
    else:
        reason = refusal(*arrays)
    dispatch.settle(operation.name, operation.implementation, reason)
    if reason or not axis.size:
        portable = functools.partial(_on_xla, operation=operation, depth=depth)
        results = jax.vmap(portable, tuple(dims))(*arrays)
        return results, [0] * len(results)

    def moved(array: jax.Array, dim: int | None, to: int) -> jax.Array:
        return jnp.expand_dims(array, to) if dim is None else jnp.moveaxis(array, dim, to)

    *has_batch, results_have_batch = operation.has_batch(len(arrays))
    shared = [a for a, d, b in zip(arrays, dims, has_batch, strict=True) if b and d is None]
    mapped = [a for a, d in zip(arrays, dims, strict=True) if d is not None]
    # Joining copies what the examples share, such as one large image that many grids sample.
    copies_much = axis.size * sum(a.size for a in shared) > 4 * sum(a.size for a in mapped)
    maps_weights = any(d is not None and not b for d, b in zip(dims, has_batch, strict=True))
    if not results_have_batch or maps_weights or copies_much:
        results = bind(
            *(moved(a, d, 0) for a, d in zip(arrays, dims, strict=True)), depth=depth + 1
        )
        return results, [0] * len(results)

    def joined(array: jax.Array, dim: int | None) -> jax.Array:
        array = moved(array, dim, depth)
        shape = (*array.shape[:depth], axis.size, *array.shape[depth + 1 :])
        return jax.lax.collapse(jnp.broadcast_to(array, shape), depth, depth + 2)

    operands = [joined(a, d) if b else a for a, d, b in zip(arrays, dims, has_batch, strict=True)]
    results = [
        y.reshape(*y.shape[:depth], axis.size, y.shape[depth] // axis.size, *y.shape[depth + 1 :])
        for y in bind(*operands, depth=depth)
    ]
    return results, [depth] * len(results)


def _program_refusal(ctx: Any) -> str | None:
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return "an exported program must not depend on this machine's processor"
    if tuple(module.platforms) != ("cpu",):
        return f"it needs a CPU, but this program is for {' and '.join(module.platforms)}"
    return _SHARDED if dispatch.partitions(ctx) > 1 else None


def _lower(ctx: Any, *operands: Any, operation: Operation, depth: int) -> Any:
    wanted = dispatch.settle(operation.name, operation.implementation, _program_refusal(ctx))
    wanted = wanted or dispatch.preferred_implementation()
    arrays = tuple(Shape(aval.shape, aval.dtype) for aval in (*ctx.avals_in, *ctx.avals_out))
    if wanted == "native" or (wanted is None and (depth or not operation.is_tiny(*arrays))):
        launch = importlib.import_module("jaxkernels._src.native.launch")
        reason = launch.refusal(arrays, demanded=wanted == "native")
        if dispatch.settle(operation.name, operation.implementation, reason) != "xla":
            scratch, attributes = launch.prepare(operation, arrays, depth)
            buffers = [_like(ctx.avals_out[0], [size], np.uint8) for size in scratch]
            extended = ctx.replace(avals_out=[*ctx.avals_out, *buffers])
            results = jax.ffi.ffi_lowering(entry.NAME)(extended, *operands, **attributes)
            return list(results)[: len(ctx.avals_out)]
    return mlir.lower_fun(_on_xla)(ctx, *operands, operation=operation, depth=depth)
