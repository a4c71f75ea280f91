"""Takes over convolutions and dense layers, with their images channels-last.

A channels-first model gets a transpose on either side of each layer. XLA cancels them in pairs.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
from jax.extend.core import JaxprEqn

from jaxkernels._src import data_format
from jaxkernels._src.accelerate.rules import match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import type_of
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import from_lax, layers
from jaxkernels._src.ops.conv.problem import UNIT_WINDOW, Problem, WeightLayout

_FEW_ROWS, _MANY_ROWS = 16, 128


def convolution(eqn: JaxprEqn, context: Context) -> Match:
    call, (lhs, rhs) = from_lax.Call.of(eqn), eqn.invars
    image, weight, result = map(type_of, (lhs, rhs, *eqn.outvars))
    if reason := call.refusal(image, weight, result):
        return reason
    outputs, _, *taps = call.dimension_numbers.rhs_spec
    products = result.size * weight.size // weight.shape[outputs]
    # XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
    products *= min(call.feature_group_count * call.batch_group_count, 16)
    if reason := match.refusal(eqn, is_tiny=products < match.FEW_PRODUCTS):
        return reason
    reversal = context.graph.producer(rhs, "rev")
    flipped = bool(reversal and sorted(reversal.params["dimensions"]) == sorted(taps))
    rhs = reversal.invars[0] if reversal and flipped else rhs
    source, view = context.graph.permuted_source(rhs)
    windows = call.windows(image, weight)
    run = functools.partial(from_lax.run, "conv", call, windows, result.dtype, view, flipped)
    return Replacement(run, [lhs, source])


def own_layer(eqn: JaxprEqn, kernel: primitive.Chosen) -> Replacement:
    """One of our operators, which takes this `kernel`."""
    problem = layers.problem_of(kernel)
    if not problem or not problem.channels_first:
        return Replacement(functools.partial(primitive.run, kernel), eqn.invars)
    moved = layers.with_problem(kernel, dataclasses.replace(problem, channels_first=False))
    last = functools.partial(data_format.to_channels_last, channels_first=True)

    def run(x: jax.Array, other: jax.Array) -> Sequence[jax.Array]:
        if not isinstance(moved, Layer):
            return primitive.run(moved, last(x), last(other))
        core = dataclasses.replace(moved.core, shape=problem.output_shape)  # type: ignore[type-var]
        (y,) = primitive.run(dataclasses.replace(moved, core=core), last(x), other)
        return [data_format.from_channels_last(y, channels_first=True)]

    return Replacement(run, eqn.invars)


def dense(eqn: JaxprEqn, context: Context) -> Match:
    """A product of rows with one matrix is a 1x1 convolution."""
    (summed, batch), result = eqn.params["dimension_numbers"], type_of(eqn.outvars[0])
    types = [*map(type_of, eqn.invars)]
    if reason := from_lax.type_refusal(eqn.params["precision"], *types, result):
        return reason
    leading = [tuple(range(array.ndim - 1)) for array in types]
    if not batch[0] and leading[0] and [*map(tuple, summed)] == leading:
        return _dense_gradient(eqn)
    matrices = [side for side in (1, 0) if types[side].ndim == 2]
    if batch[0] or len(summed[0]) != 1 or not matrices:
        return "it is no product of rows with one matrix"
    side = next((i for i in matrices if context.is_weight(eqn.invars[i])), matrices[0])
    rows, matrix, (row_axis,), (matrix_axis,) = (
        types[1 - side],
        types[side],
        summed[1 - side],
        summed[side],
    )
    inputs, outputs = matrix.shape[matrix_axis], matrix.shape[1 - matrix_axis]
    count = rows.size // inputs
    if reason := match.refusal(eqn, is_tiny=count * matrix.size < match.FEW_PRODUCTS):
        return reason
    is_prepared = context.is_weight(eqn.invars[side])
    if not is_prepared and (row_axis != rows.ndim - 1 or count < _FEW_ROWS):
        return "XLA is as fast"
    source, view = context.graph.permuted_source(eqn.invars[side])
    layout = WeightLayout.of_view(view, [1 - matrix_axis, matrix_axis], 1)
    assert layout is not None
    others = [axis for axis in range(rows.ndim) if axis != row_axis]
    shape = *(rows.shape[axis] for axis in others), outputs
    problem = _dense_problem(count, layout)
    layer = layers.convolution("dense", problem, shape, result.dtype)

    def run(x: jax.Array, weight: jax.Array) -> jax.Array:
        (y,) = primitive.run(layer, x.transpose(*others, row_axis), weight)
        return y if side else jax.numpy.moveaxis(y, -1, 0)

    return Replacement(run, [eqn.invars[1 - side], source])


def _dense_problem(rows: int, layout: WeightLayout) -> Problem:
    return Problem(1, (UNIT_WINDOW, dataclasses.replace(UNIT_WINDOW, size=rows, out=rows)), layout)


def _dense_gradient(eqn: JaxprEqn) -> Match:
    """JAX writes a matrix's gradient with the cotangent first, and then transposes the result."""
    result = type_of(eqn.outvars[0])
    outputs, inputs = result.shape
    rows = type_of(eqn.invars[0]).size // outputs
    if reason := match.refusal(eqn, is_tiny=rows * result.size < match.FEW_PRODUCTS):
        return reason
    if rows < _MANY_ROWS:
        return "XLA is as fast"
    layout = WeightLayout.of_view(View.whole((inputs, outputs)), [1, 0], 1)
    assert layout is not None
    layer = layers.WeightGradient(
        "dense weight gradient", _dense_problem(rows, layout), (inputs, outputs), str(result.dtype)
    )
    return Replacement(lambda g, x: primitive.run(layer, x, g)[0].T, eqn.invars)
