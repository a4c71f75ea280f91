"""Pooling in NumPy float64, one window at a time."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels._src.pool import spec as specs
from jaxkernels._src.windows import Padding, Sliding

# For each axis and each of its outputs, the positions in the window.
_Windows = Sequence[Sequence[Sequence[int]]]


@np.errstate(invalid="ignore")
def _pool(
    x: Array, windows: _Windows, channels_first: bool, reduce: Callable[..., Float64]
) -> Float64:
    planes = widen(x) if channels_first else np.moveaxis(widen(x), -1, 1)
    y = np.zeros(planes.shape[:2] + tuple(map(len, windows)))
    for output in np.ndindex(y.shape[2:]):
        window = [axis[i] for axis, i in zip(windows, output, strict=True)]
        if all(window):
            box: tuple[Any, ...] = np.ix_(*window)
            elements = planes[:, :, *box]
            y[:, :, *output] = reduce(elements, axis=tuple(range(2, y.ndim)))
    return y if channels_first else np.moveaxis(y, 1, -1)


def windows_of(axis: Sliding, *, with_padding: bool = False) -> list[list[int]]:
    padded = range(-axis.low, axis.size + axis.high)
    starts = range(-axis.low, axis.out * axis.stride - axis.low, axis.stride)
    return [
        [
            position
            for position in range(start, start + axis.kernel * axis.dilation, axis.dilation)
            if position in padded and (with_padding or 0 <= position < axis.size)
        ]
        for start in starts
    ]


def max_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.max_pool`."""
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return _pool(x, [windows_of(axis) for axis in spec.axes], spec.channels_first, np.max)


def avg_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    divisor: str | Int = "padded",
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.avg_pool`."""
    rule = specs.parse_divisor(divisor)
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format, rule)
    sums = _pool(x, [windows_of(axis) for axis in spec.axes], spec.channels_first, np.sum)
    if isinstance(rule, int):
        return sums / rule
    if rule == "window":
        return sums / math.prod(axis.kernel for axis in spec.axes)
    counted = [windows_of(axis, with_padding=rule == "padded") for axis in spec.axes]
    counts = [max(math.prod(map(len, box)), 1) for box in itertools.product(*counted)]
    grid: Float64 = widen(counts).reshape([axis.out for axis in spec.axes])
    return sums / (grid if spec.channels_first else grid[..., None])


def _adaptive(x: Array, spec: specs.AdaptiveSpec, reduce: Callable[..., Float64]) -> Float64:
    windows = [
        [range(i * n // o, -(-(i + 1) * n // o)) for i in range(o)]
        for n, o in zip(spec.sizes, spec.outs, strict=True)
    ]
    return _pool(x, windows, spec.channels_first, reduce)


def adaptive_max_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.adaptive_max_pool`."""
    return _adaptive(x, specs.parse_adaptive(x, size, data_format, integers=True), np.max)


def adaptive_avg_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.adaptive_avg_pool`."""
    return _adaptive(x, specs.parse_adaptive(x, size, data_format, integers=False), np.mean)


@np.errstate(invalid="ignore")
def _global(x: Array, spec: specs.GlobalSpec, reduce: Callable[..., Float64]) -> Float64:
    axes = range(2, x.ndim) if spec.channels_first else range(1, x.ndim - 1)
    return reduce(widen(x), axis=tuple(axes), keepdims=spec.keepdims)


def global_max_pool(
    x: Array, *, keepdims: Bool = True, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.global_max_pool`."""
    return _global(x, specs.parse_global(x, keepdims, data_format, integers=True), np.max)


def global_avg_pool(
    x: Array, *, keepdims: Bool = True, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.global_avg_pool`."""
    return _global(x, specs.parse_global(x, keepdims, data_format, integers=False), np.mean)
