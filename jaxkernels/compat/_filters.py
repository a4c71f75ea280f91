"""Tap tables of resampling filters, for front ends that work out their own coordinates."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxkernels._src.interpolate import tables
from jaxkernels._src.taps import Taps

Vector: TypeAlias = npt.NDArray[Any]


class Filter(NamedTuple):
    weight: Callable[[Vector], Vector]  # Of the distance in pixels.
    radius: int


def _lanczos(distance: Vector) -> Vector:
    # The sine of a multiple of pi is not exactly 0 in floats.
    is_root = (distance >= 3) | ((distance % 1 == 0) & (distance > 0))
    return np.where(is_root, 0, np.sinc(distance) * np.sinc(distance / 3))


LINEAR = Filter(tables.linear, 1)
LANCZOS = Filter(_lanczos, 3)


def cubic(coefficient: float) -> Filter:
    return Filter(functools.partial(tables.cubic, a=coefficient), 2)


def slots(kernel: Filter, stretch: float) -> int:
    """The taps of each output of `centred`."""
    return 2 * math.ceil(kernel.radius * stretch)


def weighted(size: int, index: Vector, weight: Vector) -> Taps:
    """From `(out, slots)` tables. Positions beyond the axis read its edge."""
    outputs = np.arange(len(index))[:, None]
    inside = index.clip(0, size - 1).astype(np.int64)
    return Taps.from_entries((len(index), size), outputs, inside, weight)


def nearest(size: int, index: Vector) -> Taps:
    return weighted(size, index[:, None], np.ones(1))


def centred(
    size: int, centres: Vector, kernel: Filter, *, stretch: float = 1, drop_outside: bool = False
) -> Taps:
    """`kernel`, widened by `stretch`, around each centre. Each output's weights sum to 1."""
    reach = slots(kernel, stretch) // 2
    centres = centres.astype(np.float64)[:, None]
    index = np.floor(centres) + np.arange(1 - reach, reach + 1)
    weight = kernel.weight(abs(index - centres) / stretch)
    if drop_outside:
        weight = weight * ((index >= 0) & (index < size))
    total = weight.sum(axis=1, keepdims=True)
    return weighted(size, index, weight / np.where(total == 0, 1, total))
