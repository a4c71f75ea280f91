"""Interpolation in NumPy float64, one output at a time."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Bool, Float, Int
from jaxkernels._src.ops.interpolate import spec as specs
from jaxkernels._src.reference_utils import Float64, as_pixels, widen

_HALF = Fraction(1, 2)


@arguments.unwrapping
@np.errstate(invalid="ignore")
def interpolate(
    x: Array,
    size: Sequence[Int] | Array | None = None,
    *,
    method: str,
    scale: Sequence[Float] | Array | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "half_up",
    antialias: Bool = False,
    cubic_coefficient: Float | None = None,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.interpolate`."""
    spec = specs.parse(
        x,
        size,
        method=method,
        scale=scale,
        coordinates=coordinates,
        rounding=rounding,
        antialias=antialias,
        cubic_coefficient=cubic_coefficient,
        data_format=data_format,
    )
    y = widen(x)
    first = y.ndim - len(spec.axes) - (not spec.channels_first)
    for position, axis in enumerate(spec.axes, start=first):
        rows = np.moveaxis(y, position, 0)
        outputs = [
            sum(weight * rows[j] for j, weight in _weights(spec, axis, i).items())
            for i in range(axis.out)
        ]
        y = np.stack(outputs, axis=position)
    return as_pixels(y, x)


def _weights(spec: specs.InterpolateSpec, axis: specs.Resize, output: int) -> dict[int, float]:
    """The weight that `output` gives each input position that it reads."""
    if spec.method == "area":
        start, stop = output * axis.ratio, min((output + 1) * axis.ratio, Fraction(axis.size))
        pixels = range(math.floor(start), math.ceil(stop))
        covered = {j: min(stop, Fraction(j + 1)) - max(start, Fraction(j)) for j in pixels}
        return {j: float(length / (stop - start)) for j, length in covered.items()}
    center = {
        "half_pixel": (output + _HALF) * axis.ratio - _HALF,
        "asymmetric": output * axis.ratio,
        "align_corners": Fraction(output * (axis.size - 1), max(axis.out - 1, 1)),
    }[spec.coordinates]
    if spec.method == "nearest":
        nearest = {
            "half_up": math.floor(center + _HALF),
            "half_down": math.ceil(center - _HALF),
            "floor": math.floor(center),
            "ceil": math.ceil(center),
        }[spec.rounding]
        return {min(max(nearest, 0), axis.size - 1): 1.0}

    width = max(axis.ratio, Fraction(1)) if spec.antialias else Fraction(1)
    weights: dict[int, Fraction] = collections.defaultdict(Fraction)
    for j in range(math.floor(center - 3 * width), math.ceil(center + 3 * width) + 1):
        if 0 <= j < axis.size or not spec.antialias:
            weights[min(max(j, 0), axis.size - 1)] += _filter(spec, abs(j - center) / width)
    total = sum(weights.values())
    spec.check_total(total == 0)
    return {j: float(weight / total) for j, weight in weights.items() if weight}


def _filter(spec: specs.InterpolateSpec, t: Fraction) -> Fraction:
    if spec.method == "linear":
        return max(1 - t, Fraction(0))
    if spec.method == "lanczos":
        is_root = t >= 3 or (t > 0 and t.denominator == 1)
        return Fraction(0 if is_root else float(np.sinc(float(t)) * np.sinc(float(t / 3))))
    a = Fraction(spec.cubic_coefficient)
    if t <= 1:
        return (a + 2) * t**3 - (a + 3) * t**2 + 1
    return a * (t**3 - 5 * t**2 + 8 * t - 4) if t < 2 else Fraction(0)
