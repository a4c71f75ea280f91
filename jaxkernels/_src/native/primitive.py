"""The JAX primitives that become native kernels. There are two kinds.

An operator binds one from `define`, which has an XLA form too. The choice between the two is made
when the program is lowered, and nothing before that imports LLVM. `operator.Kernels` adds the usual
derivatives to such a primitive. A rewrite that has made the choice already calls `run`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import batching, mlir

from jaxkernels._src.graph import checks, editing
from jaxkernels._src.native import choice, launch, mapping
from jaxkernels._src.native.launch import Kernel

Shape = jax.ShapeDtypeStruct

# The name of a chosen kernel starts with this, and ends with its first few fused operations.
_CHOSEN, _NAMED_OPERATIONS = "native_layer_", 6


class Description(NamedTuple):
    """What `explain` and a profile say of a kernel."""

    shapes: str = ""
    algorithm: str = ""
    # The work that it does on its input, and on its sums.
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    # The type in which it multiplies.
    dtype: str = ""
    # The multiplications of a direct sum.
    products: int = 0
    # The size of its arguments and results, which is filled in when it is lowered.
    bytes: int = 0

    def as_text(self) -> str:
        """For an attribute of the custom call, so without quotes, which XLA would escape."""
        # A search of the program for a tensor's shape should not find it here.
        fields = self._replace(shapes=self.shapes.replace("x", "*"))
        return "|".join(";".join(x) if isinstance(x, tuple) else str(x) for x in fields)

    @classmethod
    def from_text(cls, text: str) -> "Description":
        shapes, algorithm, *fused, dtype, products, size = text.split("|")
        before, after = (tuple(filter(None, names.split(";"))) for names in fused)
        return cls(
            shapes.replace("*", "x"), algorithm, before, after, dtype, int(products), int(size)
        )


def shapes_text(inputs: Sequence[Sequence[int]], results: Sequence[Sequence[int]]) -> str:
    def text(shapes: Sequence[Sequence[int]]) -> str:
        return ", ".join("x".join(map(str, shape)) or "scalar" for shape in shapes)

    return " -> ".join(filter(None, (text(inputs), text(results))))


class Chosen(Kernel, Protocol):
    """A kernel that a program holds once it is certain to run on this CPU."""

    def describe(self) -> Description: ...


class Operation(Kernel, Protocol):
    """A kernel that has an XLA form too, and can be mapped."""

    @property
    def implementation(self) -> str | None:
        """`"native"`, `"xla"`, or `None` for whichever suits the program."""

    def has_batch(self, count: int) -> Sequence[bool]:
        """Whether axis 0 is the batch, for each of `count` arguments and then for the results."""

    def is_tiny(self, *arrays: Shape) -> bool:
        """Whether XLA's form takes too little time to be worth compiling a kernel."""

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]: ...

    def as_layer(self, *arrays: Shape) -> Chosen | None:
        """For these arguments and results, its kernel as one that other work can join."""


def define(name: str) -> Primitive:
    """A primitive that is bound as `bind(*arrays, operation=..., depth=0)`. It has no derivative.

    Where `vmap` cannot join the batch, every array gains a leading axis, of size 1 if it is not
    mapped. `depth` counts those axes.
    """
    primitive = _primitive(name, _lower)
    batching.fancy_primitive_batchers[primitive] = functools.partial(_batch, primitive)
    checks.check_results(primitive)
    return primitive


@functools.cache
def _chosen(label: str) -> Primitive:
    """A profile shows an instruction under its primitive's name, so each label has a primitive."""
    return _primitive(_CHOSEN + label, _lower_chosen)


def _primitive(name: str, lower: Callable[..., Any]) -> Primitive:
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_evaluate, primitive))
    primitive.def_abstract_eval(_results)
    mlir.register_lowering(primitive, lower)
    return primitive


def _evaluate(primitive: Primitive, *arrays: Any, **params: Any) -> Any:
    # Under these flags a `jit` looks for the cause by calling this again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(primitive, **params)(*arrays)
    checks.raise_for_debug_flags(params["operation"].name, results)
    return results


@functools.lru_cache(maxsize=256)
def _jitted(primitive: Primitive, **params: Any) -> Any:
    return jax.jit(functools.partial(primitive.bind, **params))


def _results(*avals: Any, operation: Kernel, depth: int) -> list[Any]:
    mapped = np.broadcast_shapes(*(aval.shape[:depth] for aval in avals))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in avals))
    first = avals[0].update(manual_axis_type=avals[0].manual_axis_type.update(varying=varying))
    results = operation.results(*(Shape(aval.shape[depth:], aval.dtype) for aval in avals))
    return [launch.like(first, (*mapped, *result.shape), result.dtype) for result in results]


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
    bind: mapping.Bind = functools.partial(primitive.bind, operation=operation)
    if all(dim is None for dim in dims):
        results = bind(*arrays, depth=depth)
        return results, [None] * len(results)
    if any(any(jax.typeof(array).sharding.spec) for array in arrays):
        reason: str | None = choice.SHARDED
    else:
        reason = choice.array_refusal(*arrays)
    choice.settle(operation.name, operation.implementation, reason)
    if reason or not axis.size:
        portable = functools.partial(_on_xla, operation=operation, depth=depth)
        results = jax.vmap(portable, tuple(dims))(*arrays)
        return results, [0] * len(results)
    has_batch = operation.has_batch(len(arrays))
    return mapping.mapped(bind, arrays, dims, axis.size, has_batch, depth)


def refusal(
    operation: Operation, arrays: Sequence[Shape], depth: int, known: str | None = None
) -> str | None:
    """`choice.refusal` for a call with these arguments and results."""
    is_tiny = not (known or depth or operation.implementation) and operation.is_tiny(*arrays)
    return choice.refusal(
        operation.name, operation.implementation, arrays, is_tiny=is_tiny, known=known
    )


def _lower(ctx: Any, *operands: Any, operation: Operation, depth: int) -> Any:
    arrays = launch.arrays_of(ctx)
    if refusal(operation, arrays, depth, choice.program_refusal(ctx)):
        return mlir.lower_fun(_on_xla)(ctx, *operands, operation=operation, depth=depth)
    layer = None if depth else operation.as_layer(*arrays)
    description = layer.describe() if layer else Description()
    return _custom_call(ctx, operands, operation, depth, description)


def _lower_chosen(ctx: Any, *operands: Any, operation: Chosen, depth: int) -> Any:
    return _custom_call(ctx, operands, operation, depth, operation.describe())


def _custom_call(
    ctx: Any, operands: Sequence[Any], operation: Kernel, depth: int, description: Description
) -> Any:
    shapes = shapes_text([a.shape for a in ctx.avals_in[:2]], [ctx.avals_out[0].shape])
    size = sum(array.size * array.dtype.itemsize for array in launch.arrays_of(ctx))
    # Only `profile` reads this.
    text = description._replace(shapes=description.shapes or shapes, bytes=size).as_text()
    return launch.custom_call(ctx, operands, operation, depth, text)


def run(kernel: Chosen, *arrays: jax.Array) -> Sequence[jax.Array]:
    """Calls a kernel that has been chosen already, in a program that is about to be compiled."""
    words = *kernel.name.split(), *kernel.describe().after[:_NAMED_OPERATIONS]
    results: Sequence[jax.Array] = _chosen("_".join(words)).bind(*arrays, operation=kernel, depth=0)
    return results


def chosen(eqn: JaxprEqn | None) -> Chosen | None:
    """The kernel of `eqn`, if that is a call of `run`."""
    is_call = eqn is not None and eqn.primitive.name.startswith(_CHOSEN)
    return eqn.params["operation"] if eqn and is_call else None


def operation_of(eqn: JaxprEqn) -> Operation | None:
    """That of `eqn`, if `define` has made its primitive."""
    is_ours = eqn.primitive.name.startswith("native") and not chosen(eqn)
    return eqn.params.get("operation") if is_ours else None


def kernel_of(eqn: JaxprEqn) -> Chosen | None:
    """The layer that one of our own operators becomes, if `eqn` is one and takes its kernel."""
    operation, arrays = operation_of(eqn), (*eqn.invars, *eqn.outvars)
    if not operation or eqn.params["depth"] or refusal(operation, editing.shapes(arrays), 0):
        return None
    return operation.as_layer(*editing.shapes(arrays))


def compile_ahead(jaxpr: Jaxpr) -> None:
    """Compiles the chosen kernels of a flat `jaxpr` at once. JAX would lower them one by one."""

    def arguments(eqn: JaxprEqn) -> tuple[Any, ...]:
        arrays = editing.shapes((*eqn.invars, *eqn.outvars))
        return eqn.params["operation"], arrays, 0, len(eqn.invars)

    launch.prepare_together(map(arguments, filter(chosen, jaxpr.eqns)))
