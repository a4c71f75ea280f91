"""Int32 index arithmetic and loops inside kernels."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_Carry = TypeVar("_Carry")


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()


def blocks(total: int, size: int) -> int:
    return -(-total // size)


def split(index: Any, size: int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an index that is not negative, which spares the corrections for sign."""
    index = jnp.asarray(index, jnp.int32)
    quotient = lax.div(index, np.int32(size))
    return quotient, index - quotient * size


def floor(value: jax.Array) -> jax.Array:
    """As int32, for a value that fits. Mosaic GPU cannot lower `lax.floor`."""
    whole = value.astype(jnp.int32)
    return jnp.where(whole.astype(value.dtype) > value, whole - 1, whole)


def within(index: jax.Array, size: int) -> jax.Array:
    return (index >= 0) & (index < size)


def fold(
    count: Any, step: Callable[[Any, _Carry], _Carry], carry: _Carry, *, unroll: bool = False
) -> _Carry:
    """`carry = step(i, carry)` for each `i` below `count`."""
    if not isinstance(count, int):
        carry = lax.fori_loop(np.int32(0), count, step, carry)
        return carry
    if count > 1 and not unroll:
        return fold(np.int32(count), step, carry)
    for i in range(count):
        carry = step(jnp.int32(i), carry)
    return carry
