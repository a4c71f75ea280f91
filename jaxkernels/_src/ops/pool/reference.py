"""Pooling and unpooling in NumPy float64, one window at a time."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments, batch_axes
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.ops.pool import spec as specs
from jaxkernels._src.reference_utils import Float64, widen
from jaxkernels._src.windows import Padding, Sliding

# For each axis and each of its outputs, the positions in the window.
_Windows = Sequence[Sequence[Sequence[int]]]


@np.errstate(invalid="ignore")
def _pool(
    x: Array, windows: _Windows, channels_first: bool, reduce: Callable[..., Float64]
) -> Float64:
    rank = len(windows)
    planes = widen(x) if channels_first else np.moveaxis(widen(x), -1, -rank - 1)
    y = np.zeros(planes.shape[:-rank] + tuple(map(len, windows)))
    for output in np.ndindex(y.shape[-rank:]):
        window = [axis[i] for axis, i in zip(windows, output, strict=True)]
        if all(window):
            box: tuple[Any, ...] = np.ix_(*window)
            y[..., *output] = reduce(planes[..., *box], axis=tuple(range(-rank, 0)))
    return y if channels_first else np.moveaxis(y, -rank - 1, -1)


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


@arguments.unwrapping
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


@arguments.unwrapping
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


@arguments.unwrapping
def adaptive_max_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.adaptive_max_pool`."""
    return _adaptive(x, specs.parse_adaptive(x, size, data_format, integers=True), np.max)


@arguments.unwrapping
def adaptive_avg_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.adaptive_avg_pool`."""
    return _adaptive(x, specs.parse_adaptive(x, size, data_format, integers=False), np.mean)


@np.errstate(invalid="ignore")
def _global(x: Array, spec: specs.GlobalSpec, reduce: Callable[..., Float64]) -> Float64:
    axes = range(-spec.rank, 0) if spec.channels_first else range(-spec.rank - 1, -1)
    return reduce(widen(x), axis=tuple(axes), keepdims=spec.keepdims)


@arguments.unwrapping
def global_max_pool(
    x: Array, *, rank: Int | None = None, keepdims: Bool = True, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.global_max_pool`."""
    return _global(x, specs.parse_global(x, rank, keepdims, data_format, integers=True), np.max)


@arguments.unwrapping
def global_avg_pool(
    x: Array, *, rank: Int | None = None, keepdims: Bool = True, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.global_avg_pool`."""
    return _global(x, specs.parse_global(x, rank, keepdims, data_format, integers=False), np.mean)


@arguments.unwrapping
def max_pool_with_indices(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: str = "channels_last",
) -> tuple[Float64, npt.NDArray[np.int32]]:
    """Reference for `jaxkernels.max_pool_with_indices`."""
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return batch_axes.as_one(functools.partial(_with_indices, spec), spec.rank + 1, x)


def _with_indices(spec: specs.PoolSpec, x: Array) -> tuple[Float64, npt.NDArray[np.int32]]:
    channel = 1 if spec.channels_first else -1
    planes = np.moveaxis(widen(x), channel, 1)
    sizes = planes.shape[2:]
    planes = planes.reshape(*planes.shape[:2], math.prod(sizes))
    windows = [windows_of(axis) for axis in spec.axes]
    values = np.zeros(planes.shape[:2] + tuple(map(len, windows)))
    indices = np.full(values.shape, -1, np.int32)
    for output in np.ndindex(values.shape[2:]):
        box = [axis[i] for axis, i in zip(windows, output, strict=True)]
        if all(box):
            places = np.ravel_multi_index(np.ix_(*box), sizes).ravel()
            values[..., *output] = planes[..., places].max(axis=-1)
            indices[..., *output] = places[planes[..., places].argmax(axis=-1)]
    return np.moveaxis(values, 1, channel), np.moveaxis(indices, 1, channel)


@arguments.unwrapping
def max_unpool(
    x: Array, indices: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.max_unpool`."""
    spec = specs.parse_unpool(x, indices, size, data_format)
    return batch_axes.as_one(functools.partial(_unpool, spec), spec.rank + 1, x, indices)


def _unpool(spec: specs.AdaptiveSpec, x: Array, indices: Array) -> Float64:
    channel = 1 if spec.channels_first else -1
    values = np.moveaxis(widen(x), channel, 1)
    places = np.moveaxis(np.asarray(indices, np.int64), channel, 1)
    y = np.zeros((*values.shape[:2], math.prod(spec.outs)))
    for element in np.ndindex(values.shape[2:]):
        value, place = values[..., *element], places[..., *element]
        image, plane = np.nonzero(place >= 0)
        y[image, plane, place[image, plane]] = value[image, plane]
    return np.moveaxis(y.reshape(*y.shape[:2], *spec.outs), 1, channel)
