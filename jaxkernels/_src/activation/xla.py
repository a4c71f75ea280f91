"""The activations on float32 or float64 values. One fused loop is the best form everywhere."""

import jax
import jax.numpy as jnp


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


@jax.custom_jvp
def swish(x: jax.Array, beta: jax.Array) -> jax.Array:
    return _times(x, jax.nn.sigmoid(_times(x, beta)))


@swish.defjvp
def _swish_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # Autodiff multiplies a cotangent by x before the vanishing slope, which can overflow.
    x, beta = primals
    gate = jax.nn.sigmoid(_times(x, beta))
    slope = _times(x, gate * (1 - gate))
    change = tangents[0] * (gate + _times(slope, beta)) + tangents[1] * _times(x, slope)
    return _times(x, gate), change
