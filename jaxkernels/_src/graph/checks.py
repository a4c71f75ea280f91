"""Lets `checkify` and JAX's debug flags find faults through our primitives."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.extend.core import Jaxpr, Primitive

from jaxkernels._src.graph import editing

# JAX has no public way to give `checkify` a rule, and it skips a primitive that has none.
_RULES: dict[Primitive, Any] = vars(sys.modules[checkify.checkify.__module__]).get(
    "error_checks", {}
)


def _call(args: Sequence[Any], function: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    """The error and the results of `function(*arrays)`, in a rule that was given `args`."""
    (call,) = editing.opened(jax.make_jaxpr(jax.jit(function))(*arrays))[0].eqns
    return _RULES[call.primitive](*args[: len(args) - len(_arrays(args))], *arrays, **call.params)


def _arrays(args: Sequence[Any]) -> Sequence[Any]:
    """They follow the set of enabled checks. What precedes that differs between releases."""
    return args[1 + next(i for i, arg in enumerate(args) if isinstance(arg, frozenset | set)) :]


def check_program(primitive: Primitive) -> None:
    """Makes `checkify` take `primitive` as a call of its parameter `jaxpr`."""

    def rule(*args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
        return _call(args, functools.partial(editing.evaluate, jaxpr), _arrays(args))

    _RULES[primitive] = rule


def check_results(primitive: Primitive) -> None:
    """Makes `checkify` look for NaN in the results of `primitive`, as in those of `lax`."""

    def rule(*args: Any, **params: Any) -> Any:
        results = primitive.bind(*_arrays(args), **params)
        floats = [y for y in results if jnp.issubdtype(y.dtype, jnp.floating)]
        return _call(args, lambda *ys: [y + 0 for y in ys], floats)[0], results

    _RULES[primitive] = rule


def raise_for_debug_flags(name: str, results: Sequence[jax.Array]) -> None:
    config: Any = jax.config
    for is_on, word in ((config.jax_debug_nans, "nan"), (config.jax_debug_infs, "inf")):
        if is_on and any(getattr(jnp, f"is{word}")(result).any() for result in results):
            raise FloatingPointError(f"invalid value ({word}) encountered in {name}")
