"""The tap table of one resized axis. Coordinates are exact: integers over one denominator."""

from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkernels._src.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps import Taps


def taps(spec: InterpolateSpec, axis: Resize) -> Taps:
    numerators, denominator = _coordinates(spec.coordinates, axis)
    if spec.method == "nearest":
        index = _round(spec.rounding, numerators, denominator).astype(np.int64)[:, None]
        return Taps.from_slots(axis.size, index.clip(0, axis.size - 1), np.ones(index.shape))

    stretch, reach = spec.stretch(axis), spec.reach(axis)
    steps = np.arange(1 - reach, reach + 1)
    index = (numerators // denominator).astype(np.int64)[:, None] + steps
    # Dividing last makes a whole distance exactly whole, so its weight is exactly 0.
    apart = abs(steps.astype(numerators.dtype) * denominator - (numerators % denominator)[:, None])
    distance = (apart * stretch.denominator / (denominator * stretch.numerator)).astype(np.float64)
    weight = (
        linear(distance) if spec.method == "linear" else cubic(distance, spec.cubic_coefficient)
    )
    if spec.antialias:
        weight *= (index >= 0) & (index < axis.size)
        total = weight.sum(axis=1, keepdims=True)
        spec.check_total(not total.all())
        weight /= total
    outputs = np.arange(axis.out)[:, None]
    return Taps.from_entries((axis.out, axis.size), outputs, index.clip(0, axis.size - 1), weight)


def _coordinates(mode: str, axis: Resize) -> tuple[npt.NDArray[Any], int]:
    above, below = axis.ratio.as_integer_ratio()
    # The fraction of an arbitrary scale needs Python's ints, which are slow and large.
    outputs = np.arange(axis.out).astype(np.int64 if max(above, below) <= 2**26 else object)
    if mode == "align_corners":
        return outputs * (axis.size - 1), max(axis.out - 1, 1)
    if mode == "asymmetric":
        return outputs * above, below
    return (2 * outputs + 1) * above - below, 2 * below


def _round(rounding: str, numerators: npt.NDArray[Any], denominator: int) -> npt.NDArray[Any]:
    # In halves of the denominator's unit, what to add before rounding down.
    lift = {
        "floor": 0,
        "half_down": denominator - 1,
        "half_up": denominator,
        "ceil": 2 * denominator - 1,
    }[rounding]
    rounded: npt.NDArray[Any] = (2 * numerators + lift) // (2 * denominator)
    return rounded


def linear(distance: npt.NDArray[np.float64]) -> npt.NDArray[np.float64]:
    return np.maximum(1 - distance, 0)


def cubic(distance: npt.NDArray[np.float64], a: float) -> npt.NDArray[np.float64]:
    """Keys's cubic, factored so that its roots at 1 and 2 are exact for every `a`."""
    near = (distance - 1) * ((a + 2) * distance**2 - distance - 1)
    far = a * (distance - 1) * (distance - 2) ** 2
    return np.select([distance < 1, distance < 2], [near, far])
