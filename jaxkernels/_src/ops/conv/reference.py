"""Convolution and transposed convolution in NumPy float64, one tap at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkernels._src import arguments, batch_axes, reference_utils
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.convolution.spec import ConvSpec, Options, cast_weight
from jaxkernels._src.ops.conv import spec as specs
from jaxkernels._src.reference_utils import Float64
from jaxkernels._src.windows import Padding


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
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv1d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(1, x, weight, bias, options, data_format)
    return _run(_convolve, spec, x, weight, bias, negative_slope)


@arguments.unwrapping
def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv2d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(2, x, weight, bias, options, data_format)
    return _run(_convolve, spec, x, weight, bias, negative_slope)


@arguments.unwrapping
def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv3d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(3, x, weight, bias, options, data_format)
    return _run(_convolve, spec, x, weight, bias, negative_slope)


@np.errstate(invalid="ignore")
def _convolve(
    spec: ConvSpec, x: Array, weight: Array, bias: Array | None, negative_slope: Float
) -> Float64:
    image, weights = reference_utils.conv_operands(spec, x, weight)
    # One zero on each side stands for all the padding, however wide.
    padded = np.pad(image, [(0, 0), *[(1, 1)] * len(spec.axes), (0, 0)])
    sums = np.zeros((len(image), *spec.outs, spec.out_channels))
    for tap in np.ndindex(spec.kernel):
        index = [
            (np.arange(axis.out) * axis.stride + t * axis.dilation - axis.low).clip(-1, axis.size)
            + 1
            for t, axis in zip(tap, spec.axes, strict=True)
        ]
        sums += reference_utils.mix_channels(padded[:, *np.ix_(*index)], weights[tap])
    return reference_utils.conv_result(spec, sums, bias, negative_slope)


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
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose1d`."""
    options = Options(stride, padding, dilation, groups, None)
    spec = specs.parse_transposed(1, x, weight, bias, options, output_padding, data_format)
    return _run(_spread, spec, x, weight, bias)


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
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose2d`."""
    options = Options(stride, padding, dilation, groups, None)
    spec = specs.parse_transposed(2, x, weight, bias, options, output_padding, data_format)
    return _run(_spread, spec, x, weight, bias)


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
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.conv_transpose3d`."""
    options = Options(stride, padding, dilation, groups, None)
    spec = specs.parse_transposed(3, x, weight, bias, options, output_padding, data_format)
    return _run(_spread, spec, x, weight, bias)


@np.errstate(invalid="ignore")
def _spread(spec: ConvSpec, x: Array, weight: Array, bias: Array | None) -> Float64:
    """Each input adds its kernel into the output."""
    image, weights = reference_utils.conv_operands(spec, x, weight)
    sums = np.zeros((len(image), *(axis.size for axis in spec.axes), spec.in_channels))
    for tap in np.ndindex(spec.kernel):
        sources, targets = [], []
        for t, axis in zip(tap, spec.axes, strict=True):
            target = np.arange(axis.out) * axis.stride + t * axis.dilation - axis.low
            sources.append(np.flatnonzero((target >= 0) & (target < axis.size)))
            targets.append(target[sources[-1]])
        values = reference_utils.mix_channels(
            image[np.ix_(np.arange(len(image)), *sources)], weights[tap].T
        )
        sums[np.ix_(np.arange(len(image)), *targets)] += values
    return reference_utils.conv_result(spec, sums, bias, 0)
