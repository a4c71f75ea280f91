"""The rule that no value is computed in two ways and then compared with itself.

Kernels compute cheap values again, each to the same bits. XLA may compute them too, but with other
last bits. That is harmless in arithmetic. But the gradient of `maximum` asks which argument equals
the result, and `floor` or `sort` turn a last bit into a jump. So a value that such an equation
reads, and that would have two sets of bits, is *pinned*: it is computed once, and stored.
"""

import collections
import functools
from collections.abc import Iterable
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from jaxkernels._src import isolation
from jaxkernels._src.expr import operations, reading
from jaxkernels._src.graph import building, editing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import kind
from jaxkernels._src.graph.indexed import Graph

# A result of these may be a copy of an argument, but for its sign or its type.
_COPIES = frozenset((*views.MOVES, "abs", "concatenate", "convert_element_type", "neg", "select_n"))


def _compared(jaxpr: Jaxpr) -> set[Var]:
    """The values whose last bits may decide something."""
    found: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        name = kind(eqn)
        gives_floats = all(reading.dtype_of(v) in operations.FLOATS for v in eqn.outvars)
        is_harmless_copy = name in _COPIES and gives_floats and found.isdisjoint(eqn.outvars)
        if not (name in operations.SMOOTH or name == "reduce_sum" or is_harmless_copy):
            found.update(editing.variables(eqn.invars))
    return found


def _is_reproducible(graph: Graph, eqn: JaxprEqn, by_xla: set[Var]) -> bool:
    """Whether XLA gives the bits that a kernel gives, from the same arguments."""
    name, result = kind(eqn), reading.dtype_of(eqn.outvars[0])
    if name in (*operations.EXACT, "concatenate") or result not in operations.FLOATS:
        return True
    # XLA may merge a sum with other arithmetic, and may skip the rounding to a half type.
    sources = editing.variables(graph.source(atom)[0] for atom in eqn.invars)
    is_alone = result == "float32" and by_xla.isdisjoint(sources)
    return is_alone and name in ("add", "sub", "convert_element_type")


def to_pin(before: Jaxpr, after: Jaxpr, by_kernels: Iterable[Var]) -> set[Var]:
    """What `after` would have to pin. `by_kernels` has a value once for each that computes it."""
    by_xla = {variable for eqn in after.eqns for variable in eqn.outvars}
    counts = collections.Counter(by_kernels)
    repeated = {variable for variable, count in counts.items() if count + (variable in by_xla) > 1}
    if repeated.isdisjoint(by_xla):
        return set()
    graph, compared, ambiguous = Graph(before), _compared(before), set[Var]()
    found = set[Var]()
    for eqn in before.eqns:
        inherits = not ambiguous.isdisjoint(editing.variables(eqn.invars))
        if kind(eqn) in views.MOVES:
            ambiguous.update(eqn.outvars if inherits else ())
        elif eqn.outvars and (result := eqn.outvars[0]) in repeated:
            differs = result in by_xla and not _is_reproducible(graph, eqn, by_xla)
            if inherits or differs:
                (found if result in compared else ambiguous).add(result)
    return found


def _stored(x: Any) -> Any:
    return isolation.isolated_on_cpu(lambda x: x, x.reshape(1, -1)).reshape(x.shape)


_stored_p = Primitive("stored")
_stored_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(_stored_p, mlir.lower_fun(_stored, multiple_results=False))


def with_stored_candidates(before: Jaxpr, after: Jaxpr) -> Jaxpr:
    """Makes XLA store an array that is compared with its own maximum, as in that one's gradient.

    XLA would compute the array again for each use, with other last bits, and then find no match.
    """
    old, graph = Graph(before), Graph(after)
    sources = (old.source(atom)[0] for e in before.eqns if kind(e) == "eq" for atom in e.invars)
    compared = set(editing.variables(sources))
    producers = (
        graph.producer(graph.source(eqn.invars[0])[0])
        for eqn in after.eqns
        if kind(eqn) in ("reduce_max", "reduce_min") and eqn.outvars[0] in compared
    )

    def run(eqn: JaxprEqn, *arrays: Any) -> Any:
        return _stored_p.bind(eqn.primitive.bind(*arrays, **eqn.params))

    eqns = [eqn for eqn in producers if eqn and reading.is_elementwise(eqn)]
    changes = [(eqn, Replacement(functools.partial(run, eqn), eqn.invars)) for eqn in eqns]
    return building.replaced(graph, changes)
