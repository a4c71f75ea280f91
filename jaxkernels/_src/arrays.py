"""Indexing and broadcasting along one axis of an array, and rounding it."""

from typing import Any

import jax
import jax.numpy as jnp


def take(x: jax.Array, axis: int, index: Any) -> jax.Array:
    """`x` indexed along `axis`, with indices that are known to be in range."""
    where = (slice(None),) * (axis % x.ndim) + (index,)
    return x.at[where].get(mode="promise_in_bounds", wrap_negative_indices=False)


def along(values: Any, axis: int, ndim: int) -> Any:
    """A vector, shaped to broadcast along `axis` of an `ndim`-axis array."""
    return values.reshape([-1 if i == axis % ndim else 1 for i in range(ndim)])


def rounded(x: jax.Array, dtype: Any) -> jax.Array:
    """Floats as the nearest values of `dtype`. Halves go to the even one."""
    if jnp.issubdtype(dtype, jnp.integer):
        x = jnp.round(x).clip(jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return x.astype(dtype)
