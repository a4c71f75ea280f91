"""The derivative of a maximum: each output follows its winner, the first of its largest inputs.

A winner is an int32 position, flat within one image's spatial axes. NaN counts as the largest.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, separable

# The winner of an empty window. It is later than every position, so `minimum` passes over it.
NONE = np.int32(arguments.MAX_IMAGE_ELEMENTS)

Binary = Callable[[jax.Array, jax.Array], jax.Array]


def lowest(dtype: Any) -> Any:
    """The identity of a maximum."""
    floating = jnp.issubdtype(dtype, jnp.floating)
    return np.array(-np.inf if floating else jnp.iinfo(dtype).min, dtype)


def positions(shape: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """The flat position of every element, shaped to broadcast against an array of `shape`."""
    extents = [extent if axis in axes else 1 for axis, extent in enumerate(shape)]
    return jnp.arange(math.prod(extents), dtype=jnp.int32).reshape(extents)


def candidates(values: jax.Array, maxima: jax.Array, places: jax.Array) -> jax.Array:
    """`places` where `values` attain `maxima`, and `NONE` elsewhere."""
    return jnp.where((values == maxima) | jnp.isnan(values), places, NONE)


def zero_empty(y: jax.Array, filled: dict[int, Any], fill: Any = 0) -> jax.Array:
    """Sets the outputs of empty windows; `filled[axis]` says which have a real element."""
    for axis, has_element in filled.items():
        if not has_element.all():
            y = jnp.where(separable.along(has_element, axis, y.ndim), y, fill)
    return y


def differentiable(
    x: jax.Array,
    axes: Sequence[int],
    maximum: Callable[[jax.Array], jax.Array],
    find: Binary,
    route: Binary | None = None,
) -> jax.Array:
    """`maximum(x)`, whose winners are `find(x, maxima)`.

    `route(g, winners)` adds each cotangent to its winner; by default with a scatter.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return maximum(x)
    function = jax.custom_jvp(maximum)

    @function.defjvp
    def _(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
        y = function(*primals)
        winners = find(lax.stop_gradient(primals[0]), lax.stop_gradient(y))
        return y, _tangent(tangents[0], winners, axes, route)

    return function(x)


def following(
    x: jax.Array, y: jax.Array, winners: jax.Array, axes: Sequence[int], route: Binary | None
) -> jax.Array:
    """`y`, which holds `x` at `winners` and 0 at `NONE`, with the derivative of that choice."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return y
    function = jax.custom_jvp(lambda x, y, winners: y)
    function.defjvp(lambda p, t: (function(*p), _tangent(t[0], p[2], axes, route)))
    result: jax.Array = function(x, y, winners)
    return result


def _tangent(
    dx: jax.Array, winners: jax.Array, axes: Sequence[int], route: Binary | None
) -> jax.Array:
    scatter = functools.partial(_scatter, axes=axes, shape=dx.shape)
    return autodiff.linear(functools.partial(follow, axes=axes), route or scatter, dx, winners)


def _flat(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    return lax.collapse(x, axes[0], axes[-1] + 1)


def follow(x: jax.Array, winners: jax.Array, axes: Sequence[int]) -> jax.Array:
    taken = jnp.take_along_axis(
        _flat(x, axes),
        _flat(winners, axes),
        axes[0],
        mode="fill",
        fill_value=0,
    )
    return taken.reshape(winners.shape)


def _scatter(
    g: jax.Array, winners: jax.Array, axes: Sequence[int], shape: Sequence[int]
) -> jax.Array:
    wide = g.astype(arguments.accumulator(g.dtype))
    _, pull = jax.vjp(lambda x: follow(x, winners, axes), jnp.zeros_like(wide, shape=shape))
    summed: jax.Array = pull(wide)[0]
    return summed.astype(g.dtype)
