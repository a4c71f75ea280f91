"""Transposed convolution in NumPy float64: each input adds its kernel into the output."""

import numpy as np

from jaxkernels._src import numpy_float64
from jaxkernels._src.arguments import Array, Int, Ints
from jaxkernels._src.conv import transposed_spec as specs
from jaxkernels._src.conv_spec import ConvSpec, Options
from jaxkernels._src.numpy_float64 import Float64
from jaxkernels._src.windows import Padding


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
    spec = specs.parse(2, x, weight, bias, options, output_padding, data_format)
    return _spread(spec, x, weight, bias)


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
    spec = specs.parse(3, x, weight, bias, options, output_padding, data_format)
    return _spread(spec, x, weight, bias)


@np.errstate(invalid="ignore")
def _spread(spec: ConvSpec, x: Array, weight: Array, bias: Array | None) -> Float64:
    image, weights = numpy_float64.conv_operands(spec, x, weight)
    sums = np.zeros((len(image), *(axis.size for axis in spec.axes), spec.in_channels))
    for tap in np.ndindex(spec.kernel):
        sources, targets = [], []
        for t, axis in zip(tap, spec.axes, strict=True):
            target = np.arange(axis.out) * axis.stride + t * axis.dilation - axis.low
            sources.append(np.flatnonzero((target >= 0) & (target < axis.size)))
            targets.append(target[sources[-1]])
        values = numpy_float64.mix_channels(
            image[np.ix_(np.arange(len(image)), *sources)], weights[tap].T
        )
        sums[np.ix_(np.arange(len(image)), *targets)] += values
    return numpy_float64.conv_result(spec, sums, bias, 0)
