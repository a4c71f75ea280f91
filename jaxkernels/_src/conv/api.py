"""Convolution."""

import functools

import jax

from jaxkernels._src import arguments, dispatch, epilogue
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Float, Int, Ints, Precision
from jaxkernels._src.conv import cpu, xla
from jaxkernels._src.conv import spec as specs
from jaxkernels._src.conv_spec import ConvSpec, Options
from jaxkernels._src.windows import Padding


def _compute(
    spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array | None, slope: jax.Array
) -> jax.Array:
    sums = dispatch.by_platform(
        formats.to_channels_last(x, spec.channels_first),
        formats.weight_to_channels_last(weight, spec.channels_first),
        bias,
        cpu=functools.partial(cpu.convolve, spec),
        default=functools.partial(xla.convolve, spec),
    )
    return epilogue.finish(spec, sums, None, slope, x.dtype)


_conv2d = dispatch.operator("conv2d", _compute)
_conv3d = dispatch.operator("conv3d", _compute)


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
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """3-D convolution (a cross-correlation, as in every framework), with bias and activation.

    Sums are computed in float32 or wider, and rounded once.

    Args:
      x: `(N, D, H, W, in)`.
      weight: `(kd, kh, kw, in/groups, out)`, of `x`'s type.
      bias: `(out,)`, of any float type.
      stride: an int, or one for each axis.
      padding: an int; an int or a `(low, high)` pair for each axis, where negative values crop;
        `"VALID"`, `"SAME"` or `"SAME_LOWER"`.
      dilation: the distance between the kernel's taps.
      groups: the number of independent channel groups.
      activation: `None`, `"relu"`, `"relu6"` or `"leaky_relu"`, applied after the bias.
      negative_slope: the slope of `"leaky_relu"`.
      precision: as in `jax.lax`. `HIGHEST` also rules out Winograd's algorithm, which on CPU
        changes the rounding and lets a NaN or infinity reach neighbouring outputs.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(N, in, D, H, W)` and
        `weight` of `(out, in/groups, kd, kh, kw)`.

    Returns:
      An array with `out` channels, in `x`'s type and format.
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(3, x, weight, bias, options, data_format)
    return _conv3d(spec, x, weight, bias, arguments.scalar("negative_slope", negative_slope))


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
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """2-D convolution, with the arguments of `conv3d` less the depth axis."""
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(2, x, weight, bias, options, data_format)
    return _conv2d(spec, x, weight, bias, arguments.scalar("negative_slope", negative_slope))
