"""Does to a flat program what XLA would do only after our kernels have taken their parts.

That gives each value one definition, whichever kernels then compute it.
"""

import functools
from collections.abc import Hashable, Set
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from jaxkernels._src.graph import building, flattening, identity, meshes
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View

_PERMUTING = "reshape", "squeeze", "transpose"
# `a * b + c`. Were each kernel to fuse the two where it sees both, their last bits could differ.
_multiply_add_p = Primitive("multiply_add")
_multiply_add_p.def_abstract_eval(lambda a, b, c, *, result: result)
mlir.register_lowering(
    _multiply_add_p,
    mlir.lower_fun(lambda a, b, c, result: lax.add(lax.mul(a, b), c), multiple_results=False),
)


def shared(jaxpr: Jaxpr) -> Jaxpr:
    """Computes once what the program writes twice, as `x.mean()` beside `x.var()` does."""
    writer = flattening.Writer(jaxpr)
    known: dict[Hashable, JaxprEqn] = {}
    for eqn in jaxpr.eqns:
        eqn = eqn.replace(invars=[*map(writer.read, eqn.invars)])
        # What follows a barrier, as under `remat`, is meant to be computed again.
        is_plain = kind(eqn) not in ("", "optimization_barrier", "remat2") and not eqn.effects
        if is_plain and not any(isinstance(variable, DropVar) for variable in eqn.outvars):
            key = identity.of_operation(eqn), *map(identity.of_atom, eqn.invars)
            if (first := known.setdefault(key, eqn)) is not eqn:
                writer.define(eqn.outvars, first.outvars)
                continue
        writer.append(eqn)
    return writer.finish()


def as_broadcast(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    """Writes an `iota` of several axes as a broadcast one of one axis, which a kernel can read."""
    if kind(eqn) != "iota" or len(shape := eqn.params["shape"]) < 2:
        return None
    axis, result = eqn.params["dimension"], type_of(eqn.outvars[0])
    if meshes.is_explicitly_sharded(result) or result.weak_type:
        return None
    return Replacement(
        lambda: lax.broadcast_in_dim(lax.iota(result.dtype, shape[axis]), shape, [axis]), []
    )


def with_short_moves(jaxpr: Jaxpr) -> Jaxpr:
    """Each run of transposes and reshapes becomes one transpose at most, as XLA may not see."""

    def rule(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
        if kind(eqn) not in _PERMUTING:
            return None
        (result,), transposes = eqn.outvars, 0
        if result not in graph.results and all(kind(u) in _PERMUTING for u in graph.users(result)):
            return None
        source: Atom = result
        view = View.whole(type_of(result).shape)
        while graph.producer(source, *_PERMUTING) and (move := graph.move(source)):
            if not (earlier := view.then(move[1])):
                break
            source, view, transposes = move[0], earlier, transposes + (not move[1].is_whole)
        shape = type_of(result).shape
        run = Replacement(lambda x: lax.reshape(view.merged.of(x), shape), [source])
        return run if transposes and not meshes.is_explicitly_sharded(type_of(result)) else None

    shorter = building.rewritten(jaxpr, rule)
    return jaxpr if shorter is jaxpr else shared(shorter)


def contracted(jaxpr: Jaxpr, varying: Set[Var] | None) -> Jaxpr:
    """A product that is only added is not rounded first, unless it is not among the `varying`."""

    def rule(graph: Graph, eqn: JaxprEqn) -> Any:
        if kind(eqn) not in ("add", "add_any"):
            return None
        result = type_of(eqn.outvars[0])
        for product, other in (eqn.invars, eqn.invars[::-1]):
            factors = graph.producer(product, "mul")
            is_alike = (type_of(product).shape, result.dtype) == (result.shape, np.float32)
            is_fixed = varying is not None and factors and product not in varying
            if factors and is_alike and graph.only_user(product) and not is_fixed:
                bind = functools.partial(_multiply_add_p.bind, result=result)
                return Replacement(bind, [*factors.invars, other])
        return None

    return building.rewritten(jaxpr, rule)
