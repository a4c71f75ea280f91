"""Activations. Narrow types are computed in float32 and rounded once."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.activation import spec, xla
from jaxkernels._src.arguments import Array, Float


def _widened(function: Callable[..., jax.Array], x: jax.Array, *parameters: jax.Array) -> jax.Array:
    wide = arguments.accumulator(x.dtype)
    return function(*(jnp.asarray(value, wide) for value in (x, *parameters))).astype(x.dtype)


_relu = dispatch.operator("relu", _widened)
_relu6 = dispatch.operator("relu6", _widened)
_leaky_relu = dispatch.operator("leaky_relu", _widened)
_sigmoid = dispatch.operator("sigmoid", _widened)
_tanh = dispatch.operator("tanh", _widened)
_swish = dispatch.operator("swish", _widened)
_exp = dispatch.operator("exp", _widened)


def relu(x: Array | float) -> jax.Array:
    """`max(x, 0)`. NaN propagates, and the derivative at 0 is 0."""
    return _relu(jax.nn.relu, spec.parse(x))


def relu6(x: Array | float, *, threshold: Float = 6.0) -> jax.Array:
    """`min(max(x, 0), threshold)`. The derivative is 0 at both kinks.

    `threshold` is a scalar, and may be traced and differentiated.
    """
    return _relu6(xla.relu6, spec.parse(x), arguments.scalar("threshold", threshold))


def leaky_relu(x: Array | float, *, negative_slope: Float = 0.01) -> jax.Array:
    """`x` where it is at least 0, else `negative_slope * x`. The derivative at 0 is 1.

    `negative_slope` is a scalar, and may be traced and differentiated.
    """
    slope = arguments.scalar("negative_slope", negative_slope)
    return _leaky_relu(xla.leaky_relu, spec.parse(x), slope)


def sigmoid(x: Array | float) -> jax.Array:
    """`1 / (1 + exp(-x))`, with a finite gradient everywhere."""
    return _sigmoid(jax.nn.sigmoid, spec.parse(x))


def tanh(x: Array | float) -> jax.Array:
    """The hyperbolic tangent."""
    return _tanh(jnp.tanh, spec.parse(x))


def swish(x: Array | float, *, beta: Float = 1.0) -> jax.Array:
    """`x * sigmoid(beta * x)`. At infinite `x`, value and gradient are their limits.

    `beta` is a scalar, and may be traced and differentiated.
    """
    return _swish(xla.swish, spec.parse(x), arguments.scalar("beta", beta))


def exp(x: Array | float) -> jax.Array:
    """`e ** x`."""
    return _exp(jnp.exp, spec.parse(x))
