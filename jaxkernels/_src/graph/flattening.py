"""Inlines the calls of a CPU program, so that a pattern can see through them.

This drops custom derivatives and resolves `lax.platform_dependent`. So it is only for a program
that is about to be compiled, which no transformation will reach any more.
"""

import functools
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import Atom, kind, type_of

# The parameter that holds the program of each primitive that does nothing but call it.
_CALLS = {
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "closed_call": "call_jaxpr",
    "eval_jaxpr": "call_jaxpr",
    "deferred": "jaxpr",
}
# The rewrites whose deferred programs are not inlined into others.
KEPT_APART: set[editing.Rewrite] = set()
# These return their argument, once no transformation is left to tell the difference.
_IDENTITIES = ("copy", "stop_gradient", "name")
_LAYERS = (
    *("conv_general_dilated", "dot_general", "reduce_", "select_and_scatter", "native"),
    *("gather", "scatter-add"),
)
_READERS = (
    *("conv_general_dilated", "dot_general", "reduce_window", "select_and_scatter", "native"),
    *("fft", "optimization_barrier", "scatter", "sort", "top_k"),
)
# A longer function without a layer stays a call, which JAX lowers once however often it is made.
_SHORT = 96
_has_layer: weakref.WeakKeyDictionary[Jaxpr, bool] = weakref.WeakKeyDictionary()


def is_layer(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is, or calls, something that a native kernel might run."""
    if eqn.primitive.name.startswith((*_LAYERS, editing.HIGH_LEVEL)):
        return True
    inner = list(jaxprs_in_params(eqn.params))
    for jaxpr in inner:
        if jaxpr not in _has_layer:
            _has_layer[jaxpr] = any(map(is_layer, jaxpr.eqns))
    return any(_has_layer[jaxpr] for jaxpr in inner)


def reads_memory(eqn: JaxprEqn) -> bool:
    """Whether `eqn` needs its arguments stored. XLA can compute those of others as it goes."""
    return eqn.primitive.name.startswith(_READERS) or bool([*jaxprs_in_params(eqn.params)])


def _callee(eqn: JaxprEqn) -> tuple[Any, Sequence[Atom]] | None:
    """The program that can stand in `eqn`'s place, and its arguments."""
    name, params = kind(eqn), eqn.params
    if eqn.effects:
        return None
    if eqn.primitive.name == editing.HIGH_LEVEL:
        expand = functools.partial(eqn.primitive.to_lojax, **params)
        return jax.make_jaxpr(expand)(*map(type_of, eqn.invars)), eqn.invars
    if name in _CALLS and params.get("rewrite") not in KEPT_APART:
        return params[_CALLS[name]], eqn.invars
    if name == "remat2" and not params["differentiated"]:
        return params["jaxpr"], eqn.invars
    if name == "cond" and params.get("branches_platforms"):
        branches = zip(params["branches"], params["branches_platforms"], strict=True)
        return next(b for b, names in branches if not names or "cpu" in names), eqn.invars[1:]
    if name == "jit":
        shardings = *params["in_shardings"], *params["out_shardings"]
        is_plain = not any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
        if is_plain and (len(params["jaxpr"].eqns) <= _SHORT or is_layer(eqn)):
            return params["jaxpr"], eqn.invars
    return None


class Writer:
    """Collects the equations of a new version of a jaxpr, with their calls inlined."""

    def __init__(self, old: Jaxpr) -> None:
        self._old = old
        self._eqns: list[JaxprEqn] = []
        self._replaced: dict[Var, Atom] = {}

    def read(self, atom: Atom) -> Atom:
        """What an atom of the old jaxpr has become."""
        return self._replaced.get(atom, atom) if isinstance(atom, Var) else atom

    def define(self, old: Sequence[Var], new: Sequence[Atom]) -> None:
        self._replaced.update(zip(old, new, strict=True))

    def append(self, eqn: JaxprEqn) -> None:
        self._eqns.append(eqn)

    def inline(self, callee: Any, args: Iterable[Atom], scope: Any) -> list[Atom]:
        jaxpr, constants = editing.opened(callee)
        literals = [Literal(c, v.aval) for c, v in zip(constants, jaxpr.constvars, strict=True)]
        known = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*literals, *args), strict=True))

        def read(atom: Atom) -> Atom:
            return known[atom] if isinstance(atom, Var) else atom

        inlines = _may_inline(jaxpr)
        for eqn in jaxpr.eqns:
            renamed = eqn.replace(
                invars=[*map(read, eqn.invars)],
                outvars=[Var(variable.aval) for variable in eqn.outvars],
                source_info=eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack),
            )
            known.update(zip(eqn.outvars, self.add(renamed, inlines), strict=True))
        return [*map(read, jaxpr.outvars)]

    def add(self, eqn: JaxprEqn, inlines: bool) -> Sequence[Atom]:
        """Appends `eqn` or the program that it calls, and returns the results."""
        if inlines and kind(eqn) in _IDENTITIES:
            return eqn.invars
        if inlines and (callee := _callee(eqn)):
            scope = eqn.source_info.name_stack
            if eqn.primitive.name == "jit":
                scope = scope.extend(f"jit({eqn.params['name']})")
            return self.inline(*callee, scope)
        self._eqns.append(eqn)
        return eqn.outvars

    def finish(self) -> Jaxpr:
        old, outputs = self._old, [*map(self.read, self._old.outvars)]
        new = old.replace(eqns=self._eqns, outvars=outputs, debug_info=old.debug_info)
        return editing.pruned(new)


def _may_inline(jaxpr: Jaxpr) -> bool:
    """Metadata on a call's result belongs to that call, which therefore has to stay."""
    return all(eqn.primitive.name != "xla_metadata_value" for eqn in jaxpr.eqns)


def flattened(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with its calls inlined. The bodies of loops and conditionals stay as they are."""
    writer, inlines = Writer(jaxpr), _may_inline(jaxpr)
    for eqn in jaxpr.eqns:
        results = writer.add(eqn.replace(invars=[*map(writer.read, eqn.invars)]), inlines)
        writer.define(eqn.outvars, results)
    return writer.finish()
