"""Chooses the form of a convolution on CPU, where XLA's own 3-D one is 4 to 1000 times slower."""

import functools
import math

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, autodiff, blocks
from jaxkernels._src.conv import blocked, depthwise, xla
from jaxkernels._src.conv_spec import ConvSpec

# Up to this many multiplications, XLA's convolution runs in well under a millisecond and compiles
# several times faster.
_FEW_PRODUCTS = 1 << 20
# XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
_GROUPED_PENALTY = 16


def is_tiny(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> bool:
    products = blocks.known_batch(x) * math.prod(spec.outs) * weight.size
    return products * (_GROUPED_PENALTY if spec.groups > 1 else 1) <= _FEW_PRODUCTS


def convolve(
    spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array | None = None
) -> jax.Array:
    """The wide sums of a channels-last convolution. The bias joins them while they are in cache."""
    if is_tiny(spec, x, weight):
        return xla.convolve(spec, x, weight, bias)
    form = depthwise if spec.groups == spec.in_channels > 1 else blocked
    wide = arguments.accumulator(x.dtype)

    def backward(g: jax.Array, x: jax.Array, weight: jax.Array, _: jax.Array) -> list[jax.Array]:
        dx, d_weight = form.backward(spec, g, x, weight)
        return [dx.astype(x.dtype), d_weight, g.sum(tuple(range(g.ndim - 1)))]

    bias = jnp.zeros(spec.out_channels, wide) if bias is None else bias.astype(wide)
    forward = functools.partial(form.forward, spec)
    return autodiff.with_gradient(forward, backward, x, weight.astype(wide), bias)
