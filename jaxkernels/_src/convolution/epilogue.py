"""What follows a convolution's sums: bias, activation, and the one rounding."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, autodiff, data_format
from jaxkernels._src.convolution.spec import ConvSpec

_T = TypeVar("_T")


def activate(spec: ConvSpec, sums: jax.Array, negative_slope: Any) -> jax.Array:
    if spec.activation == "relu":
        sums = jax.nn.relu(sums)
    elif spec.activation == "relu6":
        sums = jax.nn.relu6(sums)
    elif spec.activation == "leaky_relu":
        sums = jax.nn.leaky_relu(sums, jnp.asarray(negative_slope, sums.dtype))
    return sums


def finish(
    spec: ConvSpec, sums: jax.Array, bias: jax.Array | None, negative_slope: Any, dtype: Any
) -> jax.Array:
    """Turns wide channels-last `sums` into the result, in the caller's type and format."""
    if bias is not None:
        sums += jnp.broadcast_to(bias.astype(sums.dtype), sums.shape)
    result = activate(spec, sums, negative_slope).astype(dtype)
    return data_format.from_channels_last(result, spec.channels_first)


def fuse(
    spec: ConvSpec,
    kernel: Callable[..., jax.Array],
    operands: Sequence[jax.Array],
    bias: jax.Array | None,
    negative_slope: jax.Array,
) -> jax.Array:
    """Runs `kernel(spec, dtype, *operands, *extras)`, which applies the epilogue itself.

    `unpack` reads the extras. The kernel needs a derivative only where `spec` has no activation.
    """
    dtype, wide = operands[0].dtype, arguments.accumulation_dtype(operands[0].dtype)
    operands = [*operands, *([] if bias is None else [bias.astype(wide)])]
    if spec.activation is None:
        return kernel(spec, dtype, *operands)

    def fused(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        return kernel(spec, dtype, *operands, *[slope] * (spec.activation == "leaky_relu"))

    # The activation's derivative depends on the sums, which a rounded result no longer tells.
    def staged(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        sums = kernel(dataclasses.replace(spec, activation=None), wide, *operands)
        return activate(spec, sums, slope).astype(dtype)

    function = autodiff.differentiated_as(staged, fused, keep_value=False)
    result: jax.Array = function(negative_slope.astype(wide), *operands)
    return result


def pack(spec: ConvSpec, bias: jax.Array | None, slope: Any, dtype: Any) -> list[jax.Array]:
    """The bias if there is one, then the negative slope if the activation has one, in `dtype`."""
    extras = bias, slope if spec.activation == "leaky_relu" else None
    return [jnp.asarray(extra, dtype) for extra in extras if extra is not None]


def unpack(spec: ConvSpec, extras: Sequence[_T]) -> tuple[_T | None, _T | None]:
    """The inverse of `pack`: the bias and the negative slope, with `None` for a missing one."""
    slope = extras[-1] if spec.activation == "leaky_relu" else None
    return extras[0] if len(extras) > (slope is not None) else None, slope
