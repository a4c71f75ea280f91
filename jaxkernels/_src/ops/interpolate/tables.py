"""The tap table of one resized axis. Coordinates are exact: integers over one denominator."""

from fractions import Fraction
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkernels._src.ops.interpolate.spec import InterpolateSpec, Resize
from jaxkernels._src.taps import filters
from jaxkernels._src.taps.table import Taps


def taps(spec: InterpolateSpec, axis: Resize) -> Taps:
    numerators, denominator = _coordinates(spec.coordinates, axis)
    if spec.method == "nearest":
        return filters.nearest(axis.size, rounded(spec.rounding, numerators, denominator))

    stretch, reach = spec.stretch(axis), spec.reach(axis)
    steps = np.arange(1 - reach, reach + 1)
    index = (numerators // denominator).astype(np.int64)[:, None] + steps
    # Dividing last makes a whole distance exactly whole, so its weight is exactly 0.
    apart = abs(steps.astype(numerators.dtype) * denominator - (numerators % denominator)[:, None])
    if spec.method == "area":
        weight = covered(apart, axis.ratio, np.float64)
    else:
        distance = apart * stretch.denominator / (denominator * stretch.numerator)
        weight = weigh(spec, distance.astype(np.float64))
    if spec.method in ("linear", "cubic") and not spec.antialias:
        return filters.weighted(axis.size, index, weight)  # These weights already sum to 1.
    return filters.normalised(
        axis.size, index, weight, drop_outside=spec.antialias, check_total=spec.check_total
    )


def line(mode: str, axis: Resize) -> tuple[int, int, int]:
    """Output `i` lies at `(slope * i + intercept) / denominator`."""
    above, below = axis.ratio.as_integer_ratio()
    if mode == "align_corners":
        return axis.size - 1, 0, max(axis.out - 1, 1)
    if mode == "asymmetric":
        return above, 0, below
    return 2 * above, above - below, 2 * below


def _coordinates(mode: str, axis: Resize) -> tuple[npt.NDArray[Any], int]:
    slope, intercept, denominator = line(mode, axis)
    # The fraction of an arbitrary scale needs Python's ints, which are slow and large.
    outputs = np.arange(axis.out).astype(np.int64 if axis.is_simple else object)
    return outputs * slope + intercept, denominator


def rounded(rounding: str, numerators: Any, denominator: int) -> Any:
    # In halves of the denominator's unit, what to add before rounding down.
    lift = {
        "floor": 0,
        "half_down": denominator - 1,
        "half_up": denominator,
        "ceil": 2 * denominator - 1,
    }[rounding]
    return (2 * numerators + lift) // (2 * denominator)


def covered(apart: Any, ratio: Fraction, dtype: Any) -> Any:
    """The share of a pixel in a footprint of length `ratio`, when their centres are `apart`.

    `apart` holds integers in the unit of half-pixel coordinates, `1 / (2 * ratio.denominator)`.
    """
    overlap = (ratio.numerator + ratio.denominator - apart).clip(
        0, 2 * min(ratio.as_integer_ratio())
    )
    return overlap.astype(dtype) / float(2 * ratio.denominator)


def weigh(spec: InterpolateSpec, distance: Any) -> Any:
    """The filter, at the distances of a NumPy or JAX array."""
    if spec.method == "cubic":
        return filters.cubic(spec.cubic_coefficient).weight(distance)
    return (filters.LINEAR if spec.method == "linear" else filters.LANCZOS).weight(distance)
