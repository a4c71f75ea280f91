"""The argmax of each window, which decides the derivative of its maximum.

It is the position of the first of the largest inputs: an int32, flat within one image's spatial
axes. NaN counts as the largest.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays, autodiff

# The argmax of an empty window. It is later than every position, so `minimum` passes over it.
NONE = np.int32(arguments.MAX_IMAGE_ELEMENTS)

_Pair = tuple[jax.Array, jax.Array]


def lowest(dtype: Any) -> Any:
    """The identity of a maximum."""
    floating = jnp.issubdtype(dtype, jnp.floating)
    return np.array(-np.inf if floating else jnp.iinfo(dtype).min, dtype)


def positions(shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """The flat position of every element, shaped to broadcast against an array of `shape`."""
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
    return jnp.arange(math.prod(extents), dtype=jnp.int32).reshape(extents)


def find(reduce: Callable[..., Any], x: jax.Array, axes: Sequence[int]) -> _Pair:
    """The maxima and the argmax, by `reduce(operands, identities, combine)`; no derivative."""

    def better(a: _Pair, b: _Pair) -> _Pair:
        tied = (a[0] == b[0]) | (jnp.isnan(a[0]) & jnp.isnan(b[0]))
        a_wins = jnp.where(tied, a[1] < b[1], (a[0] > b[0]) | jnp.isnan(a[0]))
        return lax.select(a_wins, a[0], b[0]), lax.select(a_wins, a[1], b[1])

    places = jnp.zeros_like(x, jnp.int32) + positions(x.shape, axes)
    y, found = reduce((lax.stop_gradient(x), places), (lowest(x.dtype), NONE), better)
    return y, found


def zero_empty(y: jax.Array, filled: dict[int, Any], fill: Any = 0) -> jax.Array:
    """Sets the outputs of empty windows; `filled[axis]` says which have a real element."""
    for axis, has_element in filled.items():
        if not has_element.all():
            y = jnp.where(arrays.along(has_element, axis, y.ndim), y, fill)
    return y


def following(
    follow: Callable[[jax.Array, jax.Array], jax.Array],
    x: jax.Array,
    y: jax.Array,
    found: jax.Array,
) -> jax.Array:
    """Returns `y`; its tangent is that of `x` at the argmax, `follow(dx, found)`."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return y
    function = autodiff.differentiated_as(lambda x, _, at: follow(x, at), lambda x, y, at: y)
    result: jax.Array = function(x, y, found)
    return result
