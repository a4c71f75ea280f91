"""Moves the elementwise work around a program's layers into their kernels."""

from collections.abc import Callable, Sequence, Set
from typing import Any, TypeAlias, TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import epilogues, pinning
from jaxkernels._src.graph import building, deferred, flattening, narrowing, simplifying
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive

_Result = TypeVar("_Result")
# Takes a flat jaxpr and its pinned variables to a new jaxpr, and to what its new kernels compute.
Pass: TypeAlias = Callable[[Jaxpr, Set[Var]], tuple[Jaxpr, list[Var]]]


def fused(jaxpr: Jaxpr, passes: Sequence[Pass]) -> Jaxpr:
    """A flat `jaxpr` after `passes`, in which no value has two sets of bits where that matters."""
    pinned: set[Var] = set()
    while True:
        result, computed = jaxpr, list[Var]()
        for one in passes:
            result, own = one(result, pinned)
            computed += own
        if not (more := pinning.to_pin(jaxpr, result, computed) - pinned):
            return pinning.with_stored_candidates(jaxpr, result)
        pinned |= more


def call(function: Callable[[], _Result]) -> _Result:
    """`function()`, with each of our operators in it fused with the work that follows."""
    result: _Result = deferred.call(_rewrite, function)
    return result


def _rewrite(jaxpr: Jaxpr) -> Jaxpr:
    def rule(_: Any, eqn: JaxprEqn) -> Replacement | None:
        kernel = primitive.kernel_of(eqn)
        return building.calling(kernel, eqn.invars) if kernel else None

    def narrow(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
        is_convolution = eqn.primitive.name == "native_convolution" and primitive.kernel_of(eqn)
        return narrowing.in_bfloat16(graph, eqn, may_round=False) if is_convolution else None

    flat = simplifying.shared(building.rewritten(flattening.flattened(jaxpr), narrow))
    return fused(simplifying.contracted(building.rewritten(flat, rule), None), [epilogues.fused])
