"""Activations. Narrow types are computed in float32 and rounded once."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Float
from jaxkernels._src.ops.activation import spec, xla


def _widened(function: Callable[..., jax.Array], x: jax.Array, *parameters: jax.Array) -> jax.Array:
    wide = arguments.accumulation_dtype(x.dtype)
    return function(*(jnp.asarray(value, wide) for value in (x, *parameters))).astype(x.dtype)


def _smooth(function: Callable[..., jax.Array], x: jax.Array, *parameters: jax.Array) -> jax.Array:
    """`_widened`. A half type's backward pass starts again from `x`, to store no float32 array."""
    compute: Callable[..., jax.Array] = functools.partial(_widened, function)
    if x.dtype != arguments.accumulation_dtype(x.dtype):
        # Only `x` is behind a barrier, so the cotangent still fuses with what makes it.
        compute = jax.checkpoint(compute, prevent_cse=(True, *[False] * len(parameters)))
    return compute(x, *parameters)


_relu = dispatch.operator("relu", _widened)
_relu6 = dispatch.operator("relu6", _widened)
_leaky_relu = dispatch.operator("leaky_relu", _widened)
_sigmoid = dispatch.operator("sigmoid", _smooth)
_tanh = dispatch.operator("tanh", _smooth)
_swish = dispatch.operator("swish", _smooth)
_exp = dispatch.operator("exp", _smooth)


@arguments.unwrapping
def relu(x: Array | float) -> jax.Array:
    """The rectified linear unit, `max(x, 0)`.

    NaN propagates, and the derivative at 0 is 0.

    Args:
      x: a float array of any shape.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.relu(jnp.array([-2.0, 0.0, 3.0])).tolist()
      [0.0, 0.0, 3.0]
    """
    return _relu(jax.nn.relu, spec.parse(x))


@arguments.unwrapping
def relu6(x: Array | float, *, threshold: Float = 6.0) -> jax.Array:
    """The clipped rectified linear unit, `min(max(x, 0), threshold)`.

    NaN propagates, and the derivative is 0 at both kinks.

    Args:
      x: a float array of any shape.
      threshold: the largest output. It is a scalar, and may be traced and differentiated.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.relu6(jnp.array([-2.0, 3.0, 8.0])).tolist()
      [0.0, 3.0, 6.0]
    """
    return _relu6(xla.relu6, spec.parse(x), arguments.scalar("threshold", threshold))


@arguments.unwrapping
def leaky_relu(x: Array | float, *, negative_slope: Float = 0.01) -> jax.Array:
    """The leaky rectified linear unit: `x` where `x >= 0`, and `negative_slope * x` elsewhere.

    NaN propagates, and the derivative at 0 is 1.

    Args:
      x: a float array of any shape.
      negative_slope: the slope below 0. It is a scalar, and may be traced and differentiated.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.leaky_relu(jnp.array([-2.0, 3.0]), negative_slope=0.25).tolist()
      [-0.5, 3.0]
    """
    slope = arguments.scalar("negative_slope", negative_slope)
    return _leaky_relu(xla.leaky_relu, spec.parse(x), slope)


@arguments.unwrapping
def sigmoid(x: Array | float) -> jax.Array:
    """The logistic function, `1 / (1 + exp(-x))`.

    Its gradient is finite everywhere.

    Args:
      x: a float array of any shape.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> jk.sigmoid(jnp.array([-jnp.inf, 0.0, jnp.inf])).tolist()
      [0.0, 0.5, 1.0]
    """
    return _sigmoid(jax.nn.sigmoid, spec.parse(x))


@arguments.unwrapping
def tanh(x: Array | float) -> jax.Array:
    """The hyperbolic tangent, `(exp(x) - exp(-x)) / (exp(x) + exp(-x))`.

    Args:
      x: a float array of any shape.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> [round(y, 3) for y in jk.tanh(jnp.array([-1.0, 0.0, 1.0])).tolist()]
      [-0.762, 0.0, 0.762]
    """
    return _tanh(jnp.tanh, spec.parse(x))


@arguments.unwrapping
def swish(x: Array | float, *, beta: Float = 1.0) -> jax.Array:
    """Swish, `x * sigmoid(beta * x)`, which is SiLU at the default `beta`.

    From [Ramachandran et al., 2017](https://arxiv.org/abs/1710.05941).
    At an infinite `x`, the value and the gradient are their limits.

    Args:
      x: a float array of any shape.
      beta: the gate's steepness. It is a scalar, and may be traced and differentiated.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> [round(y, 3) for y in jk.swish(jnp.array([-1.0, 0.0, 1.0])).tolist()]
      [-0.269, 0.0, 0.731]
    """
    return _swish(xla.swish, spec.parse(x), arguments.scalar("beta", beta))


@arguments.unwrapping
def exp(x: Array | float) -> jax.Array:
    """The exponential function, `e ** x`.

    Args:
      x: a float array of any shape.

    Returns:
      An array of `x`'s shape and dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> [round(y, 3) for y in jk.exp(jnp.array([0.0, 1.0])).tolist()]
      [1.0, 2.718]
    """
    return _exp(jnp.exp, spec.parse(x))
