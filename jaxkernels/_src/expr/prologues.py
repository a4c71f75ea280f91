"""Moves a sweep into the layer that alone reads its result, to run as the input is staged."""

import dataclasses

from jax.extend.core import JaxprEqn

from jaxkernels._src.expr import layer
from jaxkernels._src.expr.expression import REDUCTIONS, Expression, Operand
from jaxkernels._src.expr.sweep_kernel import ELEMENTS, Sweep
from jaxkernels._src.graph import building
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive


def absorb(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    found = graph.private_source(eqn.invars[0]) if (own := layer.of(eqn)) else None
    source = graph.producer(found[0]) if found else None
    sweep = primitive.chosen(source)
    if not (own and found and source) or type(sweep) is not Sweep or sweep.outputs != (ELEMENTS,):
        return None
    if not (wanted := own.core.input_rows(sweep.expression)):
        return None
    view = wanted[0].then(found[1])
    if not view or not (prologue := _reindexed(sweep, view, wanted[1])):
        return None
    whole = dataclasses.replace(own, prologue=prologue)
    return building.calling(whole, [*source.invars, *eqn.invars[1:]])


def _reindexed(sweep: Sweep, view: View, columns: int) -> Expression | None:
    """The sweep's expression for this `view` of its result, which has so many `columns`."""
    rows, old_columns, whole = view.size // columns, sweep.shape[2], sweep.expression
    if view.elements < view.size or not (parts := view.split(rows, columns)):
        return None
    is_aligned = not any(n % columns for n in (parts[0].offset, *parts[0].strides))
    keeps_rows = columns == old_columns and parts[1].is_whole and is_aligned
    if not keeps_rows and not {*REDUCTIONS, "concatenate"}.isdisjoint(whole.operations):
        return None
    operands = []
    for old in whole.operands:
        moved = view.then(View.along([*old.rows.axes, (old_columns, old.stride)], old.rows.offset))
        own = moved.split(rows, columns) if moved else None
        if old.spread or not own or own[1].strides not in ((0,), (1,)):
            return None
        operands.append(Operand(own[0], *own[1].strides))
    return dataclasses.replace(whole, operands=tuple(operands))
