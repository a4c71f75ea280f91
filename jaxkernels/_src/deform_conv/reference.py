"""Deformable convolution in NumPy float64, one tap and one offset group at a time."""

import numpy as np

from jaxkernels._src import numpy_float64
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.conv_spec import Options
from jaxkernels._src.deform_conv import spec as specs
from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels._src.windows import Padding


@np.errstate(invalid="ignore")
def deform_conv2d(
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    mask: Array | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: Int = 1,
    activation: str | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.deform_conv2d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(2, x, offset, weight, bias, mask, options, data_format)
    conv = spec.conv
    image, weights = numpy_float64.conv_operands(conv, x, weight)
    shape = (len(image), *conv.outs, spec.offset_groups, *conv.kernel)
    channel_axis = 1 if conv.channels_first else -1
    offsets = np.moveaxis(widen(offset), channel_axis, -1).reshape(*shape, 2)
    factors = np.ones(shape) if mask is None else np.moveaxis(widen(mask), channel_axis, -1)
    top, left = (np.arange(axis.out) * axis.stride - axis.low for axis in conv.axes)

    sums = np.zeros((len(image), *conv.outs, conv.out_channels))
    for i, j in np.ndindex(conv.kernel):
        samples = []
        for group, planes in enumerate(np.split(image, spec.offset_groups, axis=-1)):
            rows = top[:, None] + i * conv.axes[0].dilation + offsets[..., group, i, j, 0]
            columns = left + j * conv.axes[1].dilation + offsets[..., group, i, j, 1]
            factor = factors.reshape(shape)[..., group, i, j, None]
            samples.append(factor * _bilinear(planes, rows, columns))
        sums += numpy_float64.mix_channels(np.concatenate(samples, axis=-1), weights[i, j])
    return numpy_float64.conv_result(conv, sums, bias, negative_slope)


def _bilinear(image: Float64, rows: Float64, columns: Float64) -> Float64:
    batch, height, width, channels = image.shape
    values = np.zeros((*rows.shape, channels))
    for row in (np.floor(rows), np.floor(rows) + 1):
        for column in (np.floor(columns), np.floor(columns) + 1):
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            weight = (1 - abs(rows - row)) * (1 - abs(columns - column))
            r, c = (np.where(inside, index, 0).astype(int) for index in (row, column))
            pixels = image[np.arange(batch)[:, None, None], r, c]
            values += np.where(inside[..., None], weight[..., None] * pixels, 0)
    return values
