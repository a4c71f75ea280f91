"""Keeps arrays as they are now, whatever their owner later changes, deletes or donates."""

import copy
import functools
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal, jaxprs_in_params

from jaxkernels._src.accelerate import watch
from jaxkernels._src.graph import editing, identity


def is_on_host(array: Any) -> bool:
    """Whether NumPy can view `array` without a copy."""
    if isinstance(array, jax.core.Tracer | jax.Ref):
        return False
    if jnp.issubdtype(array.dtype, jax.dtypes.extended):
        return False
    return not isinstance(array, jax.Array) or array.devices() == {jax.devices("cpu")[0]}


def _is_viewable(array: Any) -> bool:
    return isinstance(array, jax.Array) and is_on_host(array) and not jax.typeof(array).weak_type


class Store:
    """Gives the same kept array each time that it is shown the same array."""

    def __init__(self) -> None:
        self._kept: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._own: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def keep(self, array: Any) -> Any:
        """An array with the contents that `array` has now, which nobody else can change."""
        is_array = isinstance(array, jax.Array | np.ndarray | jax.Ref)
        if not is_array or isinstance(array, jax.core.Tracer) or id(array) in self._own:
            return array
        key: Hashable
        if _is_viewable(array):
            key = array.unsafe_buffer_pointer(), array.shape, array.dtype
        elif isinstance(array, jax.Array):
            key = identity.SameObject(array)
        else:
            key = isinstance(array, jax.Ref), watch.digest(array)
        if (kept := self._kept.get(key)) is None:
            self._kept[key] = kept = _private(array)
            self._own[id(kept)] = kept
        return kept

    def keep_within(self, jaxpr: Jaxpr) -> Jaxpr:
        """`jaxpr`, with its literals kept, and the constants of the programs that it calls."""

        def of_atom(atom: Any) -> Any:
            # JAX does not copy a NumPy array, even one without axes.
            value = atom.val if isinstance(atom, Literal) else None
            return Literal(copy.copy(value), atom.aval) if isinstance(value, np.ndarray) else atom

        def of_parameter(value: Any) -> Any:
            if type(value) is tuple:
                return tuple(map(of_parameter, value))
            return of_body(value) if isinstance(value, Jaxpr | ClosedJaxpr) else value

        # A program that is called often must stay one object, which JAX lowers once.
        @functools.cache
        def of_body(body: Any) -> Any:
            inner, constants = editing.opened(body)
            eqns = [
                eqn.replace(
                    invars=[*map(of_atom, eqn.invars)],
                    params={name: of_parameter(value) for name, value in eqn.params.items()},
                )
                for eqn in inner.eqns
            ]
            inner = inner.replace(eqns=eqns, outvars=[*map(of_atom, inner.outvars)])
            is_closed = constants or not isinstance(body, Jaxpr)
            return ClosedJaxpr(inner, [*map(self.keep, constants)]) if is_closed else inner

        kept: Jaxpr = of_body(jaxpr)
        return kept


def _private(array: Any) -> Any:
    if _is_viewable(array):
        # A view keeps the memory from being freed or donated, and costs none of its own.
        return np.asarray(array)[...]
    if isinstance(array, np.ndarray):
        own = np.array(array)
        own.flags.writeable = False
        return own
    with jax.core.eval_context():
        if isinstance(array, jax.Ref):
            return jax.new_ref(array[...])
        return jax.device_put(array, may_alias=False)


def nested(jaxpr: Jaxpr) -> Iterator[tuple[Any, Any]]:
    """The variable and the value of each constant of the programs that `jaxpr` calls."""
    for eqn in jaxpr.eqns:
        for value in eqn.params.values():
            for body in value if isinstance(value, tuple | list) else [value]:
                if isinstance(body, Jaxpr | ClosedJaxpr):
                    inner, constants = editing.opened(body)
                    yield from zip(inner.constvars, constants, strict=False)
                    yield from nested(inner)


def summary(jaxpr: Jaxpr, constants: Sequence[Any]) -> list[Hashable]:
    """Equal for two traces that did the same to the same values.

    Unlike `identity`, it leaves out the parameters that are made anew by each trace.
    """

    def of_value(value: Any) -> Hashable:
        return id(value) if isinstance(value, jax.core.Tracer) else watch.digest(value)

    def of_program(jaxpr: Jaxpr) -> Iterator[Hashable]:
        for eqn in jaxpr.eqns:
            yield eqn.primitive.name
            yield from (repr(v) for v in eqn.params.values() if _is_numbers(v))
            yield from of_atoms(eqn.invars)
            for inner in jaxprs_in_params(eqn.params):
                yield from of_program(inner)
        yield from of_atoms(jaxpr.outvars)

    def of_atoms(atoms: Sequence[Any]) -> Iterator[Hashable]:
        yield from (of_value(a.val) if isinstance(a, Literal) else known.get(a) for a in atoms)

    values = *zip(jaxpr.invars, constants, strict=False), *nested(jaxpr)
    known = {variable: of_value(value) for variable, value in values}
    # A tracer that an earlier trace left behind counts even if no result depends on it.
    tracers = frozenset(id(value) for value in constants if isinstance(value, jax.core.Tracer))
    return [tracers, *of_program(editing.pruned(jaxpr))]


def _is_numbers(value: Any) -> bool:
    return isinstance(value, int) or (type(value) is tuple and all(map(_is_numbers, value)))
