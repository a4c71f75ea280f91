"""Deformable convolution."""

from __future__ import annotations

import functools
from typing import Literal

import jax

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, DataFormat, Float, Int, Ints, Precision
from jaxkernels._src.native import choice
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.conv import activations
from jaxkernels._src.ops.conv.spec import Activation, Options, cast_weight
from jaxkernels._src.ops.deform_conv import spec as specs
from jaxkernels._src.ops.deform_conv import xla
from jaxkernels._src.ops.deform_conv.native import operation
from jaxkernels._src.pallas import backends
from jaxkernels._src.windows import Padding


def _compute(
    static: tuple[specs.DeformSpec, str | None],
    x: jax.Array,
    offset: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    mask: jax.Array | None,
    slope: jax.Array,
) -> jax.Array:
    spec, implementation = static
    convolve = functools.partial(
        _convolve, spec, implementation, cast_weight(x, weight), bias, slope
    )
    fields = [offset] if mask is None else [offset, mask]
    return batch_axes.as_one(convolve, len(spec.conv.axes) + 1, x, fields)


def _convolve(
    spec: specs.DeformSpec,
    implementation: str | None,
    weight: jax.Array,
    bias: jax.Array | None,
    slope: jax.Array,
    x: jax.Array,
    fields: list[jax.Array],
) -> jax.Array:
    name = f"deform_conv{len(spec.conv.axes)}d"
    if backends.is_pallas(implementation):
        from jaxkernels._src.ops.deform_conv.gpu import backend as gpu
        from jaxkernels._src.ops.deform_conv.tpu import backend as tpu

        modules = {"gpu": gpu, "tpu": tpu}
        arrays = bias, slope, *xla.operands(spec, x, weight, fields)
        y = backends.run(name, implementation, modules, xla.channels_last, spec, *arrays)
        return formats.from_channels_last(y, spec.conv.channels_first)
    refusal = instructions.precision_refusal(spec.conv.precision) or choice.array_refusal(x, fields)
    implementation = choice.settle(name, implementation, refusal)
    portable = functools.partial(xla.run, spec)
    if implementation == "xla":
        return portable(x, weight, fields, bias, slope)
    native = functools.partial(operation.run, name, implementation, spec)
    return choice.on_cpu(
        implementation, x, weight, fields, bias, slope, cpu=native, default=portable
    )


_deform_conv2d = dispatch.operator("deform_conv2d", _compute)
_deform_conv3d = dispatch.operator("deform_conv3d", _compute)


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
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu", "interpret_tpu"]
    | None = None,
) -> jax.Array:
    """2-D deformable convolution: v1 (Dai et al., 2017), or with a mask v2 (Zhu et al., 2019).

    It is `conv2d`, except that at each output pixel `p`, each tap `k` samples `x` bilinearly at its
    usual position plus an offset, with zeros outside the image, as in torchvision:

        y[p] = bias + sum over k of
            mask[p, k] * x(p * stride - padding + k * dilation + offset[p, k]) @ weight[k]

    At a whole coordinate, an offset's gradient is the difference to the right. A NaN offset samples
    NaN, and an infinite or huge one 0; both get gradient 0. Padding only places the taps: an offset
    can reach what negative padding crops. `jaxkernels.nnx.DeformConv` is the layer that predicts
    its offsets.

    Args:
      x: `(..., H, W, in)`, with any number of batch axes.
      offset: `(..., out_h, out_w, G * kh * kw * 2)`, in pixels, of any float dtype. Channels run
        `[offset group][kernel row][kernel column][dy, dx]`. The number of offset groups `G`
        follows from this shape; it divides `in` and is independent of `groups`.
      weight: `(kh, kw, in/groups, out)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      mask: `(..., out_h, out_w, G * kh * kw)`, of any float dtype: a factor for each sample.
      stride: the distance between windows, as in `conv2d`.
      padding: what is added around `x`, as in `conv2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x`, `offset` and `mask` with
        channels ahead of the height, and `weight` of `(out, in/groups, kh, kw)`.
      implementation: as in `conv2d`; also `"pallas"` for the GPU or TPU kernel, and
        `"interpret_gpu"` or `"interpret_tpu"` for that kernel in an interpreter.

    Returns:
      `(..., out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Raises:
      NotImplementedError: if the `implementation` that is named cannot run this call.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image = jnp.array([[[2.0], [4.0], [8.0]]])
      >>> half_right = jnp.broadcast_to(jnp.array([0.0, 0.5]), (1, 3, 2))
      >>> jk.deform_conv2d(image, half_right, jnp.ones((1, 1, 1, 1))).ravel().tolist()
      [3.0, 6.0, 4.0]
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(2, x, offset, weight, bias, mask, options, data_format)
    slope = arguments.scalar("negative_slope", negative_slope)
    backend = dispatch.parse_implementation("deform_conv2d", implementation, "native", "pallas")
    run = functools.partial(_deform_conv2d, (spec, backend), x, offset, weight, bias, mask, slope)
    return activations.with_function(activation, x, run)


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
    precision: Precision = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """3-D deformable convolution, with an optional mask.

    It is `deform_conv2d` with a depth axis ahead of the height, so sampling is trilinear.

    Args:
      x: `(..., D, H, W, in)`, with any number of batch axes.
      offset: `(..., out_d, out_h, out_w, G * kd * kh * kw * 3)`, in voxels, of any float dtype.
        Channels run `[offset group][kernel depth][kernel row][kernel column][dz, dy, dx]`.
      weight: `(kd, kh, kw, in/groups, out)`, of any float dtype. It is cast to `x`'s.
      bias: `(out,)`, of any float dtype.
      mask: `(..., out_d, out_h, out_w, G * kd * kh * kw)`: a factor for each sample.
      stride: the distance between windows, as in `conv2d`.
      padding: what is added around `x`, as in `conv2d`.
      dilation: the distance between the kernel's taps, as in `conv2d`.
      groups: the number of independent channel groups, as in `conv2d`.
      activation: applied after the bias, as in `conv2d`.
      negative_slope: the slope of `"leaky_relu"`, as in `conv2d`.
      precision: the precision of the products, as in `conv2d`.
      data_format: `"channels_last"`, or `"channels_first"` for `x`, `offset` and `mask` with
        channels ahead of the depth, and `weight` of `(out, in/groups, kd, kh, kw)`.
      implementation: `"native"`, `"xla"` or `None`, as in `conv2d`.

    Returns:
      `(..., out_d, out_h, out_w, out)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> volume = jnp.array([2.0, 4.0]).reshape(2, 1, 1, 1)
      >>> half_deeper = jnp.broadcast_to(jnp.array([0.5, 0.0, 0.0]), (2, 1, 1, 3))
      >>> jk.deform_conv3d(volume, half_deeper, jnp.ones((1, 1, 1, 1, 1))).ravel().tolist()
      [3.0, 2.0]
    """
    options = Options(stride, padding, dilation, groups, activation, precision)
    spec = specs.parse(3, x, offset, weight, bias, mask, options, data_format)
    slope = arguments.scalar("negative_slope", negative_slope)
    backend = dispatch.parse_implementation("deform_conv3d", implementation, "native")
    run = functools.partial(_deform_conv3d, (spec, backend), x, offset, weight, bias, mask, slope)
    return activations.with_function(activation, x, run)
