"""The pass that moves a CPU program onto our kernels."""

from collections.abc import Callable, Iterable

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import convolutions, padding, pools
from jaxkernels._src.accelerate.match import Context, Match, Replacement
from jaxkernels._src.epilogue import fusing
from jaxkernels._src.jaxprs import editing, flattening

_MATCHERS: dict[str, Callable[[JaxprEqn, Context], Match]] = {
    "conv_general_dilated": convolutions.convolution,
    "dot_general": convolutions.dense,
    "reduce_window_max": pools.reduce_window,
    "reduce_window_sum": pools.reduce_window,
    "select_and_scatter_add": pools.maximum_gradient,
}


def context_of(flat: Jaxpr, arguments: Iterable[Var] | None = None) -> Context:
    varying = None if arguments is None else editing.depending_on(flat, arguments)
    names = {eqn.primitive.name for eqn in flat.eqns}
    has_convolution = not names.isdisjoint({"conv_general_dilated", "native_convolution"})
    return Context(editing.producers(flat), varying, has_convolution)


def match(eqn: JaxprEqn, context: Context) -> Match | None:
    """`None` if `eqn` is no layer that this pass takes."""
    if layer := fusing.chosen_layer(eqn):
        return convolutions.own_layer(eqn, layer)
    matcher = _MATCHERS.get(eqn.primitive.name)
    return matcher(eqn, context) if matcher else None


def rewrite(jaxpr: Jaxpr, arguments: Iterable[Var] | None = None) -> Jaxpr:
    """`jaxpr` on our kernels. Given `arguments`, its other inputs are weights that do not change."""
    flat = flattening.flattened(jaxpr)
    builder, context = flattening.Builder(flat), context_of(flat, arguments)
    for eqn in flat.eqns:
        if isinstance(found := match(eqn, context), Replacement):
            builder.replace(eqn, found.function, *found.arguments)
        elif flattening.is_layer(eqn) and eqn.primitive.name != "shard_map":
            builder.keep(editing.with_bodies(eqn, rewrite))
        else:
            builder.keep(eqn)
    return fusing.fused(padding.absorbed(builder.finish()))
