"""Writes a new version of a flat jaxpr, in which functions take the place of some equations."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.equations import Atom, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive


class Replacement(NamedTuple):
    """`function(*arguments)` gives the `results`, by default those of the replaced equation."""

    function: Callable[..., Any]
    arguments: Sequence[Atom]
    results: Sequence[Var] | None = None


def calling(kernel: primitive.Chosen, arguments: Sequence[Atom]) -> Replacement:
    return Replacement(functools.partial(primitive.run, kernel), arguments)


# Gives a replacement, or the equation with other parameters. Anything else leaves it as it is.
Rule = Callable[[Graph, JaxprEqn], object]


class _Node(NamedTuple):
    """An equation that stays, or a replacement that runs in its name."""

    eqn: JaxprEqn
    replacement: Replacement | None = None

    @property
    def key(self) -> int:
        return id(self.replacement or self.eqn)

    @property
    def arguments(self) -> Sequence[Atom]:
        return self.replacement.arguments if self.replacement else self.eqn.invars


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
    nodes: dict[Var, _Node] = {}
    for eqn, change in changes:
        if isinstance(change, Replacement):
            results = eqn.outvars if change.results is None else change.results
            nodes |= dict.fromkeys(results, _Node(eqn, change._replace(results=results)))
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


def _in_order(graph: Graph, replacing: dict[Var, _Node]) -> Iterator[_Node]:
    """What the effects and the results need, each after all that it reads."""
    nodes = {v: _Node(eqn) for eqn in graph.eqns for v in eqn.outvars} | replacing

    def producers(atoms: Sequence[Atom]) -> list[_Node]:
        return [nodes[v] for v in editing.variables(atoms) if v in nodes]

    needed, begun, done = set[int](), set[int](), set[int]()
    waiting = [_Node(eqn) for eqn in graph.eqns if eqn.effects] + producers(graph.jaxpr.outvars)
    while waiting:
        if (node := waiting.pop()).key not in needed:
            needed.add(node.key)
            waiting += producers(node.arguments)
    # As near to the old order as can be, since XLA's use of memory follows it.
    old_order = [node for eqn in graph.eqns for node in (_Node(eqn), *producers(eqn.outvars))]
    stack = [(node, False) for node in reversed(old_order) if node.key in needed]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            done.add(node.key)
            yield node
        elif node.key not in done:
            assert node.key not in begun, "a replacement needs its own result"
            begun.add(node.key)
            stack += [(node, True), *((own, False) for own in reversed(producers(node.arguments)))]
