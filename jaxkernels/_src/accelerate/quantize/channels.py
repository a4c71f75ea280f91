"""Follows a layer's channels through the equations that only move or pick elements.

An array's `Channels` broadcast against it, and give the number of each element's channel. So
`vector[channels]` is a per-channel vector, shaped for that array.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxkernels._src.graph.equations import kind, type_of
from jaxkernels._src.graph.indexed import Graph

Channels: TypeAlias = np.ndarray[Any, Any]


def along(shape: Sequence[int], axes: Sequence[int]) -> Channels:
    """Counts through `axes`, the last of them fastest."""
    sizes = [shape[axis] for axis in axes]
    numbers = np.arange(math.prod(sizes)).reshape(sizes).transpose(np.argsort(axes).astype(int))
    return numbers.reshape([size if axis in axes else 1 for axis, size in enumerate(shape)])


def _axes(channels: Channels) -> list[int]:
    return [axis for axis, size in enumerate(channels.shape) if size > 1]


def _reshaped(channels: Channels, old: Sequence[int], new: Sequence[int]) -> Channels | None:
    if not (axes := _axes(channels)):
        return channels.reshape([1] * len(new))
    before, after = math.prod(old[: axes[0]]), math.prod(old[axes[-1] + 1 :])
    shape = [
        size if math.prod(new[:axis]) % before == 0 == math.prod(new[axis + 1 :]) % after else 1
        for axis, size in enumerate(new)
    ]
    fits = math.prod(shape) == channels.size == math.prod(old) // (before * after)
    return channels.reshape(shape) if fits else None


def is_cast(eqn: JaxprEqn) -> bool:
    """Whether `eqn` converts from one floating-point type to another."""
    types = (type_of(atom).dtype for atom in (*eqn.invars, *eqn.outvars))
    return kind(eqn) == "convert_element_type" and all(
        jnp.issubdtype(dtype, jnp.floating) for dtype in types
    )


def _is_reshape(eqn: JaxprEqn) -> bool:
    name = kind(eqn)
    if name == "broadcast_in_dim":
        return bool(type_of(eqn.invars[0]).size == type_of(eqn.outvars[0]).size)
    return name == "squeeze" or (name == "reshape" and eqn.params["dimensions"] is None)


def is_move(eqn: JaxprEqn) -> bool:
    return is_cast(eqn) or _is_reshape(eqn) or kind(eqn) == "transpose"


def of_result(eqn: JaxprEqn, channels: Channels) -> Channels | None:
    """Given its argument's, for a move. `None` if the channels get mixed with another axis."""
    if _is_reshape(eqn):
        return _reshaped(channels, type_of(eqn.invars[0]).shape, type_of(eqn.outvars[0]).shape)
    if kind(eqn) == "transpose":
        return channels.transpose(eqn.params["permutation"])
    return channels


def of_arguments(graph: Graph, eqn: JaxprEqn, channels: Channels) -> list[Channels]:
    """Those of the first arguments of `eqn`, if it gives the same whether rounded before or after.

    A pad does so only if the code for zero is 0.
    """
    if not eqn.invars or not hasattr(eqn.invars[0].aval, "shape"):
        return []
    name, params, axes = kind(eqn), eqn.params, _axes(channels)
    source, result = type_of(eqn.invars[0]).shape, type_of(eqn.outvars[0]).shape
    if 0 in result:
        return []
    if _is_reshape(eqn):
        found = _reshaped(channels, result, source)
        return [] if found is None else [found]
    if name == "transpose":
        return [channels.transpose(np.argsort(params["permutation"]))]
    if name == "concatenate":
        if (axis := params["dimension"]) not in axes:
            return [channels] * len(eqn.invars)
        ends = np.cumsum([type_of(atom).shape[axis] for atom in eqn.invars])
        return np.split(channels, ends[:-1], axis)
    # For each axis of the result that is left alone, the argument's.
    kept: dict[int, int] = {}
    if name == "broadcast_in_dim":
        kept = {new: old for old, new in enumerate(params["broadcast_dimensions"])}
    elif eqn.primitive.name == "gather" and params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        numbers = params["dimension_numbers"]
        dropped = *numbers.collapsed_slice_dims, *numbers.operand_batching_dims
        sliced = [axis for axis in range(len(source)) if axis not in dropped]
        kept = dict(zip(numbers.offset_dims, sliced, strict=True))
    elif name == "reduce_window_max":
        kept = {a: a for a, size in enumerate(params["window_dimensions"]) if size == 1}
    elif name == "pad" and graph.constant(eqn.invars[1]) == 0:
        kept = {a: a for a, config in enumerate(params["padding_config"]) if not any(config)}
    elif name == "slice" or is_cast(eqn):
        kept = {axis: axis for axis in range(len(source))}
    if not kept or any(a not in kept or source[kept[a]] != result[a] for a in axes):
        return []
    own = {kept[axis] for axis in axes}
    return [channels.reshape([size if a in own else 1 for a, size in enumerate(source)])]
