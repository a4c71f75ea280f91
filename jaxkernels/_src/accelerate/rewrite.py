"""The pass that moves a CPU program onto our kernels."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import folding, loops, precision
from jaxkernels._src.accelerate.rules import (
    convolutions,
    padding,
    pools,
    products,
    resizes,
    separable,
)
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.expr import epilogues, fusing, prologues, reading, sweeps
from jaxkernels._src.graph import building, editing, flattening, meshes, simplifying
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive

_RULES: dict[str, Callable[[JaxprEqn, Context], Match]] = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": products.product,
    "reduce_window_max": pools.reduce_window,
    "reduce_window_sum": pools.reduce_window,
    "select_and_scatter_add": pools.maximum_gradient,
}


def context_of(flat: Jaxpr, arguments: Iterable[Var] | None = None) -> Context:
    varying = None if arguments is None else editing.depending_on(flat, arguments)
    names = {eqn.primitive.name for eqn in flat.eqns}
    has_convolution = not names.isdisjoint({"conv_general_dilated", "native_convolution"})
    return Context(Graph(flat), varying, has_convolution)


def match(eqn: JaxprEqn, context: Context) -> Match | None:
    """`None` if `eqn` is no layer that this pass takes."""
    if kernel := primitive.kernel_of(eqn):
        return convolutions.own_layer(eqn, kernel)
    if rule := _RULES.get(eqn.primitive.name):
        return rule(eqn, context) if kind(eqn) else "it has a parameter that is new to jaxkernels"
    return None


def rewrite(
    jaxpr: Jaxpr,
    arguments: Sequence[Var] | None = None,
    copied_bytes: int = 0,
    *,
    may_round: bool = False,
) -> Jaxpr:
    """`jaxpr` on our kernels. Given `arguments`, its other inputs are fixed weights, to be packed.

    `copied_bytes` of the room for packed weights are spent already. With `may_round`, float32
    layers may multiply in bfloat16.
    """
    flat = building.rewritten(meshes.unsharded(flattening.flattened(jaxpr)), simplifying.as_move)
    flat = simplifying.with_late_broadcasts(flat, reading.is_elementwise)
    context = context_of(resizes.taken(context_of(simplifying.shared(flat), arguments)), arguments)
    flat = precision.narrowed(
        context, may_round, lambda e: isinstance(match(e, context), Replacement)
    )
    is_narrowed = flat is not context.graph.jaxpr
    context = context_of(flat, arguments) if is_narrowed else context
    of_body = functools.partial(rewrite, may_round=may_round)

    def change(eqn: JaxprEqn) -> object:
        has_layers = flattening.is_layer(eqn) and eqn.primitive.name != "shard_map"
        return match(eqn, context) or (has_layers and loops.rewritten(eqn, context, of_body))

    flat = building.replaced(context.graph, [(eqn, change(eqn)) for eqn in context.graph.eqns])
    flat = building.rewritten(flat, padding.absorb)
    flat = simplifying.contracted(flat, context_of(flat, arguments).varying)
    flat = simplifying.with_short_moves(fusing.fused(flat, [epilogues.fused, sweeps.swept]))
    flat = building.rewritten(flat, precision.widened) if is_narrowed else flat
    flat = building.rewritten(flat, products.restrided)
    flat = flat if arguments is None else folding.with_packing(flat, arguments, copied_bytes)
    flat = building.rewritten(separable.joined(flat), prologues.absorb)
    return building.rewritten(flat, _without_reshapes)


def rewrite_in_bfloat16(jaxpr: Jaxpr, *args: Any) -> Jaxpr:
    return rewrite(jaxpr, *args, may_round=True)


# An accelerated function around this one must not take it over, and lose the option.
flattening.KEPT_APART.add(rewrite_in_bfloat16)


def _without_reshapes(graph: Graph, eqn: JaxprEqn) -> JaxprEqn | None:
    """Only sizes matter to a kernel. XLA would compute an array anew for each of its shapes."""

    def unshaped(atom: Atom) -> Atom:
        while reshape := graph.producer(atom, "reshape", "squeeze"):
            if not (move := graph.move(atom)) or not move[1].is_whole:
                break
            atom = reshape.invars[0]
        return atom

    return eqn.replace(invars=[*map(unshaped, eqn.invars)]) if primitive.chosen(eqn) else None
