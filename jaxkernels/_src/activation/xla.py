"""The activations on float32 or float64 values. One fused loop is the best form everywhere."""

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero


def relu6(x: jax.Array, threshold: jax.Array) -> jax.Array:
    # jnp.minimum would split the derivative at the threshold; jax.nn.relu6 has 0 there.
    y = jax.nn.relu(x)
    return jnp.where((y < threshold) | jnp.isnan(y), y, threshold)


def leaky_relu(x: jax.Array, negative_slope: jax.Array) -> jax.Array:
    # Zeroing the unused side keeps an infinite x out of the slope's gradient.
    return jnp.where(x >= 0, x, negative_slope * jnp.where(x >= 0, 0, x))


def _times(x: jax.Array, factor: jax.Array) -> jax.Array:
    """`x * factor`, where a factor of 0 wins over an infinite `x`, as it does in the limit."""
    return jnp.where((factor == 0) & jnp.isinf(x), 0, x) * factor


def _swish_terms(x: jax.Array, beta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """With `gate = sigmoid(beta * x)`: `x * gate`, `gate` and `x * gate * (1 - gate)`."""
    z = _times(x, beta)
    # exp(-|z|) is flushed to 0 before its product with x is, so x meets its root twice instead.
    root = jnp.exp(jnp.where(z < 0, z, -z) / 2)
    large = 1 / (1 + root * root)
    tail = _times(x, root) * root
    value = jnp.where(z < 0, tail, x) * large
    return value, jnp.where(z < 0, root * root, 1) * large, tail * large * large


@jax.custom_jvp
def swish(x: jax.Array, beta: jax.Array) -> jax.Array:
    return _swish_terms(x, beta)[0]


def _swish_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Autodiff multiplies a cotangent by x before the vanishing slope, which can overflow.
    x, beta = primals
    value, gate, slope = _swish_terms(x, beta)
    change = jnp.zeros_like(value)
    for tangent, derivative in zip(
        tangents, (gate + _times(slope, beta), _times(x, slope)), strict=True
    ):
        # beta's derivative may be infinite, and must not reach the result when beta is fixed.
        if not isinstance(tangent, SymbolicZero):
            change += tangent * derivative
    return value, change


swish.defjvp(_swish_jvp, symbolic_zeros=True)
