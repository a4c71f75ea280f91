"""Keras's variables under a trace, and the steps that its `fit`, `evaluate` and `predict` jit."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import keras  # type: ignore[import-untyped]

Transform = Callable[[Callable[..., Any]], Callable[..., Any]]
KINDS = "train", "test", "predict"


def variables(values: Iterable[Any]) -> list[Any]:
    """The Keras variables among `values`, and those of the layers among them."""
    found = []
    for value in values:
        if isinstance(value, keras.Model) and not value.built:
            raise ValueError(f"the Keras model {value.name!r} has no weights yet: build it first")
        if isinstance(value, keras.Layer):
            found += value.variables
        elif isinstance(value, keras.Variable):
            found.append(value)
    return [*{id(variable): variable for variable in found}.values()]


class Scope(keras.StatelessScope):  # type: ignore[misc]
    """Collects assignments in `updates`. Values and losses are shared with the scope around it."""

    def __enter__(self) -> "Scope":
        super().__enter__()
        self.updates: dict[int, tuple[Any, Any]] = {}
        self.collect_losses = True
        if outer := self.original_scope:
            self.state_mapping: dict[int, Any] = outer.state_mapping | self.state_mapping
            self.collect_losses, self.losses = outer.collect_losses, outer.losses
        return self

    def add_update(self, update: tuple[Any, Any]) -> None:
        self.updates[id(update[0])] = update
        super().add_update(update)


def keeping_assignments(trace: Callable[[Callable[[], Any]], Any], function: Any) -> Any:
    """`trace(function)`, with what it assigns to Keras variables carried out of the trace."""

    def pure() -> Any:
        return function(), [value for _, value in scope.updates.values()]

    with Scope() as scope:
        result, values = trace(pure)
    for (variable, _), value in zip(scope.updates.values(), values, strict=True):
        variable.assign(value)
    return result


class _Step:
    """A step that JAX has not seen yet. It would reuse the trace of one that it has."""

    def __init__(self, original: Callable[..., Any], transform: Transform | None) -> None:
        functools.update_wrapper(self, original, updated=())
        self.original, self._step = original, transform(original) if transform else original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._step(*args, **kwargs)


class _Maker:
    """Stands in for a model's `make_train_function` or one of its kin."""

    def __init__(self, model: Any, kind: str, transform: Transform | None) -> None:
        self._model, self._kind, self.transform = model, kind, transform
        self._make = getattr(model, f"make_{kind}_function")

    def __call__(self, force: bool = False) -> Any:
        model, name = self._model, f"{self._kind}_step"
        if force or getattr(model, f"{self._kind}_function") is None:
            step = getattr(model, name)
            # A step that Keras does not jit may be one that cannot be traced.
            transform = self.transform if model.jit_compile and not model.run_eagerly else None
            setattr(model, name, _Step(step.original if type(step) is _Step else step, transform))
        return self._make(force=True) if force else self._make()


def _maker(model: Any, kind: str) -> _Maker:
    name = f"make_{kind}_function"
    if not isinstance(maker := getattr(model, name), _Maker):
        setattr(model, name, maker := _Maker(model, kind, None))
    return maker


def transform_steps(model: Any, transform: Transform) -> None:
    """From now on, `model` jits `transform(step)` for each of its steps."""
    for kind in KINDS:
        _maker(model, kind).transform = transform
        setattr(model, f"{kind}_function", None)


def renew_step(method: Any) -> None:
    """If `method` is a model's step, whatever replaces it is traced again after each `compile`."""
    model = getattr(method, "__self__", None)
    for kind in KINDS if isinstance(model, keras.Model) else ():
        if method == getattr(model, f"{kind}_step"):
            _maker(model, kind)
