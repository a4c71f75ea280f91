"""What follows a convolution's sums: bias, activation, and the one rounding.

This is their only definition. On a CPU the kernels read it from its jaxpr, as their epilogue.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, arrays
from jaxkernels._src.expr import fusing
from jaxkernels._src.ops.conv.spec import ConvSpec


def result_type(spec: ConvSpec, dtype: Any) -> Any:
    """That of `finish`, for an image of `dtype`."""
    return arguments.accumulation_dtype(dtype) if spec.activation == "function" else dtype


def activate(spec: ConvSpec, sums: jax.Array, negative_slope: Any) -> jax.Array:
    if spec.activation == "relu":
        sums = jax.nn.relu(sums)
    elif spec.activation == "relu6":
        sums = jax.nn.relu6(sums)
    elif spec.activation == "leaky_relu":
        sums = jax.nn.leaky_relu(sums, jnp.asarray(negative_slope, sums.dtype))
    return sums


def finish(
    spec: ConvSpec,
    sums: jax.Array,
    bias: jax.Array | None,
    negative_slope: Any,
    dtype: Any,
    channel_axis: int = -1,
) -> jax.Array:
    """Turns wide `sums` into the result for an image of `dtype`."""
    if bias is not None:
        sums += arrays.along(bias.astype(sums.dtype), channel_axis, sums.ndim)
    return activate(spec, sums, negative_slope).astype(result_type(spec, dtype))


def fused(
    spec: ConvSpec,
    kernel: Callable[[Any], jax.Array],
    bias: jax.Array | None,
    negative_slope: Any,
    dtype: Any,
) -> jax.Array:
    """`finish` of the sums that `kernel(their_dtype)` gives, inside that kernel."""
    if bias is None and spec.activation is None:
        return kernel(dtype)
    wide = arguments.accumulation_dtype(dtype)
    return fusing.call(
        lambda: finish(spec, kernel(wide), bias, negative_slope, dtype, spec.channel_axis)
    )


def with_function(activation: Any, x: arguments.Array, call: Callable[[], jax.Array]) -> jax.Array:
    """`call()`, and then `activation` if that is a function.

    It is traced at every call, outside the operator's `jit`, so it may close over any value.
    """
    if not callable(activation):
        return call()

    def activated() -> jax.Array:
        sums = call()
        y = activation(sums)
        if getattr(y, "shape", None) != sums.shape:
            raise ValueError(
                f"activation must be elementwise, but for an array of shape {sums.shape} it "
                f"returned {getattr(y, 'shape', y)!r}"
            )
        return jnp.asarray(y, arguments.array_type("x", x))

    return fusing.call(activated)
