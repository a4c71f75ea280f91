"""Joins a depthwise convolution with the 1x1 layers before and after it."""

from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.expr import layer
from jaxkernels._src.graph import building
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.ops.conv import layers


def _feeding(graph: Graph, eqn: JaxprEqn) -> JaxprEqn | None:
    """The convolution whose only result is the image of `eqn`, and is read by nothing else."""
    found = graph.private_source(eqn.invars[0]) if layer.of(eqn) else None
    source = graph.producer(found[0]) if found and found[1].is_whole else None
    if not (earlier := layer.of(source)):
        return None
    first, second = layers.problem_of(earlier), layers.problem_of(layer.of(eqn))
    is_chained = first and second and first.output_shape == second.input_shape
    is_plain = all(operand.is_same_for_all_rows for operand in earlier.epilogue.operands)
    return source if is_chained and is_plain and len(earlier.epilogue.results) == 1 else None


def joined(jaxpr: Jaxpr) -> Jaxpr:
    """A flat `jaxpr` whose layers have their epilogues, with a `Separable` wherever one pays."""
    graph, taken, changes = Graph(jaxpr), set[int](), list[Any]()
    for eqn in reversed(jaxpr.eqns):
        if id(eqn) in taken or not (middle := _feeding(graph, eqn)):
            continue
        first = _feeding(graph, middle)
        for parts in ((first, middle, eqn), (None, middle, eqn), (middle, eqn, None)):
            if (block := layers.Separable(tuple(map(layer.of, parts)))).plan:
                head, *others = filter(None, parts)
                arguments = [*head.invars, *(atom for part in others for atom in part.invars[1:])]
                changes.append((eqn, building.calling(block, arguments)))
                taken.update(map(id, parts))
                break
    return building.replaced(graph, changes)
