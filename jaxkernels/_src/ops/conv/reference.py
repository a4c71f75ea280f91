"""Convolution and transposed convolution in NumPy float64, one tap at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkernels._src import arguments, batch_axes
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.ops.conv import spec as specs
from jaxkernels._src.ops.conv.spec import PAD_MODES, Activation, ConvSpec, Options, cast_weight
from jaxkernels._src.reference_utils import Float64, widen
from jaxkernels._src.windows import Padding


def operands(spec: ConvSpec, x: Any, weight: Any) -> tuple[Float64, Float64]:
    """`x` as `(N, *spatial, in)`, and `weight` as `(*kernel, in/groups, groups, out/groups)`."""
    x, weight = widen(x), widen(weight)
    if spec.channels_first:
        x, weight = np.moveaxis(x, 1, -1), np.moveaxis(weight, (0, 1), (-1, -2))
    return x, weight.reshape(*weight.shape[:-1], spec.groups, -1)


def mix_channels(values: Float64, weight: Float64) -> Float64:
    """Multiplies `(..., in)` by one tap's `(in/groups, groups, out/groups)`."""
    groups = np.split(values, weight.shape[1], axis=-1)
    return np.concatenate([group @ weight[:, g] for g, group in enumerate(groups)], axis=-1)


def result(spec: ConvSpec, sums: Float64, bias: Any, negative_slope: Any) -> Float64:
    """Adds the bias to channels-last sums, activates, and restores the caller's format."""
    y = sums if bias is None else sums + widen(bias)
    slope = widen(arguments.scalar("negative_slope", negative_slope))
    if spec.activation == "leaky_relu":
        y = np.where(y >= 0, y, slope * y)
    elif spec.activation in ("relu", "relu6"):
        y = np.clip(y, 0, 6 if spec.activation == "relu6" else None)
    return np.moveaxis(y, -1, 1) if spec.channels_first else y


def with_function(activation: Any, y: Float64) -> Float64:
    """`y`, or if `activation` is a function, its value there in float64."""
    with jax.enable_x64(True):
        return widen(activation(y)) if callable(activation) else y


def _run(
    function: Callable[..., Float64], spec: ConvSpec, x: Array, weight: Array, *epilogue: Any
) -> Float64:
    weight = cast_weight(x, weight)
    return batch_axes.as_one(lambda x: function(spec, x, weight, *epilogue), len(spec.axes) + 1, x)


@arguments.unwrapping
def conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: str = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv1d`."""
    options = Options(stride, padding, dilation, groups, activation, boundary=boundary)
    spec = specs.parse(1, x, weight, bias, options, data_format)
    return with_function(activation, _run(_convolve, spec, x, weight, bias, negative_slope))


@arguments.unwrapping
def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: str = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv2d`."""
    options = Options(stride, padding, dilation, groups, activation, boundary=boundary)
    spec = specs.parse(2, x, weight, bias, options, data_format)
    return with_function(activation, _run(_convolve, spec, x, weight, bias, negative_slope))


@arguments.unwrapping
def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: str = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv3d`."""
    options = Options(stride, padding, dilation, groups, activation, boundary=boundary)
    spec = specs.parse(3, x, weight, bias, options, data_format)
    return with_function(activation, _run(_convolve, spec, x, weight, bias, negative_slope))


@np.errstate(invalid="ignore")
def _convolve(
    spec: ConvSpec, x: Array, weight: Array, bias: Array | None, negative_slope: Float
) -> Float64:
    image, weights = operands(spec, x, weight)
    # The boundary is written out. Zeros, however wide, are one more element on each side.
    edges = [
        (max(a.low, 0), max(a.high, 0)) if spec.boundary != "zeros" else (1, 1) for a in spec.axes
    ]
    mode: Any = PAD_MODES[spec.boundary]
    padded = np.pad(image, [(0, 0), *edges, (0, 0)], mode)
    sums = np.zeros((len(image), *spec.outs, spec.out_channels))
    for tap in np.ndindex(spec.kernel):
        index = [
            (np.arange(a.out) * a.stride + t * a.dilation - a.low + low).clip(
                0, a.size + low + high - 1
            )
            for t, a, (low, high) in zip(tap, spec.axes, edges, strict=True)
        ]
        sums += mix_channels(padded[:, *np.ix_(*index)], weights[tap])
    return result(spec, sums, bias, negative_slope)


@arguments.unwrapping
def conv_transpose1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose1d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse_transposed(1, x, weight, bias, options, output_padding, data_format)
    return with_function(activation, _run(_spread, spec, x, weight, bias, negative_slope))


@arguments.unwrapping
def conv_transpose2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose2d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse_transposed(2, x, weight, bias, options, output_padding, data_format)
    return with_function(activation, _run(_spread, spec, x, weight, bias, negative_slope))


@arguments.unwrapping
def conv_transpose3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose3d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse_transposed(3, x, weight, bias, options, output_padding, data_format)
    return with_function(activation, _run(_spread, spec, x, weight, bias, negative_slope))


@np.errstate(invalid="ignore")
def _spread(
    spec: ConvSpec, x: Array, weight: Array, bias: Array | None, negative_slope: Float
) -> Float64:
    """Each input adds its kernel into the output."""
    image, weights = operands(spec, x, weight)
    sums = np.zeros((len(image), *(axis.size for axis in spec.axes), spec.in_channels))
    for tap in np.ndindex(spec.kernel):
        sources, targets = [], []
        for t, axis in zip(tap, spec.axes, strict=True):
            target = np.arange(axis.out) * axis.stride + t * axis.dilation - axis.low
            sources.append(np.flatnonzero((target >= 0) & (target < axis.size)))
            targets.append(target[sources[-1]])
        values = mix_channels(image[np.ix_(np.arange(len(image)), *sources)], weights[tap].T)
        sums[np.ix_(np.arange(len(image)), *targets)] += values
    return result(spec, sums, bias, negative_slope)
