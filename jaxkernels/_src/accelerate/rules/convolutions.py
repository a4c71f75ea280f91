"""Takes over convolutions, with their images channels-last.

A channels-first model gets a transpose on either side of each layer. XLA cancels them in pairs.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxkernels._src import data_format
from jaxkernels._src.accelerate.rules import match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.graph import building, narrowing
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import types_of
from jaxkernels._src.native import primitive
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.conv import from_lax, layers


def convolution(eqn: JaxprEqn, context: Context) -> Match:
    call, (lhs, rhs) = from_lax.Call.of(eqn), eqn.invars
    image, weight, result = types_of(eqn)
    outputs, inputs, *taps = call.dimension_numbers.rhs_spec
    depth = math.prod(weight.shape[axis] for axis in (inputs, *taps))
    narrow = narrowing.bytes_of(context.graph, eqn, depth)
    if reason := call.refusal(image, weight, result, are_bytes=bool(narrow)):
        return reason
    groups = call.feature_group_count * call.batch_group_count
    if narrow and depth > instructions.EXACT_IN_FLOAT32 and weight.shape[outputs] == groups:
        return "no kernel takes so long a sum of integers for a single output"
    # XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
    products = result.size * depth * min(groups, 16)
    if reason := match.refusal(eqn, is_tiny=products < match.FEW_PRODUCTS):
        return reason
    reversal = context.graph.producer(rhs, "rev")
    flipped = bool(reversal and sorted(reversal.params["dimensions"]) == sorted(taps))
    rhs = reversal.invars[0] if reversal and flipped else rhs
    source, view = context.graph.permuted_source(rhs)
    windows = call.windows(image, weight)
    sums = jnp.dtype(jnp.int32) if narrow else result.dtype
    run = functools.partial(from_lax.run, "conv", call, windows, sums, view, flipped)
    return match.on_bytes(context, narrow, run, [lhs, source], result.dtype)


def own_layer(eqn: JaxprEqn, kernel: primitive.Chosen) -> Replacement:
    """One of our operators, which takes this `kernel`."""
    problem = layers.problem_of(kernel)
    if not problem or not problem.channels_first:
        return building.calling(kernel, eqn.invars)
    moved = layers.with_problem(kernel, dataclasses.replace(problem, channels_first=False))
    last = functools.partial(data_format.to_channels_last, channels_first=True)

    def run(x: jax.Array, other: jax.Array) -> Sequence[jax.Array]:
        if not isinstance(moved, Layer):
            return primitive.run(moved, last(x), last(other))
        assert isinstance(moved.core, layers.Convolution)
        core = dataclasses.replace(moved.core, shape=problem.output_shape)
        (y,) = primitive.run(dataclasses.replace(moved, core=core), last(x), other)
        return [data_format.from_channels_last(y, channels_first=True)]

    return Replacement(run, eqn.invars)
