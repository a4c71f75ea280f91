"""Derivatives for kernels that JAX cannot look into, from a twin that computes the same."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxkernels._src import autodiff

Function = Callable[..., Any]


def differentiated_as(twin: Function, kernel: Function, *, keep_value: bool = True) -> Function:
    """`kernel`, with `twin`'s derivatives. Without `keep_value`, the value beside them too."""
    function = jax.custom_jvp(kernel)

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        value, change = jax.jvp(
            lambda moved: twin(*(dict(enumerate(primals)) | moved).values()),
            [{i: primals[i] for i in moving}],
            [moving],
        )
        return function(*primals) if keep_value else value, change

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def with_gradient(
    twin: Function, forward: Function, backward: Function, *args: jax.Array
) -> jax.Array:
    """`autodiff.with_gradient` for two kernels; forward mode and higher orders use `twin`."""

    def twin_backward(g: jax.Array, *args: jax.Array) -> list[jax.Array]:
        return list(jax.vjp(twin, *args)[1](g))

    return autodiff.with_gradient(
        differentiated_as(twin, forward), differentiated_as(twin_backward, backward), *args
    )
