"""Transposed convolution."""

import functools

import jax
import jax.numpy as jnp

from jaxkernels._src import data_format as formats
from jaxkernels._src import dispatch, epilogue
from jaxkernels._src.arguments import Array, Int, Ints, Precision
from jaxkernels._src.conv import transposed
from jaxkernels._src.conv import transposed_spec as specs
from jaxkernels._src.conv_spec import ConvSpec, Options
from jaxkernels._src.windows import Padding


def _compute(spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    sums = dispatch.by_platform(
        formats.to_channels_last(x, spec.channels_first),
        formats.weight_to_channels_last(weight, spec.channels_first),
        cpu=functools.partial(transposed.on_cpu, spec),
        default=functools.partial(transposed.portable, spec),
    )
    return epilogue.finish(spec, sums, bias, jnp.zeros(()), x.dtype)


_conv_transpose2d = dispatch.operator("conv_transpose2d", _compute)
_conv_transpose3d = dispatch.operator("conv_transpose3d", _compute)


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
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """The gradient, with respect to its input, of `conv2d` with this weight and padding.

    This is PyTorch's definition. An extent `n` becomes
    `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + output_padding`.

    Args:
      x: `(N, H, W, in)`.
      weight: `(kh, kw, out/groups, in)`, of `x`'s type.
      bias: `(out,)`, of any float type.
      padding: as in `conv2d`, so it crops the result. `"SAME"` and `"SAME_LOWER"` give
        `n * stride`.
      output_padding: extra outputs at the high end, fewer than the stride or the dilation.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(N, in, H, W)` and `weight`
        of `(in, out/groups, kh, kw)`.

    Returns:
      An array with `out` channels, in `x`'s type and format.
    """
    options = Options(stride, padding, dilation, groups, None, precision)
    spec = specs.parse(2, x, weight, bias, options, output_padding, data_format)
    return _conv_transpose2d(spec, x, weight, bias)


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
    precision: Precision = None,
    data_format: str = "channels_last",
) -> jax.Array:
    """3-D transposed convolution, with the arguments of `conv_transpose2d` and a depth axis."""
    options = Options(stride, padding, dilation, groups, None, precision)
    spec = specs.parse(3, x, weight, bias, options, output_padding, data_format)
    return _conv_transpose3d(spec, x, weight, bias)
