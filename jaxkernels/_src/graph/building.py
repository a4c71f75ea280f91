"""Writes a new version of a flat jaxpr, in which functions take the place of some equations."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.equations import Atom, type_of
from jaxkernels._src.graph.indexed import Graph


class Replacement(NamedTuple):
    """`function(*arguments)` gives the `results`, by default those of the replaced equation."""

    function: Callable[..., Any]
    arguments: Sequence[Atom]
    results: Sequence[Var] | None = None


# Gives a replacement, or the equation with other parameters. Anything else leaves it as it is.
Rule = Callable[[Graph, JaxprEqn], object]


def rewritten(jaxpr: Jaxpr, rule: Rule) -> Jaxpr:
    """`jaxpr`, with `rule` applied to each equation."""
    graph = Graph(jaxpr)
    return replaced(graph, [(eqn, rule(graph, eqn)) for eqn in graph.eqns])


def replaced(graph: Graph, changes: Iterable[tuple[JaxprEqn, object]]) -> Jaxpr:
    """The program with these changes, and without what it then does not need.

    A replacement runs under the named scope of its equation, and may read what is computed later.
    """
    changes = list(changes)
    if others := {id(eqn): new for eqn, new in changes if isinstance(new, JaxprEqn)}:
        eqns = [others.get(id(eqn), eqn) for eqn in graph.eqns]
        graph = Graph(editing.with_equations(graph.jaxpr, eqns))
    nodes: dict[Var, tuple[JaxprEqn, Replacement | None]] = {}
    for eqn, change in changes:
        if isinstance(change, Replacement):
            results = eqn.outvars if change.results is None else change.results
            nodes |= dict.fromkeys(results, (eqn, change._replace(results=results)))
    if not nodes:
        return editing.pruned(graph.jaxpr) if others else graph.jaxpr
    writer = flattening.Writer(graph.jaxpr)
    for eqn, replacement in _in_order(graph, nodes):
        if replacement is None:
            # Some of its results may have been replaced, and keep their new meaning.
            kept = [Var(v.aval) if v in nodes else v for v in eqn.outvars]
            writer.append(eqn.replace(invars=[*map(writer.read, eqn.invars)], outvars=kept))
        else:
            function, arguments, defined = replacement
            traced = jax.make_jaxpr(function)(*map(type_of, arguments))
            scope = eqn.source_info.name_stack
            writer.define(defined or (), writer.inline(traced, map(writer.read, arguments), scope))
    return writer.finish()


def _in_order(
    graph: Graph, nodes: dict[Var, tuple[JaxprEqn, Replacement | None]]
) -> Iterable[tuple[JaxprEqn, Replacement | None]]:
    """What the effects and the results need, each after all that it reads."""

    def producers(atoms: Sequence[Atom]) -> list[Any]:
        found = (nodes.get(v) or (graph.producer(v), None) for v in editing.variables(atoms))
        return [node for node in found if node[0]]

    wanted = [(eqn, None) for eqn in graph.eqns if eqn.effects] + producers(graph.jaxpr.outvars)
    needed: set[int] = set()
    waiting = list(wanted)
    while waiting:
        eqn, replacement = waiting.pop()
        if id(replacement or eqn) not in needed:
            needed.add(id(replacement or eqn))
            waiting += producers(replacement.arguments if replacement else eqn.invars)
    # As near to the old order as can be, since XLA's use of memory follows it.
    old_order = [
        node
        for eqn in graph.eqns
        for node in ((eqn, None), *(nodes[v] for v in eqn.outvars if v in nodes))
        if id(node[1] or node[0]) in needed
    ]
    stack, done = [(node, False) for node in reversed(old_order)], set()
    begun: set[int] = set()
    while stack:
        (eqn, replacement), is_ready = stack.pop()
        if id(replacement or eqn) in done:
            continue
        if is_ready:
            done.add(id(replacement or eqn))
            yield eqn, replacement
        else:
            assert id(replacement or eqn) not in begun, "a replacement needs its own result"
            begun.add(id(replacement or eqn))
            inputs = producers(replacement.arguments if replacement else eqn.invars)
            stack += [((eqn, replacement), True), *((node, False) for node in reversed(inputs))]
