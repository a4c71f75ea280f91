"""Integers cannot hold a NaN, so an example's is carried around the layers to its results."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from jaxkernels._src.accelerate.quantize import examples
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import type_of


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def restored(network: Network, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """`results`, with NaN for each example that is not finite in `args`."""
    for argument, x in zip(network.arguments, args, strict=True):
        if not is_float(type_of(argument)) or 0 in x.shape:
            continue
        # A batch of one is a batch too, so no later axis holds the examples.
        axes = range(x.shape.index(1) if 1 in x.shape else x.ndim)
        strides = [_strides(network.jaxpr, argument, axis) for axis in axes]
        reached = editing.depending_on(network.jaxpr, [argument])
        for i, result in enumerate(network.jaxpr.outvars):
            if isinstance(result, Var) and result in reached and is_float(type_of(result)):
                is_kept = _where_finite(x, type_of(result).shape, [own[i] for own in strides])
                results[i] = jnp.where(is_kept, results[i], np.nan)
    return results


def _strides(jaxpr: Jaxpr, argument: Var, axis: int) -> examples.Strides:
    """Those in the results, if the examples lie along this `axis` of `argument`."""
    shape = type_of(argument).shape
    inputs = [math.prod(shape[axis + 1 :]) if v is argument else None for v in jaxpr.invars]
    return examples.follow(jaxpr, inputs, shape[axis])


def _where_finite(x: Any, shape: Sequence[int], strides: examples.Strides) -> Any:
    """Where a result of this `shape` belongs to finite examples. It has a stride for each axis.

    The examples lie along the first axis of `x` that the program keeps apart. If there is none,
    all of `x` is one example.
    """
    for axis, (count, stride) in enumerate(zip(x.shape, strides, strict=False)):
        # A batch that is cut into pieces or padded on its way is still the leading axis.
        if stride == examples.LOST and axis == 0 and shape[:1] == (count,):
            stride = math.prod(shape[1:])
        if stride and (own := examples.place(shape, stride, count)):
            along, step = own
            each = _are_finite(x, [a for a in range(x.ndim) if a != axis])
            spread = jnp.tile(jnp.repeat(each, step), shape[along] // (step * count))
            return spread.reshape(-1, *[1] * (len(shape) - along - 1))
    return _are_finite(x, None)


def _are_finite(x: Any, axes: Sequence[int] | None) -> Any:
    """As a sum of floats, which a sweep can take. `x - x` is NaN or 0."""
    return jnp.sum(x - x, axes) == 0
