"""Writes the kernel that a plan describes."""

import functools
from collections.abc import Sequence

from jaxkernels._src import matmul
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.conv import plan as plans
from jaxkernels._src.ops.conv.native import (
    depthwise,
    direct,
    packing,
    planes,
    pointwise,
    stationary,
)
from jaxkernels._src.ops.conv.native.winograd import forward as winograd_forward
from jaxkernels._src.ops.conv.native.winograd import gradient as winograd_gradient
from jaxkernels._src.ops.conv.native.winograd import plans as winograd
from jaxkernels._src.ops.conv.native.winograd import weights as winograd_weights
from jaxkernels._src.ops.conv.problem import Problem


def image(array: Ref, shape: Sequence[int], channels_first: bool) -> Ref:
    """`array` as `(N, *spatial, C)`, which is `shape`."""
    batch, *spatial, channels = shape
    if channels_first:
        return array.reshape(batch, channels, *spatial).transpose(0, *range(2, len(shape)), 1)
    return array.reshape(*shape)


def convolve(
    problem: Problem,
    plan: plans.Forward,
    staged: Input,
    weight: Ref,
    output: Output,
    is_packed: bool,
) -> None:
    kernel.label(plan.name)
    if isinstance(plan, matmul.Plan):
        return matmul.write(plan, staged, weight, is_packed, output)
    x = image(staged.array, problem.input_shape, problem.channels_first)
    output = output.viewed(lambda y: image(y, problem.output_shape, problem.channels_first))
    source = packing.Source(problem.weight, weight, is_packed)
    if isinstance(plan, pointwise.Plan):
        return pointwise.convolve(plan, x, source, output)
    if isinstance(plan, planes.Plan):
        return planes.convolve(plan, x, source.row_major(widen=True), output)
    with output.row_major() as result:
        if isinstance(plan, depthwise.Plan):
            return depthwise.convolve(plan, x, source.row_major(widen=True), result)
        x = copies.contiguous(x)
        summed = plan.fallback if isinstance(plan, winograd.Forward) else plan
        if isinstance(summed, stationary.Plan):
            directly = functools.partial(stationary.convolve, summed, x, source, result)
        else:
            directly = functools.partial(direct.convolve, summed, x, source, result)
        if isinstance(plan, winograd.Forward):
            packed = plans.packing(problem, plan) if is_packed else None
            return winograd_forward.convolve(plan, x, source, packed, result, directly)
        return directly()


def weight_gradient(problem: Problem, plan: plans.Gradient, x: Ref, g: Ref, gradient: Ref) -> None:
    kernel.label(plan.name)
    x = image(x, problem.input_shape, problem.channels_first)
    g = image(g, problem.output_shape, problem.channels_first)
    gradient = packing.in_order(problem.weight, packing.view(problem.weight, gradient))
    if isinstance(plan, pointwise.Plan):
        pointwise.weight_gradient(plan, x, g, gradient)
    elif isinstance(plan, planes.Plan):
        planes.weight_gradient(plan, x, g, gradient)
    elif isinstance(plan, depthwise.Plan):
        depthwise.weight_gradient(plan, x, g, gradient)
    elif isinstance(plan, direct.Gradient):
        direct.weight_gradient(plan, x, g, gradient)
    else:
        x, g = copies.contiguous(x), copies.contiguous(g)
        fallback = direct.plan_gradient(problem, kernel.target())
        with copies.written_contiguously(gradient) as whole:
            directly = functools.partial(direct.weight_gradient, fallback, x, g, whole)
            winograd_gradient.weight_gradient(plan, x, g, whole, directly)


def pack(form: packing.Packing, weight: Ref, packed: Ref) -> None:
    # The gaps would otherwise carry old memory of this process into a stored executable.
    copies.clear_in_stage(packed)
    form.write_panels(weight, packed)
    if form.has_range:
        winograd_weights.pack(form, packing.Source(form.layout, weight), packed)
