"""Which rows of an image a sample reads, and with what weights. The image is never copied.

Arrays here are `(N, taps, ...)`, where the last axes run over the samples.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src.arrays import along

# The taps of each method along one axis.
WIDTHS = {"nearest": 1, "linear": 2, "cubic": 4}
CUBIC_COEFFICIENT = -0.75
# Positions at least this many pixels away are outside, whatever the image. Cells fit int32.
HUGE = 2.0**30


class Side(NamedTuple):
    """The taps along one axis; `offset` counts rows."""

    weight: jax.Array
    offset: jax.Array
    inside: jax.Array


class Stencil(NamedTuple):
    """A tap outside the image reads 0, and holds the complement, `~row`, of the nearest row.

    Sending them all to one row instead would make a GPU's atomic adds collide.
    """

    weight: jax.Array
    row: jax.Array


def clamp(position: jax.Array, low: int, high: int | jax.Array) -> jax.Array:
    """Like `clip`, but with gradient 0 at the limits too, as in PyTorch. NaN stays."""
    return jnp.where(position <= low, low, jnp.where(position >= high, high, position))


def drop_huge(position: jax.Array) -> tuple[jax.Array, jax.Array]:
    """`position` with 0 for what is NaN or huge, and where it was neither."""
    near = abs(position) < HUGE
    return jnp.where(near, position, 0), near


def nan_or_zero(coordinates: Sequence[jax.Array]) -> jax.Array:
    """NaN for a point with a NaN coordinate, and 0 for any other. It has no gradient.

    Such a point reads no pixel. Added to its weights, this makes its sample NaN all the same.
    """
    parts = (jnp.where(jnp.isnan(c), c, 0) for c in map(lax.stop_gradient, coordinates))
    return functools.reduce(jnp.add, parts)


def taps(position: jax.Array, method: str) -> tuple[jax.Array, jax.Array]:
    """The weights and the cells of samples at `position`, which is `(N, 1, ...)`, in pixels."""
    if method == "nearest":
        cell = lax.round(position, lax.RoundingMethod.TO_NEAREST_EVEN).astype(jnp.int32)
        return jnp.ones_like(position), cell
    width = WIDTHS[method]
    tap = along(jnp.arange(width, dtype=jnp.int32), 1, position.ndim) - (width // 2 - 1)
    whole = jnp.floor(position)
    fraction, step = position - whole, tap.astype(position.dtype)
    if method == "linear":
        weight = jnp.where(tap == 0, 1 - fraction, fraction)
    else:
        a, d = CUBIC_COEFFICIENT, jnp.where(tap <= 0, fraction - step, step - fraction)
        inner, outer = ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        weight = jnp.where((tap == 0) | (tap == 1), inner, outer)
    return weight, whole.astype(jnp.int32) + tap


def side(weight: jax.Array, cell: jax.Array, live: jax.Array, size: Any, pitch: Any) -> Side:
    """Taps on an axis of `size` cells that lie `pitch` rows apart; they read 0 unless `live`."""
    return Side(weight, jnp.clip(cell, 0, size - 1) * pitch, live & (cell >= 0) & (cell < size))


def combine(sides: Sequence[Side], dtype: Any, nan: jax.Array | None = None) -> Stencil:
    """Every choice of one tap from each side, with weights of `dtype`, plus `nan_or_zero`."""
    weight, row, inside = sides[0]
    for other in sides[1:]:
        weight = weight[:, :, None] * other.weight[:, None]
        row = row[:, :, None] + other.offset[:, None]
        inside = inside[:, :, None] & other.inside[:, None]
        weight, row, inside = (
            lax.collapse(array, 1, 3) for array in jnp.broadcast_arrays(weight, row, inside)
        )
    if nan is not None:
        weight += nan.astype(weight.dtype)
    return Stencil(weight.astype(dtype), jnp.where(inside, row, ~row))


def merge_samples(stencil: Stencil) -> Stencil:
    """Makes the first axis of samples part of the taps, so that those samples are summed."""
    return Stencil(*(lax.collapse(array, 1, 3) for array in stencil))
