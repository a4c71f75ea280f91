"""Deformable convolution in NumPy float64, one tap and one offset group at a time."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxkernels._src import arguments, batch_axes
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.ops.conv import reference as plain
from jaxkernels._src.ops.conv.spec import Activation, Options, cast_weight
from jaxkernels._src.ops.deform_conv import spec as specs
from jaxkernels._src.reference_utils import Float64, widen
from jaxkernels._src.windows import Padding


@arguments.unwrapping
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
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.deform_conv2d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(2, x, offset, weight, bias, mask, options, data_format)
    convolve = functools.partial(_convolve, spec, cast_weight(x, weight), bias, negative_slope)
    return plain.with_function(
        activation, batch_axes.as_one(convolve, len(spec.conv.axes) + 1, x, offset, mask)
    )


@arguments.unwrapping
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
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    data_format: str = "channels_last",
) -> Float64:
    """Reference for `jaxkernels.deform_conv3d`."""
    options = Options(stride, padding, dilation, groups, activation)
    spec = specs.parse(3, x, offset, weight, bias, mask, options, data_format)
    convolve = functools.partial(_convolve, spec, cast_weight(x, weight), bias, negative_slope)
    return plain.with_function(
        activation, batch_axes.as_one(convolve, len(spec.conv.axes) + 1, x, offset, mask)
    )


@np.errstate(invalid="ignore")
def _convolve(
    spec: specs.DeformSpec,
    weight: Array,
    bias: Array | None,
    negative_slope: Float,
    x: Array,
    offset: Array,
    mask: Array | None,
) -> Float64:
    conv = spec.conv
    image, weights = plain.operands(conv, x, weight)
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
        sums += plain.mix_channels(np.concatenate(samples, axis=-1), weights[tap])
    return plain.result(conv, sums, bias, negative_slope)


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
    values[np.isnan(positions).any(axis=0)] = np.nan
    return values
