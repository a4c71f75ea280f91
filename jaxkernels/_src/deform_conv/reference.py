"""Deformable convolution in NumPy float64, one tap and one offset group at a time."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkernels._src import numpy_float64
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.conv_spec import Options
from jaxkernels._src.deform_conv import spec as specs
from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels._src.windows import Padding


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
    return _convolve(spec, x, offset, weight, bias, mask, negative_slope)


def deform_conv3d(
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
    """Reference for `jaxkernels.deform_conv3d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(3, x, offset, weight, bias, mask, options, data_format)
    return _convolve(spec, x, offset, weight, bias, mask, negative_slope)


@np.errstate(invalid="ignore")
def _convolve(
    spec: specs.DeformSpec,
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None,
    mask: Array | None,
    negative_slope: Float,
) -> Float64:
    conv = spec.conv
    image, weights = numpy_float64.conv_operands(conv, x, weight)
    shape = (len(image), *conv.outs, spec.offset_groups, *conv.kernel)
    channel_axis = 1 if conv.channels_first else -1
    offsets: Any = np.moveaxis(widen(offset), channel_axis, -1).reshape(*shape, len(conv.axes))
    factors: Any = np.ones(shape) if mask is None else np.moveaxis(widen(mask), channel_axis, -1)
    starts = np.ix_(*(np.arange(axis.out) * axis.stride - axis.low for axis in conv.axes))

    sums = np.zeros((len(image), *conv.outs, conv.out_channels))
    for tap in np.ndindex(conv.kernel):
        samples = []
        for group, planes in enumerate(np.split(image, spec.offset_groups, axis=-1)):
            positions = [
                starts[i] + tap[i] * axis.dilation + offsets[..., group, *tap, i]
                for i, axis in enumerate(conv.axes)
            ]
            factor = factors.reshape(shape)[..., group, *tap][..., None]
            samples.append(factor * _multilinear(planes, positions))
        sums += numpy_float64.mix_channels(np.concatenate(samples, axis=-1), weights[tap])
    return numpy_float64.conv_result(conv, sums, bias, negative_slope)


def _multilinear(image: Float64, positions: Sequence[Float64]) -> Float64:
    batch = np.arange(len(image)).reshape(-1, *[1] * len(positions))
    values = np.zeros((*positions[0].shape, image.shape[-1]))
    for corner in itertools.product(*((np.floor(p), np.floor(p) + 1) for p in positions)):
        inside = np.all(
            [(c >= 0) & (c < n) for c, n in zip(corner, image.shape[1:-1], strict=True)], 0
        )
        weight = np.prod(1 - abs(np.subtract(positions, corner)), axis=0)
        pixels = image[batch, *(np.where(inside, c, 0).astype(int) for c in corner)]
        values += np.where(inside[..., None], weight[..., None] * pixels, 0)
    return values
