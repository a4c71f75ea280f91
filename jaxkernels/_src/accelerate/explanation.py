"""The table that says what runs each layer of a function."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.accelerate import loops, rewrite
from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.equations import Atom, type_of
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import layers

_ON_XLA = ("conv_general_dilated", "dot_general", "reduce_window", "select_and_scatter")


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


def _of_kernel(scope: str, eqn: JaxprEqn, kernel: primitive.Chosen, algorithm: str = "") -> Row:
    found = kernel.describe()
    shapes = found.shapes or _shapes(eqn.invars[:2], eqn.outvars[0])
    runner = f"native {algorithm or found.algorithm}".rstrip()
    return Row(scope, kernel.name, shapes, runner, ", ".join((*found.before, *found.after)))


def rows(jaxpr: Jaxpr, refusal: str | None, scope: str = "") -> Iterator[Row]:
    """Those of a flat `jaxpr`. It has been rewritten, unless `refusal` says why it cannot be."""
    context = rewrite.context_of(jaxpr)
    for eqn in jaxpr.eqns:
        name, kernel = eqn.primitive.name, primitive.chosen(eqn)
        own = "/".join(filter(None, (scope, str(eqn.source_info.name_stack))))
        kernel = kernel.kernel if isinstance(kernel, loops.Indexed) else kernel
        if isinstance(kernel, layers.Separable):
            for part in kernel.layers:
                yield _of_kernel(own, eqn, part, "bands" + ", packed" * part.core.is_packed)
        elif kernel:
            if kernel.name not in ("pack", "sweep"):
                yield _of_kernel(own, eqn, kernel)
        elif operation := primitive.operation_of(eqn):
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
