"""Resampling filters, and the tap table of a resized axis.

Each library rounds its coordinates in its own way, so callers compute those and pass them in.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxkernels._src.taps.table import Taps

Vector: TypeAlias = npt.NDArray[Any]


class Filter(NamedTuple):
    # Maps distances to weights. Those of this module take NumPy or JAX arrays, of at least 0.
    weight: Callable[[Any], Any]
    # The weight is 0 beyond this distance.
    radius: float


def _linear(distance: Any) -> Any:
    return (1 - distance).clip(min=0)


def _cubic(distance: Any, a: float) -> Any:
    # Factored, so that the roots at 1 and 2 are exact for every `a`.
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    xp = np if isinstance(distance, np.ndarray) else jnp
    return xp.where(distance < 1, near, xp.where(distance < 2, far, 0))


def _lanczos(distance: Any) -> Any:
    # The sine of a multiple of pi is not exactly 0 in floats.
    is_root = (distance >= 3) | ((distance % 1 == 0) & (distance > 0))
    xp = np if isinstance(distance, np.ndarray) else jnp
    return xp.where(is_root, 0, xp.sinc(distance) * xp.sinc(distance / 3))


LINEAR = Filter(_linear, 1)
LANCZOS = Filter(_lanczos, 3)


def cubic(coefficient: float) -> Filter:
    """Keys's cubic convolution kernel."""
    return Filter(functools.partial(_cubic, a=coefficient), 2)


def weighted(size: int, index: Vector, weight: Vector) -> Taps:
    """The table for `(out, slots)` indices and weights. An index beyond the axis reads its edge."""
    outputs = np.arange(len(index))[:, None]
    inside = index.clip(0, size - 1).astype(np.int64)
    return Taps.from_entries((len(index), size), outputs, inside, weight)


def nearest(size: int, index: Vector) -> Taps:
    """The table in which output `i` copies input `index[i]`, or the edge if that lies beyond."""
    inside = index.clip(0, size - 1).astype(np.int64)[:, None]
    return Taps.from_slots(size, inside, np.ones(inside.shape))


def identity(size: int) -> Taps:
    return nearest(size, np.arange(size))


def normalised(
    size: int,
    index: Vector,
    weight: Vector,
    *,
    drop_outside: bool,
    check_total: Callable[[bool], None] | None = None,
) -> Taps:
    """`weighted`, with each output's weights scaled to sum to 1.

    Weights that sum to 0 are left as they are, and `check_total` is told whether any do.
    """
    if drop_outside:
        weight = weight * ((index >= 0) & (index < size))
    total = weight.sum(axis=1, keepdims=True)
    if check_total is not None:
        check_total(not total.all())
    return weighted(size, index, weight / np.where(total == 0, 1, total))


def slots(kernel: Filter, stretch: float) -> int:
    """How many taps each output of `centred` has."""
    return 2 * math.ceil(kernel.radius * stretch)


def centred(
    size: int, centres: Vector, kernel: Filter, *, stretch: float = 1, drop_outside: bool = False
) -> Taps:
    """The normalised table of `kernel`, widened by `stretch`, around each centre."""
    reach = slots(kernel, stretch) // 2
    centres = centres.astype(np.float64)[:, None]
    index = np.floor(centres) + np.arange(1 - reach, reach + 1)
    weight = kernel.weight(abs(index - centres) / stretch)
    return normalised(size, index, weight, drop_outside=drop_outside)
