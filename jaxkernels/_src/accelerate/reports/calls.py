"""Traces a call of the user's function without changing their objects."""

import contextlib
import functools
import types
from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Jaxpr

from jaxkernels._src.accelerate import libraries
from jaxkernels._src.graph import deferred, editing


def _as_pytree(fun: Any) -> Any:
    """With the model behind a method or a `partial` among its leaves."""
    if isinstance(fun, types.MethodType):
        return jax.tree_util.Partial(fun.__func__, fun.__self__)
    if type(fun) is functools.partial:
        return jax.tree_util.Partial(_apply, _as_pytree(fun.func), *fun.args, **fun.keywords)
    return fun


def _apply(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fun(*args, **kwargs)


def leaves(fun: Any, args: Any, kwargs: Any) -> list[Any]:
    return jax.tree.leaves((_as_pytree(fun), args, kwargs))


def trace(
    fun: Any, args: Any, kwargs: Any, rewrite: editing.Rewrite | None = None
) -> tuple[Jaxpr, list[Any]]:
    """The program of the call, as accelerated by any `rewrite`, and the arrays that it reads.

    The function gets copies of the pytrees. What it changes in them or assigns to Keras variables
    is among the program's results, since that may be all that a training step computes.
    """
    given, tree = jax.tree.flatten((_as_pytree(fun), args, kwargs))
    shapes = {i: leaf for i, leaf in enumerate(given) if isinstance(leaf, jax.ShapeDtypeStruct)}

    def call(arrays: dict[int, Any]) -> Any:
        copies = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(given)])
        keras = libraries.keras().Scope() if libraries.has_keras() else contextlib.nullcontext()
        with keras as scope:
            result = copies[0](*copies[1], **copies[2])
        assigned = [value for _, value in scope.updates.values()] if scope else []
        return jax.tree.leaves((result, copies, assigned))

    def whole(arrays: dict[int, Any]) -> Any:
        return deferred.call(rewrite, lambda: call(arrays)) if rewrite else call(arrays)

    jaxpr, constants, _ = editing.trace_results(whole, shapes)
    return jaxpr, constants
