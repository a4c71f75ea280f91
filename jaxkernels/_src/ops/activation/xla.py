"""The activations on float32 or float64 values. One fused loop is the best form everywhere."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

_FAR = 80


@jax.custom_jvp
def relu6(x: jax.Array, threshold: jax.Array) -> jax.Array:
    # Selects are cheaper than `maximum` and `minimum`, which test both operands for NaN.
    y = jnp.where(x <= 0, 0, x)
    return jnp.where((y >= threshold) | jnp.isnan(threshold), threshold, y)


@functools.partial(jax.checkpoint, prevent_cse=False)
def _masked(mask: jax.Array, tangent: jax.Array) -> jax.Array:
    """Without the checkpoint, a backward pass outside `jit` would keep a whole array of zeros."""
    return jnp.where(mask, tangent, 0)


def _relu6_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # One mask for each argument is all that a backward pass keeps. The slope at a kink is 0.
    value, (x, threshold) = relu6(*primals), primals
    masks = (x > 0) & (x < threshold), jnp.maximum(x, 0) >= threshold
    pairs = zip(masks, tangents, strict=True)
    changes = [_masked(mask, t) for mask, t in pairs if not isinstance(t, SymbolicZero)]
    return value, functools.reduce(jnp.add, changes)


relu6.defjvp(_relu6_jvp, symbolic_zeros=True)


def leaky_relu(x: jax.Array, negative_slope: jax.Array) -> jax.Array:
    # Zeroing the unused side keeps an infinite x out of the slope's gradient.
    return jnp.where(x >= 0, x, negative_slope * jnp.where(x >= 0, 0, x))


def _finite(x: jax.Array) -> jax.Array:
    """The largest float for an infinity, so that a factor of 0 wins, as it does in the limit."""
    largest = jnp.finfo(x.dtype).max
    # In this order, each select becomes one instruction on x86.
    x = jnp.where(x > largest, largest, x)
    return jnp.where(x < -largest, -largest, x)


@jax.custom_jvp
def swish(x: jax.Array, beta: jax.Array) -> jax.Array:
    z = _finite(x) * beta
    # exp(-z) overflows before the quotient underflows, so far out both sides are scaled down.
    far = z < -_FAR
    scale = jnp.where(far, math.exp(-_FAR), jnp.ones_like(z))
    shift = jnp.where(far, -_FAR, jnp.zeros_like(z))
    return jnp.where(far, _finite(x), x) * scale / (scale + jnp.exp(shift - z))


def _swish_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Autodiff multiplies a cotangent by x before the vanishing slope, which can overflow.
    value, (x, beta) = swish(*primals), primals
    # This shares no step with the value: XLA's CPU compiler would write that step to memory.
    x = jnp.clip(x, jnp.finfo(x.dtype).min, jnp.finfo(x.dtype).max)
    small = jnp.exp(jnp.where(x * beta < 0, x * beta, -(x * beta)))
    large = 1 / (1 + small)
    gate, slope = jnp.where(x * beta < 0, small, 1) * large, x * small * large * large
    pairs = zip(tangents, (gate + slope * beta, x * slope), strict=True)
    # beta's derivative may be infinite, and must not reach the result when beta is fixed.
    changes = [t * derivative for t, derivative in pairs if not isinstance(t, SymbolicZero)]
    return value, functools.reduce(jnp.add, changes)


swish.defjvp(_swish_jvp, symbolic_zeros=True)
