"""A flat jaxpr with an index of what computes and what reads each variable."""

import functools
from collections.abc import Sequence

import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxkernels._src.graph import editing, views
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.views import View


class Graph:
    def __init__(self, jaxpr: Jaxpr) -> None:
        self.jaxpr, self.eqns = jaxpr, jaxpr.eqns
        self.results = set(editing.variables(jaxpr.outvars))
        self._producers = {variable: eqn for eqn in self.eqns for variable in eqn.outvars}

    def producer(self, atom: Atom, *kinds: str) -> JaxprEqn | None:
        """The equation that computes `atom`. If `kinds` are given, only one of those."""
        eqn = self._producers.get(atom) if isinstance(atom, Var) else None
        return eqn if not kinds or kind(eqn) in kinds else None

    @functools.cached_property
    def _users(self) -> dict[Var, list[JaxprEqn]]:
        users: dict[Var, list[JaxprEqn]] = {}
        for eqn in self.eqns:
            for variable in editing.variables(eqn.invars):
                users.setdefault(variable, []).append(eqn)
        return users

    def users(self, variable: Var) -> Sequence[JaxprEqn]:
        """An equation is there as often as it reads `variable`."""
        return self._users.get(variable, ())

    def only_user(self, atom: Atom) -> JaxprEqn | None:
        """The equation that reads `atom`, if nothing else does, and that one only once."""
        if not isinstance(atom, Var) or atom in self.results or len(self.users(atom)) != 1:
            return None
        return self.users(atom)[0]

    def move(self, atom: Atom) -> tuple[Atom, View] | None:
        """The array of which one equation makes `atom` a view, and that view."""
        eqn = self.producer(atom)
        view = views.of_move(eqn, atom) if eqn else None
        return (eqn.invars[0], view) if eqn and view else None

    def source(self, atom: Atom, view: View | None = None) -> tuple[Atom, View]:
        """The earliest array that holds this `view` of `atom`, and the view of that array."""
        view = view or View.whole(type_of(atom).shape)
        while (move := self.move(atom)) and (earlier := view.then(move[1])):
            atom, view = move[0], earlier
        return atom, view

    def private_source(self, atom: Atom) -> tuple[Var, View] | None:
        """As `source`, of an array that nothing else reads, through this view or another."""
        view: View | None = View.whole(type_of(atom).shape)
        while view and isinstance(atom, Var) and self.only_user(atom):
            if not (move := self.move(atom)):
                return atom, view
            atom, view = move[0], view.then(move[1])
        return None

    def permuted_source(self, atom: Atom) -> tuple[Atom, View]:
        """The earliest array of which `atom` is a transposition, and that view in its shape."""
        shape, size = type_of(atom).shape, size_of(atom)
        found = atom, View.whole(shape)
        view: View | None = found[1]
        while view and (move := self.move(atom)) and size_of(move[0]) == size:
            atom, view = move[0], view.then(move[1])
            if view and (shaped := view.reshaped(shape)):
                found = atom, shaped
        return found

    def constant(self, atom: Atom) -> float | None:
        """The value of every element of `atom`, if it is one number that is known when tracing."""
        dtypes = [type_of(atom).dtype]
        while eqn := self.producer(atom, "convert_element_type", *views.MOVES):
            atom = eqn.invars[0]
            dtypes.append(type_of(atom).dtype)
        if not isinstance(atom, Literal) or size_of(atom) != 1:
            return None
        value = np.asarray(atom.val)
        for dtype in reversed(dtypes):
            # NumPy and XLA differ in how they convert a float to an integer.
            if dtype.kind == "c" or (dtype.kind in "iu" and value.dtype.kind not in "iub"):
                return None
            with np.errstate(over="ignore"):
                value = value.astype(dtype)
        return float(value.astype(float).item())
