"""Pillow's filters, which take signed distances, and its windows.

They repeat Pillow's float operations in its order, since a weight's last bit can change a byte.
"""

import math

import numpy as np

from jaxkernels._src.taps.filters import Filter, Vector


def _box(x: Vector) -> Vector:
    return np.where((x > -0.5) & (x <= 0.5), 1.0, 0.0)


def _triangle(x: Vector) -> Vector:
    return np.maximum(1 - abs(x), 0)


def _hamming(x: Vector) -> Vector:
    window = float(np.float32(0.54)) + float(np.float32(0.46)) * np.cos(x * np.pi)
    return np.select([x == 0, abs(x) < 1], [1, np.sinc(x) * window])


def _cubic(x: Vector) -> Vector:
    x, a = abs(x), -0.5
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
    weight: Vector = np.select([x < 1, x < 2], [near, far])
    return weight


def _lanczos(x: Vector) -> Vector:
    return np.where((x >= -3) & (x < 3), np.sinc(x) * np.sinc(x / 3), 0)


def _magic_kernel_sharp(*sharpening: int) -> Filter:
    """Costella's filter: a quadratic B-spline, convolved with a few taps that sharpen it."""
    reach = len(sharpening) // 2

    def spline(x: Vector) -> Vector:
        y: Vector = np.where(x < 0.5, 0.75 - x * x, np.minimum(x - 1.5, 0) ** 2 / 2)
        return y

    def weight(x: Vector) -> Vector:
        terms = [tap * spline(abs(x - i)) for i, tap in enumerate(sharpening, start=-reach)]
        total: Vector = np.sum(terms, axis=0) / sum(sharpening)
        return total

    return Filter(weight, reach + 1.5)


FILTERS = {
    "box": Filter(_box, 0.5),
    "bilinear": Filter(_triangle, 1),
    "hamming": Filter(_hamming, 1),
    "bicubic": Filter(_cubic, 2),
    "lanczos": Filter(_lanczos, 3),
    "mks2013": _magic_kernel_sharp(-1, 6, -1),
    "mks2021": _magic_kernel_sharp(-1, 6, -35, 204, -35, 6, -1),
}


def slots(kernel: Filter, ratio: float) -> int:
    """The most taps that an output has."""
    return 2 * math.ceil(kernel.radius * max(ratio, 1)) + 1


def windows(kernel: Filter, size: int, out: int, low: float, ratio: float) -> tuple[Vector, Vector]:
    """Each output's first pixel, and `(out, slots)` weights that sum to 1, for a box from `low`."""
    stretch, centres = max(ratio, 1), low + (np.arange(out)[:, None] + 0.5) * ratio
    reach = kernel.radius * stretch
    start = (centres - reach + 0.5).astype(np.int64).clip(min=0)
    stop = (centres + reach + 0.5).astype(np.int64).clip(max=size)
    pixels = start + np.arange(slots(kernel, ratio))
    weight = np.where(pixels < stop, kernel.weight((pixels - centres + 0.5) * (1 / stretch)), 0)
    # From left to right, where `sum` would add in pairs.
    total = weight.cumsum(axis=1)[:, -1:]
    return start[:, 0], weight / np.where(total == 0, 1, total)
