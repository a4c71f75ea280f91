"""Integers cannot hold a NaN, so an example's is carried around the layers to its results."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import kind, type_of

# In the place of a stride: the examples have been combined, or have gone where we cannot follow.
_MIXED, _LOST = -2, -1


def is_float(array: Any) -> bool:
    return bool(jnp.issubdtype(array.dtype, jnp.floating))


def restored(network: Network, args: Sequence[Any], results: list[Any]) -> list[Any]:
    """`results`, with NaN for each example that is not finite in `args`.

    The examples lie along an argument's first axis that the program keeps apart. If there is none,
    the whole argument is one example.
    """
    for argument, x in zip(network.arguments, args, strict=True):
        shape = type_of(argument).shape
        if not is_float(type_of(argument)) or 0 in shape:
            continue
        candidates = range(shape.index(1) if 1 in shape else len(shape))
        strides = [_strides(network, argument, axis) for axis in candidates]
        reached = editing.depending_on(network.jaxpr, [argument])
        for place, result in enumerate(network.jaxpr.outvars):
            if not (isinstance(result, Var) and result in reached and is_float(type_of(result))):
                continue
            y, apart = results[place], _are_finite(x, None)
            for axis, found in enumerate(strides):
                stride, count = found[result], shape[axis]
                is_batch = not axis and y.shape[:1] == (count,) and count not in y.shape[1:]
                if stride == _LOST and is_batch:
                    stride = y.size // count
                if stride > 0 and (own := _axis(y.shape, stride, count)):
                    each = _are_finite(x, [a for a in range(len(shape)) if a != axis])
                    apart = jnp.tile(jnp.repeat(each, own[1]), y.shape[own[0]] // (own[1] * count))
                    apart = apart.reshape(-1, *[1] * (y.ndim - own[0] - 1))
                    break
            results[place] = jnp.where(apart, y, np.nan)
    return results


def _are_finite(x: Any, axes: Sequence[int] | None) -> Any:
    """As a sum of floats, which a sweep can take. `x - x` is NaN or 0."""
    return jnp.sum(x - x, axes) == 0


def _axis(shape: Sequence[int], stride: int, count: int) -> tuple[int, int] | None:
    """The axis that holds `count` examples, `stride` elements apart, and their step along it."""
    for axis, size in enumerate(shape):
        inner, rest = divmod(stride, math.prod(shape[axis + 1 :]) or 1)
        if inner and not rest and size % (inner * count) == 0:
            return axis, inner
    return None


def _strides(network: Network, argument: Var, axis: int) -> dict[Var, int]:
    """How many elements lie from one index along that `axis` to the next, in each later array."""
    shape = type_of(argument).shape
    found = {argument: math.prod(shape[axis + 1 :])}
    for eqn in network.graph.eqns:
        known = [
            (i, found[v]) for i, v in enumerate(eqn.invars) if isinstance(v, Var) and v in found
        ]
        for result in eqn.outvars if known else ():
            strides = {_stride(eqn, result, *own, shape[axis]) for own in known}
            found[result] = _MIXED if min(strides) > 0 and len(strides) > 1 else min(strides)
    return found


def _stride(eqn: JaxprEqn, result: Var, operand: int, stride: int, count: int) -> int:
    name, params = kind(eqn), eqn.params
    if stride < 0 or name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return stride
    old, new = type_of(eqn.invars[operand]).shape, getattr(result.aval, "shape", ())
    if not (place := _axis(old, stride, count)):
        return _LOST
    axis, inner = place
    size = old[axis]
    if name == "transpose":
        axis = params["permutation"].index(axis)
    elif name == "broadcast_in_dim":
        axis = params["broadcast_dimensions"][axis]
    elif name == "conv_general_dilated":
        if operand or axis != params["dimension_numbers"].lhs_spec[0]:
            return _MIXED
        axis = params["dimension_numbers"].out_spec[0]
    elif name == "dot_general":
        summed, batch = (axes[operand] for axes in params["dimension_numbers"])
        if axis in summed:
            return _MIXED
        free = [a for a in range(len(old)) if a not in (*summed, *batch)]
        first = len(new) - len(free) if operand else len(batch)
        axis = batch.index(axis) if axis in batch else first + free.index(axis)
    elif eqn.primitive.name.startswith(("reduce_", "arg")) and "axes" in params:
        if axis in params["axes"]:
            return _MIXED
        axis -= sum(other < axis for other in params["axes"])
    elif name == "stack":
        axis += params["axis"] <= axis
    elif name == "unstack" and axis != params["axis"]:
        axis -= params["axis"] < axis
    elif len(new) != len(old) or editing.bodies(eqn):
        return _LOST
    elif new[axis] != size:
        # Whole batches may be joined and taken apart again, as for a flipped copy of each image.
        places = [
            new[axis],
            *(type_of(atom).shape[axis] for atom in eqn.invars if type_of(atom).ndim == len(old)),
        ]
        if name == "slice" and (params["strides"] or [1] * len(old))[axis] == 1:
            places.append(params["start_indices"][axis])
        elif name not in ("concatenate", "split"):
            return _LOST
        if any(place % (inner * count) for place in places):
            return _LOST
    elif name == "rev" and axis in params["dimensions"]:
        return _MIXED
    return inner * math.prod(new[axis + 1 :])
