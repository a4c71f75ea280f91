"""Moves the elementwise work that follows a kernel into that kernel."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.expr.chains import Chain, Fusion, Graph
from jaxkernels._src.expr.program import Program
from jaxkernels._src.graph import deferred, editing, flattening
from jaxkernels._src.native import primitive

_Result = TypeVar("_Result")


class Layer(primitive.Kernel, Protocol):
    """A kernel that ends in an epilogue, whose operands follow its own arguments.

    An operation whose kernel is such a layer gives it by a method `layer(*arrays)`.
    """

    @property
    def epilogue(self) -> Program: ...

    @property
    def channel_axis(self) -> int: ...


def call(function: Callable[[], _Result]) -> _Result:
    """`function()`, with each layer in it fused with the elementwise work that follows."""
    result: _Result = deferred.call(_rewrite, function)
    return result


def _rewrite(jaxpr: Jaxpr) -> Jaxpr:
    flat = flattening.flattened(jaxpr)
    builder = flattening.Builder(flat)
    for eqn in flat.eqns:
        if layer := chosen_layer(eqn):
            builder.replace(eqn, functools.partial(primitive.run, layer), *eqn.invars)
        else:
            builder.keep(eqn)
    return fused(builder.finish())


def chosen_layer(eqn: JaxprEqn) -> Any:
    """The `Layer` of one of our own operators, if `eqn` is one and takes its kernel."""
    operation = eqn.params.get("operation")
    if not hasattr(operation, "layer") or eqn.params["depth"]:
        return None
    assert operation is not None
    arrays = editing.shapes((*eqn.invars, *eqn.outvars))
    return None if primitive.refusal(operation, arrays, 0) else operation.layer(*arrays)


def fused(jaxpr: Jaxpr) -> Jaxpr:
    """A flat `jaxpr`, in which each layer has taken all that it can as its epilogue."""
    graph, fusions = Graph(jaxpr), {}
    # Where two layers meet in a residual sum, the later one takes it.
    for number, eqn in reversed(list(enumerate(jaxpr.eqns))):
        if primitive.is_chosen(eqn) and hasattr(eqn.params["operation"], "epilogue"):
            fusions[number] = Chain(graph, number, eqn.params["operation"].channel_axis).fuse()
    stored = {variable for fusion in fusions.values() for variable, _ in fusion.results}
    builder = flattening.Builder(jaxpr)
    for number in sorted(range(len(jaxpr.eqns)), key=graph.positions.__getitem__):
        eqn = jaxpr.eqns[number]
        if fusion := fusions.get(number):
            run = functools.partial(_run, eqn.params["operation"], fusion, len(eqn.invars))
            results = builder.call(eqn, run, *eqn.invars, *(a.atom for a in fusion.arguments))
            builder.define([variable for variable, _ in fusion.results], results)
        elif stored.isdisjoint(eqn.outvars):
            # What the kernel does not store is computed again by XLA, or dropped if unused.
            builder.keep(eqn)
    return builder.finish()


def _run(layer: Any, fusion: Fusion, count: int, *arrays: jax.Array) -> Sequence[jax.Array]:
    operands = [
        array.transpose(argument.order) if argument.order else array
        for array, argument in zip(arrays[count:], fusion.arguments, strict=True)
    ]
    whole = dataclasses.replace(layer, epilogue=fusion.program)
    results = primitive.run(whole, *arrays[:count], *operands)
    return [view.of(result) for result, (_, view) in zip(results, fusion.results, strict=True)]
