"""What follows a convolution's sums: bias, activation, and the one rounding."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import data_format
from jaxkernels._src.conv_spec import ConvSpec


def add_bias(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
    return sums if bias is None else sums + jnp.broadcast_to(bias.astype(sums.dtype), sums.shape)


def finish(
    spec: ConvSpec, sums: jax.Array, bias: jax.Array | None, negative_slope: jax.Array, dtype: Any
) -> jax.Array:
    """Turns wide channels-last `sums` into the result, in the caller's type and format."""
    sums = add_bias(sums, bias)
    if spec.activation == "relu":
        sums = jax.nn.relu(sums)
    elif spec.activation == "relu6":
        sums = jax.nn.relu6(sums)
    elif spec.activation == "leaky_relu":
        sums = jax.nn.leaky_relu(sums, jnp.asarray(negative_slope, sums.dtype))
    return data_format.from_channels_last(sums.astype(dtype), spec.channels_first)
