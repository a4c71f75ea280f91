"""Takes over convolutions, with their images channels-last.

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
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import from_lax, layers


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
