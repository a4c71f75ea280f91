"""The taps of one long resized axis, as the program computes them. `tables.py` has short axes.

Coordinates are as exact as there: a whole cell and a remainder, in 32-bit integers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src.ops.interpolate import tables
from jaxkernels._src.ops.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps.formula import Formula

# For a simple ratio, and digits of this many bits, no step of `_coordinates` overflows.
_DIGIT = 4


def taps(spec: InterpolateSpec, axis: Resize) -> Formula:
    slope, _, denominator = tables.line(spec.coordinates, axis)
    reach, nearest = spec.reach(axis), spec.method == "nearest"
    slots = 1 if nearest else min(2 * reach, axis.size)

    def first(outputs: jax.Array) -> jax.Array:
        cell, rest = _coordinates(spec, axis, outputs)
        shift = tables.rounded(spec.rounding, rest, denominator) if nearest else 1 - reach
        return jnp.clip(cell + shift, 0, axis.size - slots)

    def chosen(outputs: jax.Array, inputs: jax.Array, dtype: Any) -> jax.Array:
        return (first(outputs) == inputs).astype(dtype)

    weights = chosen if nearest else functools.partial(_weights, spec, axis)
    return Formula(axis.size, axis.out, slots, slope / denominator, nearest, first, weights)


def _coordinates(spec: InterpolateSpec, axis: Resize, outputs: jax.Array) -> tuple[Any, Any]:
    """`divmod(slope * outputs + intercept, denominator)`, by long multiplication."""
    slope, intercept, denominator = tables.line(spec.coordinates, axis)
    digits = outputs.astype(jnp.uint32)
    whole = rest = jnp.zeros_like(digits)
    for shift in reversed(range(0, axis.out.bit_length(), _DIGIT)):
        digit = (digits >> shift) & ((1 << _DIGIT) - 1)
        carry, rest = jnp.divmod((rest << _DIGIT) + digit * (slope % denominator), denominator)
        whole = (whole << _DIGIT) + carry
    carry, rest = jnp.divmod(rest + intercept % denominator, denominator)
    cell = outputs * (slope // denominator) + intercept // denominator
    return cell + (whole + carry).astype(jnp.int32), rest.astype(jnp.int32)


def _weights(
    spec: InterpolateSpec, axis: Resize, outputs: jax.Array, inputs: jax.Array, dtype: Any
) -> jax.Array:
    cell, rest = _coordinates(spec, axis, outputs)
    reach, denominator = spec.reach(axis), tables.line(spec.coordinates, axis)[2]
    unit = denominator * spec.stretch(axis)

    def at(inputs: Any) -> jax.Array:
        apart = abs(jnp.clip(inputs - cell, -reach - 1, reach + 1) * denominator - rest)
        if spec.method == "area":
            share: jax.Array = tables.covered(apart, axis.ratio, dtype)
            return share
        distance = apart.astype(dtype) * np.dtype(dtype).type(1 / unit)
        # The filter's roots are found in integers, so that their weight is exactly 0.
        for root in (1, 2, 3):
            if (root * unit).denominator == 1:
                distance = jnp.where(apart == int(root * unit), root, distance)
        weight: jax.Array = tables.weigh(spec, distance)
        return weight

    weight = at(inputs)
    if spec.antialias:
        return weight / weight.sum(axis=1, keepdims=True)
    # Edges repeat.
    for edge, outwards in ((0, -1), (axis.size - 1, 1)):
        beyond = sum(at(edge + outwards * step) for step in range(1, reach + 1))
        weight += jnp.where(inputs == edge, beyond, 0)
    # Linear and cubic weights add up to 1 as they are.
    is_normalised = spec.method in ("linear", "cubic")
    return weight if is_normalised else weight / weight.sum(axis=1, keepdims=True)
