"""Convolution and transposed convolution."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
from jax.typing import DTypeLike

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src.arguments import Array, DataFormat, Float, Int, Ints, Precision
from jaxkernels._src.native import choice
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.conv import activations, drop_in, matrix_unit, primitives
from jaxkernels._src.ops.conv import spec as specs
from jaxkernels._src.ops.conv.spec import Activation, Boundary, ConvSpec, Options, cast_weight
from jaxkernels._src.windows import Padding


def _operator(name: str) -> Callable[..., jax.Array]:
    transposed = "transpose" in name

    def compute(
        static: tuple[ConvSpec, str | None], x: jax.Array, weight: jax.Array, *epilogue: Any
    ) -> jax.Array:
        spec, implementation = static
        refusal = instructions.precision_refusal(spec.precision) or choice.array_refusal(x)
        implementation = choice.settle(name, implementation, refusal)
        product = functools.partial(
            primitives.Product, name, implementation, spec, "input" if transposed else "output"
        )

        def on_cpu(x: jax.Array, weight: jax.Array, bias: Any, slope: Any) -> jax.Array:
            return activations.fused(
                spec, lambda dtype: product(dtype).run(x, weight), bias, slope, x.dtype
            )

        def convolve(x: jax.Array) -> jax.Array:
            default = functools.partial(matrix_unit.run, spec, transposed=transposed)
            arrays = x, cast_weight(x, weight), *epilogue
            return choice.on_cpu(implementation, *arrays, cpu=on_cpu, default=default)

        return batch_axes.as_one(convolve, len(spec.axes) + 1, x)

    jitted = dispatch.operator(name, compute)

    def call(
        spec: ConvSpec, activation: object, slope: object, implementation: object, *arrays: Any
    ) -> jax.Array:
        static = spec, dispatch.parse_implementation(name, implementation, "native")
        run = functools.partial(jitted, static, *arrays, arguments.scalar("negative_slope", slope))
        return activations.with_function(activation, arrays[0], run)

    return call


_conv1d, _conv_transpose1d = _operator("conv1d"), _operator("conv_transpose1d")
_conv2d, _conv_transpose2d = _operator("conv2d"), _operator("conv_transpose2d")
_conv3d, _conv_transpose3d = _operator("conv3d"), _operator("conv_transpose3d")


@arguments.unwrapping
def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: Boundary = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """3-D convolution of a volume or a video, then the bias, then the activation.

    It is `conv2d` with a depth axis ahead of the height. The kernel is not flipped.

    Args:
      x: `(..., D, H, W, in)`, with any number of batch axes.
      weight: `(kd, kh, kw, in/groups, out)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance between windows, as in `conv2d`.
      padding: as in `conv2d`. `(0, 1, 1)` pads the height and the width, but not the depth.
      boundary: what the padding reads, as in `conv2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(..., in, D, H, W)` and
        `weight` of `(out, in/groups, kd, kh, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_d, out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> volume = jnp.arange(12.0).reshape(3, 2, 2, 1)
      >>> jk.conv3d(volume, jnp.ones((2, 2, 2, 1, 1))).ravel().tolist()
      [28.0, 60.0]
    """
    options = Options(stride, padding, dilation, groups, activation, precision, boundary)
    spec = specs.parse(3, x, weight, bias, options, data_format)
    return _conv3d(spec, activation, negative_slope, implementation, x, weight, bias)


@arguments.unwrapping
def conv2d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: Boundary = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """2-D convolution, then the bias, then the activation.

    As in every deep learning framework, the kernel is not flipped. With one group, and `x` padded
    with zeros, the output before the activation is:

        y[i, j, o] = bias[o] + sum over a, b, c of
            x[i * stride + a * dilation, j * stride + b * dilation, c] * weight[a, b, c, o]

    An extent `n` becomes `(n + low + high - (kernel - 1) * dilation - 1) // stride + 1`. Sums are
    accumulated in float32 or wider.

    Args:
      x: `(..., H, W, in)`, with any number of batch axes.
      weight: `(kh, kw, in/groups, out)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance between windows: an int, or one for each axis.
      padding: an int; an int or a `(low, high)` pair for each axis, where negative values crop; or
        `"VALID"`, `"SAME"` or `"SAME_LOWER"`, as in `jax.lax`.
      boundary: what the padding reads: `"zeros"`, or `"border"`, `"reflection"` or `"wrap"`, which
        are `jnp.pad`'s `"edge"`, `"reflect"` and `"wrap"`.
      dilation: the distance between the kernel's taps: an int, or one for each axis.
      groups: splits the input and output channels into this many independent groups. With `in`
        groups the convolution is depthwise.
      activation: `None`, `"relu"`, `"relu6"`, `"leaky_relu"`, or any elementwise function, such as
        `jax.nn.silu`. It is applied before the sums are rounded, on CPU inside the kernel.
      negative_slope: the slope of `"leaky_relu"`. It may be traced.
      precision: as in `jax.lax`. On CPU, `"highest"` rules out Winograd's algorithm, whose rounding
        error is a few times that of a direct sum.
      data_format: `"channels_last"`, or `"channels_first"` for PyTorch's layout: `x` of
        `(..., in, H, W)` and `weight` of `(out, in/groups, kh, kw)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Raises:
      NotImplementedError: if the `implementation` that is named cannot run this call.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image = jnp.arange(6.0).reshape(2, 3, 1)
      >>> jk.conv2d(image, jnp.ones((2, 2, 1, 1)))[..., 0].tolist()
      [[8.0, 12.0]]
      >>> batch, weight = jnp.ones((4, 8, 8, 3)), jnp.ones((3, 3, 3, 16))
      >>> jk.conv2d(batch, weight, stride=2, padding="SAME", activation="relu").shape
      (4, 4, 4, 16)
    """
    options = Options(stride, padding, dilation, groups, activation, precision, boundary)
    spec = specs.parse(2, x, weight, bias, options, data_format)
    return _conv2d(spec, activation, negative_slope, implementation, x, weight, bias)


@arguments.unwrapping
def conv1d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    boundary: Boundary = "zeros",
    dilation: Ints = 1,
    groups: Int = 1,
    activation: Activation | None = None,
    negative_slope: Float = 0.01,
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """1-D convolution of a signal, then the bias, then the activation.

    It is `conv2d` with one spatial axis. The kernel is not flipped, unlike `jnp.convolve`'s.

    Args:
      x: `(..., W, in)`, with any number of batch axes.
      weight: `(kw, in/groups, out)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance between windows, as in `conv2d`.
      padding: as in `conv2d`. `[((kw - 1) * dilation, 0)]` makes the convolution causal.
      boundary: what the padding reads, as in `conv2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(..., in, W)` and `weight`
        of `(out, in/groups, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> signal = jnp.array([[1.0], [2.0], [4.0]])
      >>> jk.conv1d(signal, jnp.ones((2, 1, 1)), padding=[(1, 0)]).ravel().tolist()
      [1.0, 3.0, 6.0]
    """
    options = Options(stride, padding, dilation, groups, activation, precision, boundary)
    spec = specs.parse(1, x, weight, bias, options, data_format)
    return _conv1d(spec, activation, negative_slope, implementation, x, weight, bias)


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
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """2-D transposed convolution: the gradient of `conv2d` with respect to its input, plus a bias.

    This is PyTorch's definition. Each input pixel adds a scaled copy of the kernel to the output.
    With one group, and before the padding is cropped off:

        y[i * stride + a * dilation, j * stride + b * dilation, o] +=
            x[i, j, c] * weight[a, b, o, c]

    An extent `n` becomes
    `(n - 1) * stride + (kernel - 1) * dilation + 1 - low - high + output_padding`.

    The kernel of Flax's `ConvTranspose` is this `weight` only with `transpose_kernel=True`. With
    Flax's default, pass `jnp.flip(kernel, (0, 1)).swapaxes(-1, -2)`, and `"SAME"` for `"SAME"`.

    Args:
      x: `(..., H, W, in)`, with any number of batch axes.
      weight: `(kh, kw, out/groups, in)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance in the output between neighbouring inputs: an int, or one for each axis.
      padding: that of the `conv2d` being transposed, so it crops the result. `"SAME"` and
        `"SAME_LOWER"` give the extent `n * stride`.
      output_padding: extra outputs at the high end, fewer than the stride or the dilation.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for PyTorch's layout: `x` of
        `(..., in, H, W)` and `weight` of `(in, out/groups, kh, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image = jnp.array([[[1.0], [2.0]]])
      >>> jk.conv_transpose2d(image, jnp.ones((2, 2, 1, 1)), stride=2)[..., 0].tolist()
      [[1.0, 1.0, 2.0, 2.0], [1.0, 1.0, 2.0, 2.0]]
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse_transposed(2, x, weight, bias, options, output_padding, data_format)
    return _conv_transpose2d(spec, activation, negative_slope, implementation, x, weight, bias)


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
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """3-D transposed convolution: the gradient of `conv3d` with respect to its input, plus a bias.

    It is `conv_transpose2d` with a depth axis ahead of the height.

    Args:
      x: `(..., D, H, W, in)`, with any number of batch axes.
      weight: `(kd, kh, kw, out/groups, in)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance in the output between neighbouring inputs, as in `conv_transpose2d`.
      padding: what is cropped from the result, as in `conv_transpose2d`.
      output_padding: extra outputs at the high end, as in `conv_transpose2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(..., in, D, H, W)` and
        `weight` of `(in, out/groups, kd, kh, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_d, out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> volume, weight = jnp.ones((1, 2, 3, 4, 8)), jnp.ones((2, 2, 2, 5, 8))
      >>> jk.conv_transpose3d(volume, weight, stride=2).shape
      (1, 4, 6, 8, 5)
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse_transposed(3, x, weight, bias, options, output_padding, data_format)
    return _conv_transpose3d(spec, activation, negative_slope, implementation, x, weight, bias)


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
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """1-D transposed convolution: the gradient of `conv1d` with respect to its input, plus a bias.

    It is `conv_transpose2d` with one spatial axis.

    Args:
      x: `(..., W, in)`, with any number of batch axes.
      weight: `(kw, out/groups, in)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      stride: the distance in the output between neighbouring inputs, as in `conv_transpose2d`.
      padding: what is cropped from the result, as in `conv_transpose2d`.
      output_padding: extra outputs at the high end, as in `conv_transpose2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x` of `(..., in, W)` and `weight`
        of `(in, out/groups, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> signal, weight = jnp.array([[1.0], [2.0]]), jnp.array([[[1.0]], [[10.0]]])
      >>> jk.conv_transpose1d(signal, weight, stride=2).ravel().tolist()
      [1.0, 10.0, 2.0, 20.0]
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse_transposed(1, x, weight, bias, options, output_padding, data_format)
    return _conv_transpose1d(spec, activation, negative_slope, implementation, x, weight, bias)


@arguments.unwrapping
def conv_general_dilated(
    lhs: Array,
    rhs: Array,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: jax.lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Precision = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """A drop-in replacement for `jax.lax.conv_general_dilated` that is faster on CPU.

    It takes every call that `lax`'s takes, returns the same result up to rounding, and raises the
    same errors. Pass it as the `conv_general_dilated` argument of Flax's `nnx.Conv` or Linen's
    `Conv`.

    On CPU, a float32, bfloat16 or float16 call with 1 to 3 spatial axes runs as `conv2d` and its
    siblings do, or with `lhs_dilation` as their transposes do. These calls go to `lax` unchanged:
    any on a GPU or TPU, other dtypes and ranks, batch groups, a stride together with
    `lhs_dilation`, symbolic or empty shapes, a dot algorithm as `precision`, and arrays on a mesh
    with explicit axes.

    Args:
      lhs: the input, with a batch axis, a channel axis and `n` spatial axes.
      rhs: the weight, of the same rank and dtype.
      window_strides: `n` strides.
      padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, or `n` pairs of `(low, high)`.
      lhs_dilation: `n` distances between the input's elements, as in a transposed convolution.
      rhs_dilation: `n` distances between the kernel's taps.
      dimension_numbers: the order of the axes of `lhs`, `rhs` and the result, such as
        `("NHWC", "HWIO", "NHWC")`. As in `lax`, and unlike `conv2d`, the default is channels-first.
      feature_group_count: the number of independent channel groups.
      batch_group_count: the number of independent batch groups.
      precision: as in `lax`. On CPU, `"highest"` rules out Winograd's algorithm.
      preferred_element_type: the result's dtype. By default it is that of `lhs`.
      out_sharding: the result's sharding, on explicit mesh axes.

    Returns:
      The convolution, with its axes in the order that `dimension_numbers` gives.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image, weight = jnp.ones((1, 1, 2, 3)), jnp.ones((1, 1, 3, 3))
      >>> jk.conv_general_dilated(image, weight, (1, 1), "SAME")[0, 0].tolist()
      [[4.0, 6.0, 4.0], [4.0, 6.0, 4.0]]
    """
    return drop_in.run(
        lhs,
        rhs,
        window_strides,
        padding,
        lhs_dilation,
        rhs_dilation,
        dimension_numbers,
        feature_group_count,
        batch_group_count,
        precision,
        preferred_element_type,
        out_sharding,
    )
