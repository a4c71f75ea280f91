"""The pass that moves a CPU program onto our kernels."""

from collections.abc import Callable, Iterable, Iterator

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import blocks, convolutions, padding, pools
from jaxkernels._src.accelerate.match import Context, Match, Replacement
from jaxkernels._src.expr import fusing, grouping
from jaxkernels._src.graph import editing, flattening, sharing
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import layers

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


def rewrite(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` on our kernels."""
    return blocks.joined(layer_by_layer(jaxpr))


def layer_by_layer(jaxpr: Jaxpr, arguments: Iterable[Var] | None = None) -> Jaxpr:
    """With a kernel for each layer. Given `arguments`, the other inputs are fixed weights."""
    flat = sharing.shared(flattening.flattened(jaxpr))
    builder, context = flattening.Builder(flat), context_of(flat, arguments)
    for eqn in flat.eqns:
        if isinstance(found := match(eqn, context), Replacement):
            builder.replace(eqn, found.function, *found.arguments)
        elif flattening.is_layer(eqn) and eqn.primitive.name != "shard_map":
            builder.keep(editing.with_bodies(eqn, rewrite))
        else:
            builder.keep(eqn)
    fused = fusing.fused(padding.absorbed(builder.finish()))
    # A program without a convolution, such as a transformer, is left to XLA's own fusion.
    images = set(_images(fused)) if context.has_convolution and not fused.effects else set()
    return grouping.swept(fused, images) if images else fused


def _images(jaxpr: Jaxpr) -> Iterator[Var]:
    """The results of kernels, other than weights' gradients."""
    for eqn in jaxpr.eqns:
        is_chosen = primitive.is_chosen(eqn)
        is_gradient = isinstance(eqn.params.get("operation"), layers.WeightGradient)
        yield from eqn.outvars if is_chosen and not is_gradient else ()
