"""The table that says what runs each layer of a function."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.accelerate import rewrite
from jaxkernels._src.expr.sweep import Concatenation, Sweep
from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.editing import Atom, type_of
from jaxkernels._src.native import primitive, target
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv.native.packing import Weights

_ON_XLA = ("conv_general_dilated", "reduce_window", "select_and_scatter")


class Row(NamedTuple):
    scope: str
    operation: str
    shapes: str
    kernel: str
    # What was fused into the kernel, or why the layer stays with XLA.
    note: str


class Explanation(str):
    """The table as text. `rows` has its cells."""

    rows: Sequence[Row]

    def __new__(cls, rows: Sequence[Row]) -> "Explanation":
        lines = [Row("scope", "operation", "shapes", "kernel", "fused, or why not"), *rows]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        text = "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        table = super().__new__(cls, text)
        table.rows = rows
        return table

    def __getnewargs__(self) -> Any:
        return (self.rows,)

    def __repr__(self) -> str:
        return str(self)


def _shapes(inputs: Sequence[Atom], result: Atom) -> str:
    def text(atom: Atom) -> str:
        return "x".join(map(str, type_of(atom).shape))

    return f"{', '.join(map(text, inputs))} -> {text(result)}"


def _of_layer(eqn: JaxprEqn, layer: Any) -> tuple[str, str, str, str]:
    fused, kernel = [], "native"
    shapes = _shapes(eqn.invars[:2], eqn.outvars[0])
    if isinstance(layer, layers.Convolution | layers.WeightGradient):
        problem, kernel = layer.problem, f"native {layer.plan(target.current()).name}"
        _, inputs, groups, outputs = problem.weight.shape
        weight = *(window.kernel for window in problem.windows), inputs, groups * outputs
        arrays = problem.input_shape, weight, problem.output_shape
        is_gradient = isinstance(layer, layers.WeightGradient)
        first, second, result = (
            "x".join(map(str, arrays[i])) for i in ((0, 2, 1) if is_gradient else (0, 1, 2))
        )
        shapes = f"{first}, {second} -> {result}"
        fused += sorted({f"{w.boundary} padding" for w in problem.windows if w.boundary != "zeros"})
        if getattr(layer, "weights", Weights.STORED) is not Weights.STORED:
            kernel += ", packed"
    fused += layer.epilogue.operations if hasattr(layer, "epilogue") else []
    name = layer.name + " weight gradient" * isinstance(layer, layers.WeightGradient)
    return name, shapes, kernel, ", ".join(fused)


def rows(jaxpr: Jaxpr, refusal: str | None, scope: str = "") -> Iterator[Row]:
    """Those of a flat `jaxpr`. It has been rewritten, unless `refusal` says why it cannot be."""
    context = rewrite.context_of(jaxpr)
    for eqn in jaxpr.eqns:
        name, operation = eqn.primitive.name, eqn.params.get("operation")
        own = "/".join(filter(None, (scope, str(eqn.source_info.name_stack))))
        if isinstance(operation, layers.Separable):
            for layer in operation.layers:
                name, shapes, _, fused = _of_layer(eqn, layer)
                yield Row(own, name, shapes, "native bands" + ", packed" * layer.is_packed, fused)
        elif primitive.is_chosen(eqn):
            if not isinstance(operation, layers.Pack | Sweep | Concatenation):
                yield Row(own, *_of_layer(eqn, operation))
        elif name.startswith("native") and operation:
            arrays = editing.shapes((*eqn.invars, *eqn.outvars))
            reason = refusal or primitive.refusal(operation, arrays, eqn.params["depth"])
            shapes = _shapes(eqn.invars[:2], eqn.outvars[0])
            yield Row(own, operation.name, shapes, "XLA" if reason else "native", reason or "")
        elif name.startswith(_ON_XLA):
            why = refusal or rewrite.match(eqn, context) or "no kernel computes this reduction"
            yield Row(own, name, _shapes(eqn.invars[:2], eqn.outvars[0]), "XLA", str(why))
        elif name == "linear_map":
            yield from rows(_of_linear_map(eqn), refusal, own)
        for body in editing.bodies(eqn):
            # The body of a `shard_map` is rewritten apart from the program around it.
            is_apart = name == "shard_map" and not refusal
            yield from rows(
                rewrite.rewrite(body) if is_apart else flattening.flattened(body), refusal, own
            )


def _of_linear_map(eqn: JaxprEqn) -> Jaxpr:
    """The program behind one of our linear operators, such as an average pool."""
    types, fixed = [*map(type_of, eqn.invars)], eqn.params["fixed"]
    return flattening.flattened(
        editing.trace(eqn.params["maps"].apply, types[:fixed], types[fixed:])[0]
    )
