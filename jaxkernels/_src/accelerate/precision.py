"""Which layers multiply in bfloat16: those whose operands are that narrow, and those that may."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.accelerate.rules.match import Context
from jaxkernels._src.graph import building, narrowing, simplifying
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import kind, type_of, types_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive, target
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.conv import operands, primitives

_LAYERS = "conv_general_dilated", "dot_general"
_NARROWED = [jnp.bfloat16, jnp.bfloat16, jnp.float32]


def _is_precise(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a layer that names a precision above the default."""
    if isinstance(own := primitive.operation_of(eqn), primitives.Product):
        return not operands.may_round(own.spec.precision)
    return kind(eqn) in _LAYERS and not operands.may_round(eqn.params["precision"])


def _gains(eqn: JaxprEqn) -> bool:
    """Whether `eqn` sums enough channels to fill a dot."""
    if isinstance(own := primitive.operation_of(eqn), primitives.Product):
        return own.spec.in_channels > own.spec.groups
    if kind(eqn) != "conv_general_dilated":
        return True
    inputs = type_of(eqn.invars[1]).shape[eqn.params["dimension_numbers"].rhs_spec[1]]
    is_depthwise = inputs == 1 < eqn.params["feature_group_count"]
    return not (is_depthwise or eqn.params["batch_group_count"] > 1)


def narrowed(context: Context, may_round: bool, is_taken: Callable[[JaxprEqn], bool]) -> Jaxpr:
    """The program of `context`. `is_taken` says whether a kernel is going to run an equation."""
    graph = context.graph
    has_dot = instructions.choose(target.current(), "bfloat16", "bfloat16").depth > 1

    def change(eqn: JaxprEqn) -> Replacement | None:
        is_ours = eqn.primitive.name == "native_convolution"
        if not is_ours and kind(eqn) not in _LAYERS:
            return None
        if eqn.params.get("precision") is lax.DotAlgorithmPreset.BF16_BF16_F32:
            return narrowing.in_bfloat16(graph, eqn, may_round=True)
        rounds = may_round and not _is_precise(eqn) and _gains(eqn)
        found = narrowing.in_bfloat16(graph, eqn, may_round=rounds)
        is_wanted = found and has_dot and (id(eqn) in context.scores.equations or is_taken(eqn))
        return found if is_wanted else None

    narrow = building.replaced(graph, [(eqn, change(eqn)) for eqn in graph.eqns])
    if narrow is graph.jaxpr:
        return narrow
    narrow = simplifying.shared(narrow)
    return (
        narrowing.with_rounded_residuals(narrow, _is_precise) if may_round and has_dot else narrow
    )


def widened(_: Graph, eqn: JaxprEqn) -> Replacement | None:
    """Takes back the narrowing of a product that no sweep has taken after all.

    On JAX 0.10.2, XLA cannot run every product of bfloat16 operands into float32.
    """
    if kind(eqn) != "dot_general" or [t.dtype for t in types_of(eqn)] != _NARROWED:
        return None
    return Replacement(
        lambda *sides: eqn.primitive.bind(*(x.astype(jnp.float32) for x in sides), **eqn.params),
        eqn.invars,
    )
