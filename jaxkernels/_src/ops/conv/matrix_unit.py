"""Convolution on a GPU or TPU: the call of `lax` that a user would write, in the caller's format.

Half types reach the matrix unit as they are, which sums them in float32.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, arrays, autodiff, data_format, dispatch
from jaxkernels._src.ops.conv import activations, operands, xla
from jaxkernels._src.ops.conv.spec import ConvSpec

# From then on XLA also knows the weight's gradient of a transposed convolution as autodiff writes
# it, and its two gradients then share one padded copy of the cotangent.
RECOGNISES_ANY_GRADIENT = jax.__version_info__ >= (0, 12, 2)


def run(
    spec: ConvSpec,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    negative_slope: Any,
    *,
    transposed: bool,
) -> jax.Array:
    """The result. With `transposed`, `x` is like the convolution's output."""
    product = functools.partial(_transposed if transposed else _convolve, spec)

    def finished(form: Any, x: jax.Array, weight: jax.Array, *extras: Any) -> jax.Array:
        return _finish(spec, form(x, weight), *extras).astype(
            activations.result_type(spec, x.dtype)
        )

    as_lax = functools.partial(finished, product)
    rounded_once = functools.partial(finished, functools.partial(operands.with_wide_sums, product))
    has_epilogue = bias is not None or spec.activation is not None
    if x.dtype == arguments.accumulation_dtype(x.dtype) or not has_epilogue:
        return as_lax(x, weight, bias, negative_slope)
    # cuDNN gives its sums in the operands' type, so wide ones would cost a float32 convolution.
    on_gpu = as_lax if operands.may_round(spec.precision) else rounded_once
    return dispatch.by_platform(x, weight, bias, negative_slope, gpu=on_gpu, default=rounded_once)


def _finish(spec: ConvSpec, sums: jax.Array, bias: jax.Array | None, slope: Any) -> jax.Array:
    """Bias and activation. They stay in the type of `sums` where they can, for cuDNN to fuse."""
    wide = arguments.accumulation_dtype(sums.dtype)
    if spec.activation == "leaky_relu" or (bias is not None and bias.dtype != sums.dtype):
        sums = sums.astype(wide)
    if bias is not None:
        # Broadcast while wide, so that the bias's gradient is summed wide.
        bias = arrays.along(bias.astype(wide), spec.channel_axis, sums.ndim)
        sums += jnp.broadcast_to(bias, sums.shape).astype(sums.dtype)
    return activations.activate(spec, sums, slope)


def _evenly_padded(window: xla.Window, size: int, kernel: int) -> xla.Window:
    """Pads both ends alike if the outputs stay the same. cuDNN needs a copy for any other way."""
    even = window._replace(high=window.low)
    return even if even.out(size, kernel) == window.out(size, kernel) else window


def _convolve(spec: ConvSpec, x: jax.Array, weight: jax.Array, sum_type: Any = None) -> jax.Array:
    x, windows = xla.with_windows(spec, data_format.to_channels_last(x, spec.channels_first))
    windows = list(map(_evenly_padded, windows, x.shape[1:], spec.kernel))
    spatial = "DHW"[-len(windows) :]
    image = f"NC{spatial}" if spec.channels_first else f"N{spatial}C"
    return lax.conv_general_dilated(
        data_format.from_channels_last(x, spec.channels_first),
        weight,
        [w.stride for w in windows],
        [(w.low, w.high) for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        dimension_numbers=(image, f"OI{spatial}" if spec.channels_first else f"{spatial}IO", image),
        feature_group_count=spec.groups,
        precision=spec.precision,
        preferred_element_type=sum_type,
    )


def _transposed(spec: ConvSpec, x: jax.Array, weight: jax.Array, sum_type: Any = None) -> jax.Array:
    if sum_type is not None:
        return xla.sums(spec, x, weight, transposed=True)

    # XLA recognises a convolution's two gradients only as JAX writes them. Written in any other
    # way, they multiply the zeros between a strided input's pixels.
    def forward(x: jax.Array, weight: jax.Array) -> jax.Array:
        image = jnp.zeros_like(x, shape=spec.shape("input", x.shape[0]))
        y: jax.Array = jax.linear_transpose(lambda a: _convolve(spec, a, weight), image)(x)[0]
        return y

    def backward(g: jax.Array, x: jax.Array, weight: jax.Array) -> list[jax.Array]:
        d_x, pull = jax.vjp(functools.partial(_convolve, spec, g), weight)
        return [d_x, *pull(x)]

    if RECOGNISES_ANY_GRADIENT:
        return forward(x, weight)
    return autodiff.with_gradient(forward, backward, x, weight)
