"""Does to a flat program what XLA would do only after our kernels have taken their parts.

That gives each value one definition, whichever kernels then compute it.
"""

import functools
from collections.abc import Callable, Hashable, Set
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import DropVar, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import mlir

from jaxkernels._src.graph import building, editing, flattening, identity, meshes
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View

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
        is_plain = kind(eqn) not in ("", "optimization_barrier", "remat2") and editing.is_pure(eqn)
        if is_plain and not any(isinstance(variable, DropVar) for variable in eqn.outvars):
            key = identity.of_operation(eqn), *map(identity.of_atom, eqn.invars)
            if (first := known.setdefault(key, eqn)) is not eqn:
                writer.define(eqn.outvars, first.outvars)
                continue
        writer.append(eqn)
    return writer.finish()


def as_move(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    """Writes as a move, which a kernel can read through, what is one in all but name."""
    name = kind(eqn)
    if name not in ("iota", "reduce_sum"):
        return None
    result = type_of(eqn.outvars[0])
    if meshes.is_explicitly_sharded(result) or result.weak_type:
        return None
    shape = result.shape
    if name == "reduce_sum" and size_of(eqn.invars[0]) == result.size > 0:
        return Replacement(lambda x: lax.reshape(x, shape), eqn.invars)
    if name == "iota" and len(shape) > 1:
        axis = eqn.params["dimension"]
        line = functools.partial(lax.iota, result.dtype, shape[axis])
        return Replacement(lambda: lax.broadcast_in_dim(line(), shape, [axis]), [])
    return None


def with_late_broadcasts(jaxpr: Jaxpr, is_elementwise: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """What is the same all along an axis is computed once, and then broadcast."""
    graph, changes = Graph(jaxpr), []
    # The shape of each value, with 1 for the axes along which it repeats.
    shapes: dict[Atom, tuple[int, ...]] = {}

    def distinct(atom: Atom) -> tuple[int, ...]:
        shape = type_of(atom).shape
        if eqn := graph.producer(atom, "broadcast_in_dim"):
            axes = eqn.params["broadcast_dimensions"]
            sizes = dict(zip(axes, distinct(eqn.invars[0]), strict=True))
            return tuple(sizes.get(axis, 1) for axis in range(len(shape)))
        return shapes.get(atom, shape) if isinstance(atom, Var) else shape

    def run(eqn: JaxprEqn, parts: list[Any], *arrays: Any) -> Any:
        small = (lax.slice(x, [0] * x.ndim, part) for x, part in zip(arrays, parts, strict=True))
        if kind(eqn) in ("select_n", "clamp", "add_any"):  # They broadcast no axes.
            small = (jnp.broadcast_to(x, shapes[eqn.outvars[0]]) if x.ndim else x for x in small)
        result = eqn.primitive.bind(*small, **eqn.params)
        return jnp.broadcast_to(result, type_of(eqn.outvars[0]).shape)

    for eqn in jaxpr.eqns:
        inputs = editing.variables(eqn.invars)
        repeats = any(v in shapes or graph.producer(v, "broadcast_in_dim") for v in inputs)
        if repeats and is_elementwise(eqn):
            parts = [*map(distinct, eqn.invars)]
            if (shape := np.broadcast_shapes(*parts)) != type_of(eqn.outvars[0]).shape:
                shapes[eqn.outvars[0]] = shape
                changes.append((eqn, Replacement(functools.partial(run, eqn, parts), eqn.invars)))
    if not changes:
        return jaxpr
    return building.rewritten(building.replaced(graph, changes), _without_detour)


def _without_detour(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
    """A slice that only undoes a broadcast."""
    if kind(eqn) != "slice" or not size_of(eqn.outvars[0]):
        return None
    (source, view), result = graph.source(eqn.outvars[0]), type_of(eqn.outvars[0])
    is_all = view.is_whole and size_of(source) == result.size
    return Replacement(lambda x: lax.reshape(x, result.shape), [source]) if is_all else None


def _permutes(eqn: JaxprEqn | None) -> bool:
    is_move = eqn and kind(eqn) in ("broadcast_in_dim", "reshape", "squeeze", "transpose")
    return bool(eqn and is_move and size_of(eqn.invars[0]) == size_of(eqn.outvars[0]))


def with_short_moves(jaxpr: Jaxpr) -> Jaxpr:
    """Each run of transposes and reshapes becomes one transpose at most, as XLA may not see."""

    def rule(graph: Graph, eqn: JaxprEqn) -> Replacement | None:
        if not _permutes(eqn):
            return None
        (result,), transposes = eqn.outvars, 0
        if result not in graph.results and all(map(_permutes, graph.users(result))):
            return None
        source: Atom = result
        view = View.whole(type_of(result).shape)
        while _permutes(graph.producer(source)) and (move := graph.move(source)):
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
