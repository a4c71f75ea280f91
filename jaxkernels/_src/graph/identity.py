"""Tells whether two jaxprs that were traced separately compute the same values."""

import weakref
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import Atom

_known: weakref.WeakKeyDictionary[Jaxpr, "Identity"] = weakref.WeakKeyDictionary()


class Identity:
    """Equal for jaxprs that differ only in variables' names and in custom derivatives."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        inputs = *jaxpr.constvars, *jaxpr.invars
        defined = *inputs, *(variable for eqn in jaxpr.eqns for variable in eqn.outvars)
        numbers = {variable: number for number, variable in enumerate(defined)}

        def of_atoms(atoms: Any) -> Hashable:
            return tuple(numbers[a] if isinstance(a, Var) else of_atom(a) for a in atoms)

        self._parts = (
            tuple(variable.aval for variable in inputs),
            tuple((of_operation(eqn), of_atoms(eqn.invars)) for eqn in jaxpr.eqns),
            of_atoms(jaxpr.outvars),
        )
        self._hash = hash(self._parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        # A weak dictionary may compare keys at exit, when this module's names are gone.
        return isinstance(other, type(self)) and self._parts == other._parts


def of(jaxpr: Jaxpr) -> Identity:
    if jaxpr not in _known:
        _known[jaxpr] = Identity(jaxpr)
    return _known[jaxpr]


class SameObject:
    def __init__(self, value: object) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._value is other._value


def _of_constant(value: Any) -> Hashable:
    is_number = isinstance(value, int | float | complex | np.generic | np.ndarray)
    return np.asarray(value).tobytes() if is_number and np.ndim(value) == 0 else SameObject(value)


def of_atom(atom: Atom) -> Hashable:
    return atom if isinstance(atom, Var) else (atom.aval, _of_constant(atom.val))


def _of_parameter(value: Any) -> Hashable:
    if isinstance(value, Jaxpr | ClosedJaxpr):
        jaxpr, constants = editing.opened(value)
        return of(jaxpr), tuple(map(_of_constant, constants))
    if type(value) in (tuple, list):
        return tuple(map(_of_parameter, value))
    return value if isinstance(value, Hashable) else SameObject(value)


def of_operation(eqn: JaxprEqn) -> Hashable:
    is_custom = eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call")
    names = ["call_jaxpr"] if is_custom else sorted(eqn.params)
    return eqn.primitive, eqn.ctx, tuple(_of_parameter(eqn.params[name]) for name in names)
