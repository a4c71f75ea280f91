"""The table that says what runs each layer of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxkernels._src.accelerate import api, loops, prepared, rewrite
from jaxkernels._src.accelerate.reports import calls, scopes
from jaxkernels._src.accelerate.reports.tables import Column, Table
from jaxkernels._src.accelerate.rules.match import Context
from jaxkernels._src.graph import editing, flattening, meshes
from jaxkernels._src.graph.equations import type_of
from jaxkernels._src.native import choice, primitive
from jaxkernels._src.ops.conv import layers

_NAMES = {
    "conv_general_dilated": "conv",
    "reduce_window": "pool",
    "reduce_window_max": "max pool",
    "reduce_window_min": "min pool",
    "reduce_window_sum": "sum pool",
    "select_and_scatter": "pool gradient",
    "select_and_scatter_add": "max pool gradient",
    "call_exported": "exported model",
}
_NO_LAYERS = "the function has no convolution, matrix product, attention, pool or resize"
_EXPORTED = "an exported model is StableHLO already; accelerate its source instead"
_EXPLICIT = "its arrays are on a mesh with explicit axes; use jax.shard_map over them"
_PARTITIONED = "the program spans several devices; use jax.shard_map over all mesh axes"
_MAPPED = "it is in a pmap or a jitted shard_map; put accelerate inside that"
_COLUMNS = (
    Column("scope", is_scope=True),
    Column("operation"),
    Column("shapes", is_detail=True),
    Column("type"),
    Column("kernel"),
    Column("fused, or why not", is_detail=True),
)


class Row(NamedTuple):
    scope: str
    operation: str
    shapes: str
    kernel: str
    # What was fused into the kernel, or why the layer stays with XLA, and why it has its type.
    note: str
    # That of the operands that it multiplies or compares.
    dtype: str


def _row(stack: str, eqn: JaxprEqn, operation: str, kernel: str, note: str) -> Row:
    scope, inputs = scopes.read(stack), [*map(type_of, eqn.invars[:2])]
    shapes = primitive.shapes_text(
        [x.shape for x in inputs], [type_of(y).shape for y in eqn.outvars[:1]]
    )
    dtype = str(inputs[0].dtype) if inputs else ""
    if scope.note == "int8":
        dtype = scope.note
    elif scope.note:
        note = "; ".join(filter(None, (note, scope.note)))
    return Row(scope.name, "resize" if scope.is_resize else operation, shapes, kernel, note, dtype)


def _of_kernel(stack: str, eqn: JaxprEqn, kernel: primitive.Chosen, algorithm: str = "") -> Row:
    found = kernel.describe()
    runner = f"native {algorithm or found.algorithm}".rstrip()
    row = _row(stack, eqn, kernel.name, runner, ", ".join((*found.before, *found.after)))
    # Bytes of either signedness are "int8", however the processor multiplies them.
    is_integer = {row.dtype, found.dtype} & {"int8", "uint8", "int16"}
    dtype = "int8" if is_integer and found.products else found.dtype or row.dtype
    return row._replace(shapes=found.shapes or row.shapes, dtype=dtype)


def _attention(jaxpr: Jaxpr) -> set[int]:
    """By their `id`, the pairs of products with an exponential on the way from one to the other."""
    found: set[int] = set()
    # For each value, the products that it comes from, and whether through an exponential.
    sources: dict[Var, set[tuple[int, bool]]] = {}
    for eqn in jaxpr.eqns:
        own = {source for v in editing.variables(eqn.invars) for source in sources.get(v, ())}
        if eqn.primitive.name == "dot_general":
            if scores := {product for product, is_raised in own if is_raised}:
                found |= {*scores, id(eqn)}
            own = {(id(eqn), False)} if _is_batched(eqn) else set()
        elif eqn.primitive.name == "exp":
            own = {(product, True) for product, _ in own}
        sources |= dict.fromkeys(eqn.outvars, own)
    return found


def _is_batched(eqn: JaxprEqn) -> bool:
    _, (batch, _) = eqn.params["dimension_numbers"]
    return bool(batch)


def _name(eqn: JaxprEqn, stack: str, attention: set[int]) -> str | None:
    """That of a layer that XLA runs. `None` if `eqn` is no layer."""
    name = eqn.primitive.name
    if name == "dot_general":
        plain = "matrix product" if _is_batched(eqn) else "dense"
        return "attention" if id(eqn) in attention else plain
    return "resize" if name == "gather" and scopes.read(stack).is_resize else _NAMES.get(name)


def _reason(eqn: JaxprEqn, context: Context) -> str:
    if eqn.primitive.name == "call_exported":
        return _EXPORTED
    found = rewrite.match(eqn, context)
    return found if isinstance(found, str) else "no kernel computes it in this form"


def _is_accelerated(jaxpr: Jaxpr) -> bool:
    inner = (body for eqn in jaxpr.eqns for body in jaxprs_in_params(eqn.params))
    names = (eqn.primitive.name for eqn in jaxpr.eqns)
    return "deferred" in names or any(map(_is_accelerated, inner))


def _rows(jaxpr: Jaxpr, refusal: str | None, outer: str = "") -> Iterator[Row]:
    """Those of a flat `jaxpr`. It has been rewritten, unless `refusal` says why it cannot be."""
    context = rewrite.context_of(jaxpr)
    attention = _attention(jaxpr) | context.scores.equations
    for eqn in jaxpr.eqns:
        name, kernel = eqn.primitive.name, primitive.chosen(eqn)
        stack = "/".join(filter(None, (outer, str(eqn.source_info.name_stack))))
        kernel = kernel.kernel if isinstance(kernel, loops.Indexed) else kernel
        if isinstance(kernel, layers.Separable):
            for part in kernel.layers:
                yield _of_kernel(stack, eqn, part, "bands" + ", packed" * part.core.is_packed)
        elif kernel:
            if kernel.name not in ("pack", "sweep"):
                yield _of_kernel(stack, eqn, kernel)
        elif operation := primitive.operation_of(eqn):
            arrays = editing.shapes((*eqn.invars, *eqn.outvars))
            # Our own operators need no rewriting to take their kernels.
            known = None if refusal == _MAPPED else refusal
            reason = known or primitive.refusal(operation, arrays, eqn.params["depth"])
            yield _row(stack, eqn, operation.name, "XLA" if reason else "native", reason or "")
        elif layer := _name(eqn, stack, attention):
            yield _row(stack, eqn, layer, "XLA", refusal or _reason(eqn, context))
        elif name == "deferred":
            own = flattening.flattened if refusal else eqn.params["rewrite"]
            yield from _rows(own(eqn.params["jaxpr"]), refusal, stack)
        elif name == "linear_map":
            yield from _rows(_of_linear_map(eqn), refusal, stack)
        for body in editing.bodies(eqn):
            if name == "shard_map":
                yield from _of_shard_map(eqn, body, refusal, stack)
            else:
                inner = f"{stack}/jit({eqn.params['name']})" if name == "jit" else stack
                yield from _rows(flattening.flattened(body), refusal, inner)


def _of_shard_map(eqn: JaxprEqn, body: Jaxpr, refusal: str | None, stack: str) -> Iterator[Row]:
    """Its body is rewritten apart from the program around it, if `accelerate` has reached it."""
    mesh = eqn.params["mesh"]
    manual = eqn.params.get("manual_axes") or eqn.params.get("newly_manual_axes") or ()
    if refusal in (_PARTITIONED, _EXPLICIT) and set(mesh.axis_names) <= set(manual):
        refusal = None
    refusal = refusal or (None if _is_accelerated(body) else _MAPPED)
    return _rows(flattening.flattened(body) if refusal else rewrite.rewrite(body), refusal, stack)


def _of_linear_map(eqn: JaxprEqn) -> Jaxpr:
    """The program behind one of our linear operators, such as an average pool."""
    types, fixed = [*map(type_of, eqn.invars)], eqn.params["fixed"]
    return flattening.flattened(
        editing.trace(eqn.params["maps"].apply, types[:fixed], types[fixed:])[0]
    )


def _table(rows: Sequence[Row]) -> Table[Row]:
    reasons, summary = {row.note for row in rows} or {_NO_LAYERS}, ""
    is_refused = all(row.kernel == "XLA" for row in rows)
    has_one_reason = is_refused and len(reasons) == 1
    if is_refused:
        reason = min(reasons) if has_one_reason else "each row says why"
        summary = f"No layer is taken over: {reason}"
    cells = [
        [r.scope, r.operation, r.shapes, r.dtype, r.kernel, "" if has_one_reason else r.note]
        for r in rows
    ]
    return Table.of(rows, _COLUMNS, cells, summary)


def explain(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """A table of what runs each layer of `accelerate(fun)`. Nothing is compiled.

    The layers are the convolutions, matrix products, attention, pools and resizes.

    Args:
      fun: a function, accelerated or not, or one that `prepare` has returned.
      args: its arguments, or a `jax.ShapeDtypeStruct` for any array among them.
      kwargs: its keyword arguments.

    Returns:
      Text to print. A row has a layer's named scope, shapes and type, the kernel that runs it, and
      what was fused into it or why it stays with XLA. If no layer takes a kernel, the last line
      says why. The attribute `rows` has the same as named tuples.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> def layer(x, weight):
      ...     return jax.nn.relu(jax.lax.conv(x, weight, (2, 2), "SAME") + 1)
      >>> (row,) = jk.explain(layer, jnp.ones((1, 8, 16, 16)), jnp.ones((8, 8, 3, 3))).rows
      >>> row.operation, row.dtype
      ('conv', 'float32')
    """
    api.check_callable("explain", fun)
    refusal = choice.device_refusal(calls.leaves(fun, args, kwargs))
    if isinstance(fun, prepared.Prepared) and not refusal:
        program, _ = fun.program(*args, **kwargs)
        if program.can_pack:
            return _table([*_rows(program.on_kernels(), None)])
    jaxpr, _ = calls.trace(fun, args, kwargs, rewrite.rewrite)
    types = (t for t in map(type_of, jaxpr.invars) if isinstance(t, jax.core.ShapedArray))
    if refusal in (None, choice.SHARDED) and any(map(meshes.spans_devices, types)):
        refusal = _EXPLICIT
    refusal = _PARTITIONED if refusal == choice.SHARDED else refusal
    flat = flattening.flattened(jaxpr) if refusal else rewrite.rewrite(jaxpr)
    return _table([*_rows(flat, refusal)])
