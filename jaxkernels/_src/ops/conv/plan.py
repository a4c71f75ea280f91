"""Chooses the algorithm and the tiles of a convolution, from its shapes and the processor alone.

A plan is plain data. Each algorithm has its own kind, and its own `plan` function, which returns
`None` for a problem that does not suit it.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from jaxkernels._src import matmul
from jaxkernels._src.graph.views import View
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.native.dot.tiles import Lanes
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv.native import depthwise, direct, planes, pointwise, stationary
from jaxkernels._src.ops.conv.native.packing import Packing, Weights
from jaxkernels._src.ops.conv.native.winograd import plans as winograd
from jaxkernels._src.ops.conv.problem import Problem

_Common: TypeAlias = pointwise.Plan | planes.Plan | depthwise.Plan
Forward: TypeAlias = _Common | matmul.Plan | direct.Plan | stationary.Plan | winograd.Forward
Gradient: TypeAlias = _Common | direct.Gradient | winograd.Gradient
_Winograd = TypeVar("_Winograd", winograd.Forward, winograd.Gradient)
# With fewer, weights that are not packed are best read as they lie.
_FEW_PIXELS = 16


def forward(problem: Problem, target: Target, weights: Weights = Weights.STORED) -> Forward:
    special = (
        pointwise.plan(problem, target)
        or planes.plan(problem, target)
        or depthwise.plan(problem, target)
    )
    terms = math.prod(problem.weight.shape[:2])
    may_round = problem.dtypes[0] in instructions.BYTES and terms > instructions.EXACT_IN_FLOAT32
    if special and not may_round:
        return special
    summed = stationary.plan(problem, target, weights) or direct.plan(problem, target)
    if problem.is_matrix_product and summed.tile.along is Lanes.OUTPUTS:
        is_streamed = weights is Weights.STORED and problem.pixels < _FEW_PIXELS
        return (None if is_streamed else _matrix_product(problem, target, weights)) or summed
    if problem.dtypes[0] in instructions.BYTES:
        return summed
    # Winograd's transforms need float32, and so does what runs in their place.
    wide = dataclasses.replace(problem, dtypes=("float32", "float32"))
    fallback = stationary.plan(wide, target, weights) or direct.plan(wide, target)
    options = winograd.forward(wide, target, weights, fallback)
    limit = winograd.direct_cycles(problem, target, weights) / summed.tile.dot.rate
    return _fastest(options, limit) or summed


def _matrix_product(problem: Problem, target: Target, weights: Weights) -> matmul.Plan | None:
    (_, inputs, _, outputs), (_, row, _, column) = problem.weight.shape, problem.weight.strides
    left = matmul.Side.of_rows(problem.pixels, inputs)
    outer, inner = (View.along([axis]).merged for axis in ((outputs, column), (inputs, row)))
    right = matmul.Side(left.batch, outer, inner)
    if not right.has_runs:
        return None
    return matmul.plan(left, right, problem.dot(target), target, weights is not Weights.STORED)


def gradient(problem: Problem, target: Target) -> Gradient:
    runs = pointwise.plan(problem, target)
    if runs and pointwise.suits_gradient(runs, problem, target):
        return runs
    summed = direct.plan_gradient(problem, target)
    limit = winograd.direct_cycles(problem, target, Weights.STORED) / summed.sums.tile.dot.rate
    return (
        _fastest(winograd.gradient(problem, target), limit)
        or planes.plan(problem, target)
        or depthwise.plan(problem, target)
        or summed
    )


def packing(problem: Problem, plan: Forward) -> Packing | None:
    """How `plan` wants its weights packed, or `None` if it gains nothing from that."""
    if not isinstance(plan, matmul.Plan | direct.Plan | stationary.Plan | winograd.Forward):
        return None
    panels = Packing.of(problem.weight, plan.tile)
    return plan.packing(panels) if isinstance(plan, winograd.Forward) else panels


def dot(plan: Forward | Gradient) -> instructions.Dot:
    own = plan.sums if isinstance(plan, direct.Gradient) else plan
    return instructions.FLOAT32 if isinstance(own, planes.Plan | depthwise.Plan) else own.tile.dot


def _fastest(options: Iterable[_Winograd], limit: float) -> _Winograd | None:
    faster = (plan for plan in options if plan.cycles < limit)
    return min(faster, key=lambda plan: plan.cycles, default=None)
