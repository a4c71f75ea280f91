"""Chooses the algorithm and the tiles of a convolution, from its shapes and the processor alone.

A plan is plain data. Each algorithm has its own kind, and its own `plan` function, which returns
`None` for a problem that does not suit it.
"""

import dataclasses
from collections.abc import Iterable
from typing import TypeAlias, TypeVar

from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv.native import depthwise, direct, planes, pointwise, stationary
from jaxkernels._src.ops.conv.native.packing import Packing, Weights
from jaxkernels._src.ops.conv.native.winograd import plans as winograd
from jaxkernels._src.ops.conv.problem import Problem

_Common: TypeAlias = pointwise.Plan | planes.Plan | depthwise.Plan
Forward: TypeAlias = _Common | direct.Plan | stationary.Plan | winograd.Forward
Gradient: TypeAlias = _Common | direct.Gradient | winograd.Gradient
_Winograd = TypeVar("_Winograd", winograd.Forward, winograd.Gradient)


def forward(problem: Problem, target: Target, weights: Weights = Weights.STORED) -> Forward:
    special = (
        pointwise.plan(problem, target)
        or planes.plan(problem, target)
        or depthwise.plan(problem, target)
    )
    if special:
        return special
    summed = stationary.plan(problem, target, weights) or direct.plan(problem, target)
    options = winograd.forward(problem, target, weights, summed)
    return _fastest(options, winograd.direct_cycles(problem, target, weights)) or summed


def gradient(problem: Problem, target: Target) -> Gradient:
    runs = pointwise.plan(problem, target)
    if runs and pointwise.suits_gradient(runs, problem, target):
        return runs
    limit = winograd.direct_cycles(problem, target, Weights.STORED)
    return (
        _fastest(winograd.gradient(problem, target), limit)
        or planes.plan(problem, target)
        or depthwise.plan(problem, target)
        or direct.plan_gradient(problem, target)
    )


def packing(problem: Problem, plan: Forward) -> Packing | None:
    """How `plan` wants its weights packed, or `None` if it gains nothing from that."""
    if not isinstance(plan, direct.Plan | stationary.Plan | winograd.Forward):
        return None
    # The height of a register tile follows the image, and does not matter to the weights.
    panels = Packing(problem.weight, dataclasses.replace(plan.tile, rows=0))
    return plan.packing(panels) if isinstance(plan, winograd.Forward) else panels


def _fastest(options: Iterable[_Winograd], limit: float) -> _Winograd | None:
    faster = (plan for plan in options if plan.cycles < limit)
    return min(faster, key=lambda plan: plan.cycles, default=None)
