"""Maxima over tap tables: adaptive windows everywhere, and sliding windows on CPU."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, dispatch, fusion, separable
from jaxkernels._src.pool import winners
from jaxkernels._src.separable import Tables, Tap

# Up to this many windows over one input, looking each of them up beats a scalar scatter.
_MAX_COVERING_WINDOWS = 27


def maximum(x: jax.Array, tables: Tables) -> jax.Array:
    """The largest of each output's taps. `tables` holds every spatial axis."""
    return winners.differentiable(x, sorted(tables), *_kernels(tables, x.shape))


def maximum_with_winners(x: jax.Array, tables: Tables) -> tuple[jax.Array, jax.Array]:
    """`maximum`, and where each output lies in `x`."""
    reduce, find, route = _kernels(tables, x.shape)
    fixed = lax.stop_gradient(x)
    y = reduce(fixed)
    found = find(fixed, y)
    return winners.following(x, y, found, sorted(tables), route), found


def _kernels(
    tables: Tables, shape: tuple[int, ...]
) -> tuple[dispatch.Kernel, winners.Binary, winners.Binary | None]:
    """The arguments of `winners.differentiable`."""
    axes = sorted(tables)
    *inner, last = separable.passes(tables, shape)
    filled = {axis: taps.weight.any(axis=1) for axis, taps in tables.items()}

    def reduce(x: jax.Array) -> jax.Array:
        for group in inner:
            x = fusion.isolated_on_cpu(functools.partial(_maxima, group), x)
        return fusion.isolated_on_cpu(lambda x: winners.zero_empty(_maxima(last, x), filled), x)

    def find(x: jax.Array, y: jax.Array) -> jax.Array:
        def one_pass(group: Tables, x: jax.Array, y: jax.Array, *found: jax.Array) -> jax.Array:
            places = found[0] if found else winners.positions(shape, axes)
            # The first of equal elements has the smallest position, in whatever order axes go.
            return separable.fold(
                group,
                lambda tap: winners.candidates(tap.read(x), y, tap.read(places)),
                jnp.minimum,
                winners.NONE,
            )

        found: list[jax.Array] = []
        for group in inner:
            maxima = fusion.isolated_on_cpu(functools.partial(_maxima, group), x)
            found = [fusion.isolated_on_cpu(functools.partial(one_pass, group), x, maxima, *found)]
            x = maxima
        result = fusion.isolated_on_cpu(functools.partial(one_pass, last), x, y, *found)
        return winners.zero_empty(result, filled, winners.NONE)

    def route(g: jax.Array, found: jax.Array) -> jax.Array:
        wide = arguments.accumulator(g.dtype)

        def share(tap: Tap) -> jax.Array:
            won = tap.read(found) == winners.positions(shape, axes)
            return tap.weigh(jnp.where(won, tap.read(g).astype(wide), 0))

        covering = {axis: taps.transposed for axis, taps in tables.items()}
        return separable.fold(covering, share, jnp.add, 0).astype(g.dtype)

    few = math.prod(taps.most_readers for taps in tables.values()) <= _MAX_COVERING_WINDOWS
    look_up = functools.partial(fusion.isolated_on_cpu, route)
    return reduce, find, look_up if few else None


def _maxima(tables: Tables, x: jax.Array) -> jax.Array:
    # In bfloat16 itself, XLA would round after every comparison.
    wide = jnp.dtype(jnp.float32) if x.dtype == jnp.bfloat16 else x.dtype
    y = separable.fold(tables, lambda t: t.read(x).astype(wide), jnp.maximum, winners.lowest(wide))
    return y.astype(x.dtype)
