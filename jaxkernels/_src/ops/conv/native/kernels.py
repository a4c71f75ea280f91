"""Chooses the algorithm for each of a convolution's three products, from its shapes alone."""

import math
from collections.abc import Iterable
from typing import TypeVar

from jax import lax

from jaxkernels._src.convolution.native import layouts
from jaxkernels._src.convolution.native.epilogue import Epilogue
from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.conv.native import depthwise, direct, planes, pointwise, regions
from jaxkernels._src.ops.conv.native.winograd import forward as winograd
from jaxkernels._src.ops.conv.native.winograd import gradient as winograd_gradient
from jaxkernels._src.ops.conv.native.winograd import plans

_Plan = TypeVar("_Plan", plans.Forward, plans.Gradient)


def convolve(
    spec: ConvSpec,
    x: Ref,
    weight: Ref,
    y: Ref,
    bias: Ref | None,
    slope: Ref | None,
    *,
    transposed: bool,
) -> None:
    """The convolution, or with `transposed` the gradient of its input for the cotangent `x`."""
    x, weight = layouts.image(spec, x), layouts.weight(spec, weight)
    epilogue = Epilogue(bias, spec.activation, slope)
    if transposed:
        weight = layouts.transposed(weight)
    y, unstrided = layouts.image(spec, y), all(axis.stride == 1 for axis in spec.axes)
    if spec.channels_first and (runs := pointwise.plan(spec.axes, weight, transposed=transposed)):
        return pointwise.convolve(runs, x, weight, y, epilogue)
    if unstrided or not transposed:
        # Without a stride, the transpose is a convolution with the taps flipped.
        sliding = [axis.reversed for axis in spec.axes] if transposed else spec.axes
        flip = _flipped if transposed else lambda weight: weight
        if bands := planes.plan(sliding, weight, spec.channels_first):
            x, y = planes.as_planes(x), planes.as_planes(y)
            return planes.convolve(bands, x, flip(weight), y, epilogue)
        if plan := _best_winograd(spec, x, weight, plans.forward(x.shape[0], sliding, weight)):
            with copies.written_contiguously(y) as result:
                return winograd.convolve(plan, x, flip(copies.contiguous(weight)), result, epilogue)
    axes = list(map(regions.transposed if transposed else regions.forward, spec.axes))
    with copies.written_contiguously(y) as result:
        if strips := depthwise.plan(axes, x, weight, result):
            return depthwise.convolve(strips, x, weight, result, epilogue)
        return direct.convolve(axes, x, weight, result, epilogue)


def weight_gradient(spec: ConvSpec, x: Ref, g: Ref, gradient: Ref) -> None:
    x, g, gradient = layouts.image(spec, x), layouts.image(spec, g), layouts.weight(spec, gradient)
    _, inputs, _, outputs = gradient.shape
    axes = list(map(regions.forward, spec.axes))
    runs = pointwise.plan(spec.axes, gradient, transposed=False) if spec.channels_first else None
    if runs and pointwise.suits_gradient(runs, g, gradient):
        pointwise.weight_gradient(runs, x, g, gradient)
    elif plan := _best_winograd(spec, x, gradient, plans.gradient(x.shape[0], spec.axes, gradient)):
        x, g = copies.contiguous(x), copies.contiguous(g)
        with copies.written_contiguously(gradient) as whole:
            winograd_gradient.weight_gradient(
                plan, x, g, whole, lambda: direct.weight_gradient(axes, x, g, whole)
            )
    elif bands := planes.plan(spec.axes, gradient, spec.channels_first):
        planes.weight_gradient(bands, planes.as_planes(x), planes.as_planes(g), gradient)
    elif strips := depthwise.plan(axes, x, gradient, g):
        depthwise.weight_gradient(strips, x, g, gradient)
    elif outputs < min(inputs, kernel.target().lanes):
        # The inputs fill more lanes, and they are the outputs of the transposed convolution.
        axes = list(map(regions.transposed, spec.axes))
        direct.weight_gradient(axes, g, x, layouts.transposed(gradient))
    else:
        direct.weight_gradient(axes, x, g, gradient)


def _flipped(weight: Ref) -> Ref:
    return weight[weight.shape[0] - 1].view(weight.shape, [-weight.strides[0], *weight.strides[1:]])


def _best_winograd(spec: ConvSpec, x: Ref, weight: Ref, options: Iterable[_Plan]) -> _Plan | None:
    """The fastest of `options`, if it should beat the direct kernel and `precision` allows it."""
    _, inputs, _, outputs = weight.shape
    if isinstance(spec.precision, tuple) and lax.Precision.HIGHEST in spec.precision:
        return None
    if spec.precision is lax.DotAlgorithmPreset.F32_F32_F32:
        return None
    if 2 * min(inputs, outputs) <= kernel.target().lanes:
        return None
    pairs = x.shape[0] * math.prod(regions.forward(axis).products for axis in spec.axes)
    return _fastest(options, plans.direct_cycles(pairs, weight))


def _fastest(options: Iterable[_Plan], limit: float) -> _Plan | None:
    faster = (plan for plan in options if plan.cycles < limit)
    return min(faster, key=lambda plan: plan.cycles, default=None)
