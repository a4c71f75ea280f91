"""Resizes an axis whose table would take seconds and gigabytes to build, such as one of audio.

The program computes the taps. Coordinates are as exact as a table's: a cell and a remainder.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arrays
from jaxkernels._src.ops.interpolate import tables
from jaxkernels._src.ops.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps import gathers


def resize(spec: InterpolateSpec, axis: Resize, position: int, x: jax.Array) -> jax.Array:
    """Along the axis of `x` at `position`, in the type of `x`."""
    slope, intercept, denominator = tables.line(spec.coordinates, axis)
    # Outputs are counted in rows, so that only two short tables need more than 32 bits.
    steps = np.arange(math.isqrt(axis.out) + 1, dtype=np.int64)
    rows = np.array(np.divmod(steps * len(steps) * slope + intercept, denominator), np.int32)
    columns = np.array(np.divmod(steps * slope, denominator), np.int32)
    cell, rest = (
        jnp.add(row[:, None], column[None]).reshape(-1, 1)[: axis.out]
        for row, column in zip(rows, columns, strict=True)
    )
    cell, rest = cell + rest // denominator, rest % denominator
    if spec.method == "nearest":
        index = cell + tables.rounded(spec.rounding, rest, denominator)
        return arrays.take(x, position, index[:, 0].clip(0, axis.size - 1))
    slots = min(spec.slots(axis), axis.size)
    first = jnp.clip(cell + 1 - spec.reach(axis), 0, axis.size - slots)
    index = first + jnp.arange(slots, dtype=jnp.int32)[None]
    weight = _weights(spec, axis, cell, rest, index, x.dtype)
    return gathers.weighted_sum(x, {position: (index, weight)})


def _weights(
    spec: InterpolateSpec, axis: Resize, cell: Any, rest: Any, inputs: jax.Array, dtype: Any
) -> jax.Array:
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
    # Antialiasing drops what lies outside, and no footprint of an area reaches there.
    if spec.antialias or spec.method == "area":
        return weight / weight.sum(axis=1, keepdims=True)
    # Edges repeat.
    for edge, outwards in ((0, -1), (axis.size - 1, 1)):
        beyond = sum(at(edge + outwards * step) for step in range(1, reach + 1))
        weight += jnp.where(inputs == edge, beyond, 0)
    # Linear and cubic weights add up to 1 as they are.
    is_normalised = spec.method in ("linear", "cubic")
    return weight if is_normalised else weight / weight.sum(axis=1, keepdims=True)
