"""Finds the matrix products whose result is better computed in blocks, and never stored.

Such are the scores of attention. They are far larger than what they are made from, and are only
reduced or multiplied again. So a sweep takes them as one more step, in the backward pass too.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import operations
from jaxkernels._src.expr.expression import REDUCTIONS
from jaxkernels._src.graph import editing, views
from jaxkernels._src.graph.equations import kind, size_of, type_of, types_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native.dot import instructions

# With a longer sum, computing it again costs more than storing it.
_MAX_DEPTH = 512
# A product without a batch may be a dense layer, unless its result is so large and so lopsided.
_LEAST_SIDE, _LEAST_GROWTH = 256, 8
_FEW_ROWS = 8


class Axes(NamedTuple):
    """Those of one operand of `dot_general`, as views of it."""

    batch: View
    free: View
    summed: View


def axes(eqn: JaxprEqn, side: int) -> Axes:
    summed, batch = (tuple(pair[side]) for pair in eqn.params["dimension_numbers"])
    whole = View.whole(type_of(eqn.invars[side]).shape)
    free = [axis for axis in range(len(whole.shape)) if axis not in (*batch, *summed)]
    return Axes(*map(whole.transposed, (batch, free, summed)))


def sizes(eqn: JaxprEqn) -> tuple[int, int, int]:
    """The result has a batch, the free axes of the left operand, and those of the right."""
    return axes(eqn, 0).batch.size, axes(eqn, 0).free.size, axes(eqn, 1).free.size


def free_in_result(eqn: JaxprEqn, side: int) -> range:
    """The axes of the result that are the free ones of this operand."""
    batch, left, _ = (len(view.shape) for view in axes(eqn, 0))
    return range(batch + left, type_of(eqn.outvars[0]).ndim) if side else range(batch, batch + left)


def operand_of_result(eqn: JaxprEqn, side: int) -> View:
    """For each element of the result, the first of one operand's that it is made from."""
    own, other = axes(eqn, side), (sizes(eqn)[2 - side], 0)
    return View.along([*own.batch.axes, *[other] * side, *own.free.axes, *[other] * (1 - side)])


def through_operand(eqn: JaxprEqn, side: int) -> tuple[View, View, View]:
    """For each element of one operand, the first that it meets in the other, and in the result.

    The last view is that of the other operand's free axes in the result.
    """
    summed, batch = eqn.params["dimension_numbers"]
    *operands, result = (View.whole(own.shape) for own in types_of(eqn))
    shape, paired = operands[side].shape, [(*summed[s], *batch[s]) for s in (0, 1)]
    free = [axis for axis in range(len(shape)) if axis not in paired[side]]

    def moving(own: Sequence[int], along: View) -> View:
        """The `own` axes have the strides of those of `along`, and the others none."""
        strides = dict(zip(own, along.strides, strict=True))
        return View(shape, tuple(strides.get(axis, 0) for axis in range(len(shape))))

    in_other = moving(paired[side], operands[1 - side].transposed(paired[1 - side]))
    places = [*range(len(batch[side])), *free_in_result(eqn, side)]
    in_result = moving([*batch[side], *free], result.transposed(places))
    return in_other, in_result, result.transposed(free_in_result(eqn, 1 - side))


def is_supported(eqn: JaxprEqn) -> bool:
    types = types_of(eqn)
    if kind(eqn) != "dot_general" or instructions.refusal(eqn.params["precision"], *types):
        return False
    return all(str(own.dtype) in operations.FLOATS for own in types)


def _may_be_scores(eqn: JaxprEqn) -> bool:
    depth, (_, rows, columns) = axes(eqn, 0).summed.size, sizes(eqn)
    if depth > _MAX_DEPTH or min(rows, columns) < _FEW_ROWS:
        return False
    is_lopsided = rows * columns >= _LEAST_GROWTH * depth * (rows + columns)
    return _has_batch(eqn) or (is_lopsided and min(rows, columns) >= _LEAST_SIDE)


def _has_batch(eqn: JaxprEqn) -> bool:
    return bool(eqn.params["dimension_numbers"][1][0])


class Scores(NamedTuple):
    # The results of such products, and all that is computed from them one element at a time.
    values: set[Var]
    # By their `id`, the products that give such a value or take one.
    equations: set[int]


def find(graph: Graph, least_size: int, is_elementwise: Callable[[JaxprEqn], bool]) -> Scores:
    found = Scores(set(), set())
    for eqn in graph.eqns:
        if eqn.primitive.name != "dot_general" or not is_supported(eqn):
            continue
        if not found.values.isdisjoint(editing.variables(eqn.invars)):
            found.equations.add(id(eqn))
        elif math.prod(sizes(eqn)) >= least_size and _may_be_scores(eqn):
            values, users = _spread(graph, eqn.outvars[0], is_elementwise)
            if any(kind(u) in REDUCTIONS or (is_supported(u) and _has_batch(u)) for u in users):
                found.values.update(values)
                found.equations.add(id(eqn))
    return found


def _spread(
    graph: Graph, scores: Var, is_elementwise: Callable[[JaxprEqn], bool]
) -> tuple[set[Var], list[JaxprEqn]]:
    """What is computed from `scores` one element at a time, and the equations that end this."""
    values, ends, waiting = {scores}, [], [scores]
    while waiting:
        for eqn in graph.users(waiting.pop()):
            is_step = kind(eqn) in views.MOVES or is_elementwise(eqn)
            if not is_step or size_of(eqn.outvars[0]) != size_of(scores):
                ends.append(eqn)
            elif eqn.outvars[0] not in values:
                values.add(eqn.outvars[0])
                waiting.append(eqn.outvars[0])
    return values, ends
