"""Sums whose number of terms is traced, with derivatives of every order in both modes.

JAX cannot transpose a `while_loop`. But a sum's jvp and vjp are sums with as many terms.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import autodiff
from jaxkernels._src.autodiff import Arrays

Add = Callable[..., Arrays]


def counted_sum(add: Add, count: int | jax.Array, sums: Arrays, *args: jax.Array) -> Arrays:
    """Repeats `sums = add(i, sums, *args)` for `i` below `count`.

    `add` adds a term that does not depend on `sums`, and closes over no traced value.
    """

    def loop(count: Any, sums: Arrays, args: Arrays) -> Arrays:
        count = jnp.asarray(count, jnp.int32) if isinstance(count, jax.Array) else np.int32(count)
        result: Arrays = lax.fori_loop(
            np.int32(0), count, lambda i, sums: list(add(i, sums, *args)), list(sums)
        )
        return result

    if isinstance(count, int):
        return add(np.int32(0), sums, *args) if count == 1 else loop(count, sums, args)

    types = [(total.shape, total.dtype) for total in sums]
    moving = [i for i, arg in enumerate(args) if jnp.issubdtype(arg.dtype, jnp.floating)]

    def zeros(like: jax.Array) -> Arrays:
        return [jnp.zeros_like(like, dtype, shape) for shape, dtype in types]

    def term(i: jax.Array, args: Arrays, *values: jax.Array) -> Arrays:
        moved = dict(zip(moving, values, strict=True))
        return list(add(i, zeros(args[0]), *(moved.get(j, arg) for j, arg in enumerate(args))))

    def derivative(forward: bool, fixed: Arrays, linear: Arrays) -> Arrays:
        count, *args = fixed
        known = len(args)

        def add_derivative(i: jax.Array, sums: Arrays, *both: jax.Array) -> Arrays:
            function, at = functools.partial(term, i, both[:known]), [both[j] for j in moving]
            if forward:
                terms = jax.jvp(function, at, list(both[known:]))[1]
            else:
                terms = jax.vjp(function, *at)[1](list(both[known:]))
            return [total + term for total, term in zip(sums, terms, strict=True)]

        start = zeros(args[0]) if forward else [jnp.zeros_like(args[j]) for j in moving]
        return counted_sum(add_derivative, count, start, *args, *linear)

    function = jax.custom_jvp(loop)

    @function.defjvp
    def jvp(primals: Any, tangents: Any) -> tuple[Arrays, Arrays]:
        (count, _, args), (_, d_sums, d_args) = primals, tangents
        push, pull = (functools.partial(derivative, forward) for forward in (True, False))
        changes = autodiff.linear_map(push, pull, [count, *args], [d_args[i] for i in moving])
        return function(*primals), [a + b for a, b in zip(d_sums, changes, strict=True)]

    return function(count, list(sums), args)
