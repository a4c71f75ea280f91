"""Keeps a function's weights as they are now, whatever its caller later updates or donates."""

import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Gives a new copy of a value each time, around the same arrays.
Snapshot = Callable[[], Any]
# Through how many functions that call each other arrays are looked for.
_DEPTH = 4


def is_on_host(array: Any) -> bool:
    """Whether NumPy can view `array` without a copy."""
    if isinstance(array, jax.core.Tracer) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return False
    return not isinstance(array, jax.Array) or array.devices() == {jax.devices("cpu")[0]}


def _of_array(array: Any) -> Snapshot:
    if isinstance(array, np.ndarray):
        copy = array.copy()
    elif isinstance(array, jax.core.Tracer) or array.weak_type:
        copy = array
    elif is_on_host(array):
        # A view keeps the memory from being freed or donated, and costs none of its own.
        return functools.partial(_or_its_memory, array, np.asarray(array))
    else:
        with jax.core.eval_context():
            copy = jnp.copy(array)
    return lambda: copy


def _or_its_memory(array: jax.Array, view: Any) -> Any:
    with jax.core.eval_context():
        return jax.device_put(view) if array.is_deleted() else array


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _global_names(constant) if isinstance(constant, types.CodeType) else ()


def _of_function(function: types.FunctionType, depth: int) -> Snapshot | None:
    cells, scope = function.__closure__ or (), function.__globals__
    names = [name for name in set(_global_names(function.__code__)) if name in scope]
    # A function of another module has its weights passed in.
    names = [n for n in names if not callable(scope[n]) or _is_ours(scope[n], function)]
    of_cells = [
        _of(cell.cell_contents, depth) if cell != types.CellType() else None for cell in cells
    ]
    of_globals = {name: found for name in names if (found := _of(scope[name], depth))}
    of_defaults = _of(function.__defaults__, depth)
    if not (any(of_cells) or of_globals or of_defaults):
        return None

    def copy() -> types.FunctionType:
        own = scope | {name: value() for name, value in of_globals.items()} if of_globals else scope
        closure = [
            types.CellType(new()) if new else old for new, old in zip(of_cells, cells, strict=True)
        ]
        defaults = of_defaults() if of_defaults else function.__defaults__
        result = types.FunctionType(function.__code__, own, None, defaults, tuple(closure))
        result.__kwdefaults__ = function.__kwdefaults__
        return result

    return copy


def _is_ours(value: Any, caller: types.FunctionType) -> bool:
    return not isinstance(value, types.FunctionType) or value.__globals__ is caller.__globals__


def _has_mixed_keys(value: Any) -> bool:
    """JAX cannot sort them, so such a dictionary holds no weights."""
    return isinstance(value, dict) and len(set(map(type, value))) > 1


def _of(value: Any, depth: int) -> Snapshot | None:
    """`None` if `value` holds no array."""
    if isinstance(value, jax.Array | np.ndarray):
        is_gone = (
            isinstance(value, jax.Array)
            and not isinstance(value, jax.core.Tracer)
            and value.is_deleted()
        )
        return None if is_gone else _of_array(value)
    if isinstance(value, types.FunctionType):
        return _of_function(value, depth - 1) if depth else None
    if isinstance(value, types.MethodType):
        owner = _of(value.__self__, depth)
        return owner and (lambda: types.MethodType(value.__func__, owner()))
    if type(value) is functools.partial:
        parts = _of((value.func, value.args, value.keywords), depth)
        return parts and (lambda: _partial(*parts()))
    leaves, tree = jax.tree.flatten(value, _has_mixed_keys)
    found = [None if leaf is value else _of(leaf, depth) for leaf in leaves]
    if not any(found):
        return None
    others = [None if own else leaf for own, leaf in zip(found, leaves, strict=True)]
    return lambda: tree.unflatten(
        own() if own else leaf for own, leaf in zip(found, others, strict=True)
    )


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def bound(fun: Any, weights: tuple[Any, ...]) -> Snapshot:
    """`functools.partial(fun, *weights)`, with the arrays in `weights` and those that `fun` holds."""
    if hasattr(fun, "stateless_call"):
        # A Keras model is no pytree, but can be called with its variables' values.
        groups = fun.trainable_variables, fun.non_trainable_variables
        weights = (*([variable.value for variable in group] for group in groups), *weights)
        fun = functools.partial(_first_result, fun.stateless_call)
    with jax.core.eval_context():
        weights = jax.tree.map(lambda w: jnp.array(w) if isinstance(w, np.ndarray) else w, weights)
    whole = functools.partial(fun, *weights)
    return _of(whole, _DEPTH) or (lambda: whole)


def _first_result(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)[0]
