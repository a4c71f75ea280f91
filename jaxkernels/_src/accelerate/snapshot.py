"""Keeps a function's weights as they are now, whatever its caller later updates or donates."""

import collections
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Gives a new copy of a value each time, around the same arrays.
Snapshot = Callable[[], Any]
# Through how many functions and plain objects, each holding the next, arrays are looked for.
_DEPTH = 8


def is_on_host(array: Any) -> bool:
    """Whether NumPy can view `array` without a copy."""
    if isinstance(array, jax.core.Tracer) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return False
    return not isinstance(array, jax.Array) or array.devices() == {jax.devices("cpu")[0]}


def _of_array(array: Any) -> Snapshot:
    if isinstance(array, np.ndarray):
        kept: Any = array.copy()
    elif isinstance(array, jax.core.Tracer) or jax.typeof(array).weak_type:
        kept = array
    elif is_on_host(array):
        # A view keeps the memory from being freed or donated, and costs none of its own.
        return functools.partial(_or_its_memory, array, np.asarray(array))
    else:
        with jax.core.eval_context():
            kept = jnp.copy(array)
    return lambda: kept


def _or_its_memory(array: jax.Array, view: Any) -> Any:
    with jax.core.eval_context():
        return jax.device_put(view) if array.is_deleted() else array


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _global_names(constant) if isinstance(constant, types.CodeType) else ()


def _is_ours(value: Any, caller: types.FunctionType) -> bool:
    return not isinstance(value, types.FunctionType) or value.__globals__ is caller.__globals__


def _is_plain(value: Any) -> bool:
    """Whether `value` is nothing but its attributes, so that a copy can stand in for it."""
    kind: Any = type(value)
    has_hooks = hasattr(kind, "__getattr__") or hasattr(kind, "__del__")
    is_python = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    if has_hooks or not is_python or not hasattr(value, "__dict__"):
        return False
    # A transformed function, such as that of `nnx.jit`, is known to its library by identity.
    return "__wrapped__" not in vars(value)


def _is_container(value: Any) -> bool:
    """Those that are not left to JAX, which sorts keys and cannot follow a cycle."""
    return type(value) in (list, dict, collections.defaultdict)


class _Search:
    """Finds the arrays that a value holds. Its snapshot is `None` if it holds none."""

    def __init__(self, *, converts_numpy: bool) -> None:
        self._converts_numpy = converts_numpy
        # By `id`, with the value itself so that its `id` is not used again.
        self._seen: dict[int, tuple[Any, Snapshot | None]] = {}
        # A Keras layer cannot be copied, but its variables can be given other values for a call.
        self.keras_variables: list[tuple[Any, Snapshot]] = []

    def of(self, value: Any, depth: int = _DEPTH) -> Snapshot | None:
        if id(value) not in self._seen and depth:
            self._seen[id(value)] = value, None
            self._seen[id(value)] = value, self._of_new(value, depth)
        return self._seen.get(id(value), (value, None))[1]

    def _of_new(self, value: Any, depth: int) -> Snapshot | None:
        if isinstance(value, np.ndarray) and self._converts_numpy:
            with jax.core.eval_context():
                return _of_array(jnp.array(value))
        if isinstance(value, jax.core.Tracer | np.ndarray):
            return _of_array(value)
        if isinstance(value, jax.Array):
            return None if value.is_deleted() else _of_array(value)
        if isinstance(value, types.FunctionType):
            return self._of_function(value, depth - 1)
        if isinstance(value, types.MethodType):
            return self._made(types.MethodType, [value.__func__, value.__self__], depth)
        if type(value) is functools.partial:
            return self._made(_partial, [value.func, value.args, value.keywords], depth)
        if _is_container(value):
            return self._of_container(value, depth)
        if hasattr(type(value), "stateless_call"):
            if hasattr(value, "fit") and not value.built:
                raise ValueError(
                    f"the Keras model {value.name!r} has no weights yet: build it first"
                )
            self.keras_variables += [(v, _of_array(v.value)) for v in value.variables]
            return None
        tree: Any
        leaves, tree = jax.tree.flatten(value, _is_container)
        if len(leaves) != 1 or leaves[0] is not value:
            return self._made(lambda *leaves: tree.unflatten(leaves), leaves, depth)
        return self._of_object(value, depth - 1) if _is_plain(value) else None

    def _made(self, make: Callable[..., Any], parts: list[Any], depth: int) -> Snapshot | None:
        """The snapshot of `make(*parts)`."""
        found = [self.of(part, depth) for part in parts]
        if not any(found):
            return None
        each = [own or _constant(part) for own, part in zip(found, parts, strict=True)]
        return lambda: make(*(part() for part in each))

    def _of_container(self, value: Any, depth: int) -> Snapshot | None:
        if isinstance(value, list):
            return self._made(lambda *items: list(items), value, depth)
        keys, empty = list(value), value.copy()
        empty.clear()
        return self._made(
            lambda *items: empty | dict(zip(keys, items, strict=True)), [*value.values()], depth
        )

    def _of_object(self, value: Any, depth: int) -> Snapshot | None:
        if not (attributes := self.of(vars(value), depth)):
            return None
        empty = copy.copy(value)
        if empty is value:
            return None
        vars(empty).clear()

        def make() -> Any:
            result = copy.copy(empty)
            vars(result).update(attributes())
            return result

        return make

    def _of_function(self, function: types.FunctionType, depth: int) -> Snapshot | None:
        code, cells, scope = function.__code__, function.__closure__ or (), function.__globals__
        # A function of another module has its weights passed in.
        names = [n for n in _global_names(code) if n in scope and _is_ours(scope[n], function)]
        of_globals = {name: found for name in names if (found := self.of(scope[name], depth))}
        of_cells = [self.of(c.cell_contents, depth) if _is_filled(c) else None for c in cells]
        defaults = function.__defaults__, function.__kwdefaults__
        of_defaults = self.of(defaults, depth)
        if not (any(of_cells) or of_globals or of_defaults):
            return None
        get_defaults = of_defaults or _constant(defaults)
        each = [
            _in_cell(new) if new else _constant(old)
            for new, old in zip(of_cells, cells, strict=True)
        ]

        def make() -> types.FunctionType:
            changed = {name: value() for name, value in of_globals.items()}
            closure = tuple(cell() for cell in each)
            result = types.FunctionType(
                code, scope | changed if changed else scope, closure=closure
            )
            result.__defaults__, result.__kwdefaults__ = get_defaults()
            return result

        return make


def _constant(value: Any) -> Snapshot:
    return lambda: value


def _in_cell(snapshot: Snapshot) -> Snapshot:
    return lambda: types.CellType(snapshot())


def _is_filled(cell: types.CellType) -> bool:
    return cell != types.CellType()


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def _with_keras_values(function: Any, values: Any, /, *args: Any, **kwargs: Any) -> Any:
    # Keras is no dependency, but whoever has one of its layers has imported it.
    import keras  # type: ignore[import-untyped]

    with keras.StatelessScope([(variable, value()) for variable, value in values]):
        return function(*args, **kwargs)


def bound(fun: Any, weights: tuple[Any, ...]) -> Snapshot:
    """`functools.partial(fun, *weights)`, with the arrays that `weights` and `fun` hold now."""
    in_fun, in_weights = _Search(converts_numpy=False), _Search(converts_numpy=True)
    get_fun = in_fun.of(fun) or _constant(fun)
    get_weights = in_weights.of(weights) or _constant(weights)
    values = [*in_fun.keras_variables, *in_weights.keras_variables]

    def make() -> Any:
        whole = functools.partial(get_fun(), *get_weights())
        return functools.partial(_with_keras_values, whole, values) if values else whole

    return make
