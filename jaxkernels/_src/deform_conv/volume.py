"""Deformable convolution of volumes."""

import jax

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Float, Int, Ints, Precision
from jaxkernels._src.conv_spec import Options
from jaxkernels._src.deform_conv import api
from jaxkernels._src.deform_conv import spec as specs
from jaxkernels._src.windows import Padding

_deform_conv3d = dispatch.operator("deform_conv3d", api._compute)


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
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """`deform_conv2d` with a depth axis: sampling is trilinear, and offsets are `[dz, dy, dx]`."""
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(3, x, offset, weight, bias, mask, options, data_format)
    slope = arguments.scalar("negative_slope", negative_slope)
    return _deform_conv3d((spec, None), x, offset, weight, bias, mask, slope)
