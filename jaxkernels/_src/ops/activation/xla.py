"""The activations on float32 or float64 values. One fused loop is the best form everywhere."""

import math

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxkernels._src import autodiff

_FAR = 80


def _relu6_by_cases(x: jax.Array, threshold: jax.Array) -> jax.Array:
    # jnp.minimum would split the derivative at the threshold; jax.nn.relu6 has 0 there.
    y = jax.nn.relu(x)
    return jnp.where((y < threshold) | jnp.isnan(y), y, threshold)


relu6 = autodiff.differentiated_as(
    _relu6_by_cases, lambda x, threshold: jnp.minimum(jnp.maximum(x, 0), threshold)
)


def leaky_relu(x: jax.Array, negative_slope: jax.Array) -> jax.Array:
    # Zeroing the unused side keeps an infinite x out of the slope's gradient.
    return jnp.where(x >= 0, x, negative_slope * jnp.where(x >= 0, 0, x))


def _finite(x: jax.Array) -> jax.Array:
    """The largest float for an infinity, so that a factor of 0 wins, as it does in the limit."""
    largest = jnp.finfo(x.dtype).max
    return jnp.where(x > largest, largest, jnp.where(x < -largest, -largest, x))


@jax.custom_jvp
def swish(x: jax.Array, beta: jax.Array) -> jax.Array:
    z = _finite(x) * beta
    # exp(-z) overflows before the quotient underflows, so far out both sides are scaled down.
    far = z < -_FAR
    scale = jnp.where(far, math.exp(-_FAR), jnp.ones_like(z))
    return jnp.where(far, _finite(x), x) * scale / (scale + jnp.exp(jnp.where(far, -_FAR - z, -z)))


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
    change = jnp.zeros_like(value)
    for tangent, derivative in zip(tangents, (gate + slope * beta, x * slope), strict=True):
        # beta's derivative may be infinite, and must not reach the result when beta is fixed.
        if not isinstance(tangent, SymbolicZero):
            change += tangent * derivative
    return value, change


swish.defjvp(_swish_jvp, symbolic_zeros=True)
