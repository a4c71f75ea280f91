"""Gives the operands of a layer the narrowest type that holds them, or that the caller allows."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.graph import building, editing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of, types_of
from jaxkernels._src.graph.indexed import Graph

BFLOAT16, _BYTES = jnp.dtype(jnp.bfloat16), (jnp.dtype(jnp.int8), jnp.dtype(jnp.uint8))
# How many equations back a narrow value is looked for.
_DEPTH = 6


def exact_type(graph: Graph, atom: Atom, depth: int = _DEPTH) -> Any:
    """bfloat16 or a byte, if `atom` was widened from it. Otherwise its own type."""
    dtype, eqn = type_of(atom).dtype, graph.producer(atom)
    if not eqn or not depth:
        return dtype
    if kind(eqn) == "convert_element_type":
        earlier = exact_type(graph, eqn.invars[0], depth - 1)
        is_wider = jnp.issubdtype(dtype, jnp.signedinteger) and dtype.itemsize > 1
        is_exact = (earlier, dtype) == (BFLOAT16, jnp.float32) or (earlier in _BYTES and is_wider)
        return earlier if is_exact else dtype
    if kind(eqn) not in (*views.MOVES, "rev", "pad", "select_n"):
        return dtype
    cases = (a for a in eqn.invars[kind(eqn) == "select_n" :] if graph.constant(a) != 0)
    found = {exact_type(graph, case, depth - 1) for case in cases}
    return found.pop() if len(found) == 1 else dtype


def cast(graph: Graph, atom: Any, dtype: Any) -> tuple[Atom, Callable[[jax.Array], jax.Array]]:
    """An earlier array, and the function that takes it to `atom` in `dtype`.

    The conversion comes ahead of any moves, where the kernel that computes the array can make it.
    """
    eqn = graph.producer(atom)
    if eqn and type_of(atom).dtype != dtype:
        if kind(eqn) == "convert_element_type" and exact_type(graph, atom) == dtype:
            return cast(graph, eqn.invars[0], dtype)
        is_padding = kind(eqn) == "pad" and graph.constant(eqn.invars[1]) == 0
        if kind(eqn) in (*views.MOVES, "rev") or is_padding:
            source, earlier = cast(graph, eqn.invars[0], dtype)
            zero = [jnp.dtype(dtype).type(0)] * is_padding

            def moved(x: jax.Array) -> Any:
                results = eqn.primitive.bind(earlier(x), *zero, **eqn.params)
                return jax.tree.leaves(results)[eqn.outvars.index(atom)]

            return source, moved
    return atom, lambda x: x.astype(dtype)


def in_bfloat16(graph: Graph, eqn: JaxprEqn, *, may_round: bool) -> Replacement | None:
    """A product of float32 operands that reads them in bfloat16, and gives what it gave."""
    dtypes = [own.dtype for own in types_of(eqn)]
    if not {*dtypes} <= {BFLOAT16, jnp.dtype(jnp.float32)} or {*dtypes[:2]} == {BFLOAT16}:
        return None
    if not may_round and any(exact_type(graph, atom) != BFLOAT16 for atom in eqn.invars):
        return None
    (x, first), (weight, second) = (cast(graph, atom, BFLOAT16) for atom in eqn.invars)
    # Our own convolution names its result's type in its operation.
    params = eqn.params | {"preferred_element_type": dtypes[2]} if kind(eqn) else eqn.params
    return Replacement(lambda a, b: eqn.primitive.bind(first(a), second(b), **params), [x, weight])


def with_rounded_residuals(jaxpr: Jaxpr, is_precise: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """A sum reads the bfloat16 copy of an image that has one, so that no other need be stored.

    The result of a layer that `is_precise` stays as it is.
    """
    graph = Graph(jaxpr)
    # An optimizer adds to a weight too. Only a convolution says which of its operands is none.
    images: set[Var] = set()
    for eqn in reversed(jaxpr.eqns):
        is_move = kind(eqn) in (*views.MOVES, "rev", "pad")
        convolves = eqn.primitive.name in ("conv_general_dilated", "native_convolution")
        if convolves or (is_move and not images.isdisjoint(eqn.outvars)):
            images.update(editing.variables(eqn.invars[:1]))
    # What is an input but for elementwise changes may be an image that is being trained.
    exact = {*jaxpr.invars, *jaxpr.constvars}
    for eqn in jaxpr.eqns:
        is_layer = kind(eqn) in ("conv_general_dilated", "dot_general")
        if is_precise(eqn):
            exact.update(eqn.outvars)
        elif not (is_layer or eqn.primitive.name.startswith("native")):
            sizes = {size_of(v) for v in editing.variables(eqn.invars) if v in exact}
            exact.update(v for v in eqn.outvars if size_of(v) in sizes)

    def rounded(atom: Any) -> Atom:
        is_image = graph.producer(atom) and atom not in exact and type_of(atom).dtype == jnp.float32
        users = graph.users(atom) if is_image else ()
        copies = (user.outvars[0] for user in users if kind(user) == "convert_element_type")
        return next((c for c in copies if c in images and type_of(c).dtype == BFLOAT16), atom)

    def change(eqn: JaxprEqn) -> Replacement | None:
        if kind(eqn) != "add" or len({type_of(atom).shape for atom in eqn.invars}) > 1:
            return None
        terms = [*map(rounded, eqn.invars)]
        if all(new is old for new, old in zip(terms, eqn.invars, strict=True)):
            return None
        return Replacement(lambda a, b: a.astype(jnp.float32) + b.astype(jnp.float32), terms)

    return building.replaced(graph, [(eqn, change(eqn)) for eqn in graph.eqns])


def bytes_of(graph: Graph, eqn: JaxprEqn, depth: int) -> list[Any] | None:
    """The types of both operands, if they are bytes and `depth` products can be summed in int32."""
    found, result = [exact_type(graph, atom) for atom in eqn.invars], type_of(eqn.outvars[0]).dtype
    if not all(dtype in _BYTES for dtype in found):
        return None
    if result == jnp.float32:
        # An integer result wraps around as the sum does, but a float does not.
        largest = math.prod(max(jnp.iinfo(own).max, -jnp.iinfo(own).min) for own in found)
        return found if depth * largest < 2**31 else None
    return found if jnp.issubdtype(result, jnp.integer) and result.itemsize <= 4 else None
