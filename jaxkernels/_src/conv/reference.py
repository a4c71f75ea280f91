"""Convolution in NumPy float64, one tap at a time."""

import numpy as np

from jaxkernels._src import numpy_float64
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.conv import spec as specs
from jaxkernels._src.conv_spec import ConvSpec, Options
from jaxkernels._src.numpy_float64 import Float64
from jaxkernels._src.windows import Padding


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
    return _convolve(spec, x, weight, bias, negative_slope)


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
    return _convolve(spec, x, weight, bias, negative_slope)


@np.errstate(invalid="ignore")
def _convolve(
    spec: ConvSpec, x: Array, weight: Array, bias: Array | None, negative_slope: Float
) -> Float64:
    image, weights = numpy_float64.conv_operands(spec, x, weight)
    # One zero on each side stands for all the padding, however wide.
    padded = np.pad(image, [(0, 0), *[(1, 1)] * len(spec.axes), (0, 0)])
    sums = np.zeros((len(image), *spec.outs, spec.out_channels))
    for tap in np.ndindex(spec.kernel):
        index = [
            (np.arange(axis.out) * axis.stride + t * axis.dilation - axis.low).clip(-1, axis.size)
            + 1
            for t, axis in zip(tap, spec.axes, strict=True)
        ]
        sums += numpy_float64.mix_channels(padded[:, *np.ix_(*index)], weights[tap])
    return numpy_float64.conv_result(spec, sums, bias, negative_slope)
