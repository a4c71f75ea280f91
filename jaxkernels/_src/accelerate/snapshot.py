"""A function and its weights, as they are when `prepare` is called.

Pytrees and NNX objects are taken apart by their libraries, and each trace gets a new one around the
kept arrays. Keras variables are kept too. All else stays the user's own object, and is watched.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkernels._src.accelerate import constants, libraries
from jaxkernels._src.accelerate.watch import Watch, is_scalar


class Weight:
    """One kept array."""

    def __init__(self, array: Any, store: constants.Store, *, is_argument: bool) -> None:
        self.kept = store.keep(array)
        # As under `jit`, a function gets a JAX array for a NumPy array that is passed to it.
        is_numpy = isinstance(array, np.ndarray)
        self._stays = not isinstance(self.kept, np.ndarray) or (
            is_numpy and not (is_argument and array.dtype.kind not in "OSUMm")
        )
        self.copied_bytes = array.nbytes if is_numpy and is_argument else 0
        self._arrays = {} if is_numpy or self._stays else {array.dtype: array}

    def value(self) -> Any:
        if self._stays:
            return self.kept
        dtype = jax.dtypes.canonicalize_dtype(self.kept.dtype)
        if dtype not in self._arrays or self._arrays[dtype].is_deleted():
            with jax.core.eval_context():
                self._arrays[dtype] = jax.device_put(self.kept)
        return self._arrays[dtype]


class _Node(NamedTuple):
    """A container that is made anew as `make(*parts)`."""

    make: Callable[..., Any]
    parts: list[Any]


def _one_level(value: Any) -> tuple[Callable[..., Any], list[Any]] | None:
    """How to make `value` from its parts, and those. `None` if it is no pytree."""
    if isinstance(value, types.MethodType):
        return types.MethodType, [value.__func__, value.__self__]
    if type(value) is functools.partial:
        return _partial, [value.func, value.args, value.keywords]
    if type(value) is dict or type(value) is collections.defaultdict:
        # JAX would sort the keys, which changes the order of a loop over layers.
        keys, empty = list(value), value.copy()
        empty.clear()
        return (lambda *items: empty | dict(zip(keys, items, strict=True))), [*value.values()]
    visits = iter([False])
    tree: Any
    parts, tree = jax.tree.flatten(value, lambda _: next(visits, True))
    return None if tree.node_data() is None else ((lambda *parts: tree.unflatten(parts)), parts)


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


class _Parts:
    """`fun` and `weights` taken apart, except for the objects whose `id` is in `left`."""

    def __init__(
        self, fun: Any, weights: tuple[Any, ...], store: constants.Store, left: Container[int]
    ) -> None:
        self._store, self._left = store, left
        self._recipes: dict[int, Any] = {}
        self.originals: list[Any] = []
        self._modules: list[Any] = []
        parts = [self._recipe(weights, True), self._recipe(fun, False)]
        self._root = _Node(lambda weights, fun: functools.partial(fun, *weights), parts)
        self._merge, self._state = None, []
        if self._modules:
            self._merge, leaves, inside = libraries.nnx().taken_apart(self._modules)
            self._state = [self._recipe(leaf, False) for leaf in leaves]
            self.originals += inside
        self.weights = [r for r in self._recipes.values() if isinstance(r, Weight)]

    def _recipe(self, value: Any, is_argument: bool) -> Any:
        if is_scalar(value) or id(value) in self._recipes:
            return self._recipes.get(id(value), value)
        # A container that holds itself finds the original here.
        recipe = self._recipes[id(value)] = value
        self.originals.append(value)
        if isinstance(value, jax.Array | np.ndarray | jax.Ref):
            if isinstance(value, jax.core.Tracer | np.ndarray | jax.Ref) or not value.is_deleted():
                recipe = Weight(value, self._store, is_argument=is_argument)
        elif id(value) in self._left or libraries.is_keras_layer(value):
            pass
        elif libraries.is_nnx_object(value):
            self._modules.append(value)
        elif found := _one_level(value):
            recipe = _Node(found[0], [self._recipe(part, is_argument) for part in found[1]])
        self._recipes[id(value)] = recipe
        return recipe

    def bound(self, arrays: Mapping[Weight, Any]) -> Any:
        """`functools.partial(fun, *weights)`. What was held twice is made once."""
        made = {id(weight): array for weight, array in arrays.items()}

        def make(recipe: Any) -> Any:
            if isinstance(recipe, _Node) and id(recipe) not in made:
                made[id(recipe)] = recipe.make(*map(make, recipe.parts))
            return made.get(id(recipe), recipe)

        if self._merge:
            modules = self._merge([*map(make, self._state)])
            made.update(zip(map(id, self._modules), modules, strict=True))
        return make(self._root)


class Snapshot:
    def __init__(self, fun: Any, weights: tuple[Any, ...], store: constants.Store) -> None:
        self.home = getattr(getattr(fun, "func", fun), "__module__", None) or ""
        left: set[int] = set()
        while True:
            self._parts = _Parts(fun, weights, store, left)
            with jax.core.eval_context():
                copy = self._parts.bound({w: w.kept for w in self._parts.weights})
            self.watch = Watch(copy, self.home)
            # A hook may write to a dictionary through its closure that the model reads through an
            # argument. So a container that is also reached in such a way is not made anew.
            shared = {
                id(value)
                for value in self._parts.originals
                if value in self.watch and not isinstance(value, tuple | types.MethodType)
            }
            if shared <= left:
                break
            left |= shared
        self.watch.note_contents()
        self._keras = [
            (variable, Weight(variable.value, store, is_argument=False))
            for variable in self._keras_variables()
        ]
        self.weights = [*self._parts.weights, *(weight for _, weight in self._keras)]
        self.copied_bytes = sum(weight.copied_bytes for weight in self.weights)

    def _keras_variables(self) -> list[Any]:
        return libraries.keras().variables(self.watch) if libraries.has_keras() else []

    @contextlib.contextmanager
    def opened(
        self, arrays: Mapping[Weight, Any], assigned: dict[Weight, Any]
    ) -> Iterator[Callable[..., Any]]:
        """The function with `arrays` for its weights. Keras's assignments go to `assigned`."""
        bound = self._parts.bound(arrays)
        if not libraries.has_keras():
            yield bound
            return
        weights = {id(variable): weight for variable, weight in self._keras}
        values = [(variable, arrays[weight]) for variable, weight in self._keras]
        with libraries.keras().Scope(values, initialize_variables=False) as scope:
            yield bound
        variables = *self._keras_variables(), *(variable for variable, _ in scope.updates.values())
        if unknown := [variable.path for variable in variables if id(variable) not in weights]:
            raise ValueError(
                f"prepare did not find the Keras variable {unknown[0]!r}: build its layer first, "
                "and pass it in `weights`"
            )
        assigned.update((weights[id(variable)], new) for variable, new in scope.updates.values())
