"""Takes over the maxima and sums of `reduce_window`, and their gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxkernels._src import arguments
from jaxkernels._src.accelerate.rules import match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import type_of
from jaxkernels._src.native import primitive
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.pool import api, tables
from jaxkernels._src.ops.pool.native import scatter
from jaxkernels._src.taps.native import limits
from jaxkernels._src.windows import Sliding

_FEW_ELEMENTS = 1 << 12
# With fewer channels, a channels-first image is better left as it is.
_MANY_CHANNELS = 8


@dataclasses.dataclass(frozen=True)
class _Pool:
    """A window that slides along neighbouring axes, from `first` on."""

    first: int
    axes: tuple[Sliding, ...]
    # Whether the axis ahead of them is moved behind them, where the convolutions have it.
    moves_channels: bool

    def apply(self, function: Callable[..., jax.Array], *images: jax.Array) -> jax.Array:
        """`function` of `images` as `(N, *spatial, C)`, with its result in their form again."""
        first, rank = self.first - self.moves_channels, len(self.axes)
        if self.moves_channels:
            images = tuple(jnp.moveaxis(image, first, -1) for image in images)
        before, after = images[0].shape[:first], images[0].shape[first + rank :]
        shapes = [(math.prod(before), *i.shape[first:][:rank], math.prod(after)) for i in images]
        y = function(*map(jnp.reshape, images, shapes))
        y = y.reshape(*before, *y.shape[1:-1], *after)
        return jnp.moveaxis(y, -1, first) if self.moves_channels else y

    def run(self, function: Callable[..., jax.Array], x: jax.Array) -> jax.Array:
        return function(
            x,
            [axis.kernel for axis in self.axes],
            stride=[axis.stride for axis in self.axes],
            padding=[(axis.low, axis.high) for axis in self.axes],
            dilation=[axis.dilation for axis in self.axes],
        )


def _axes(eqn: JaxprEqn, x: Any, y: Any) -> list[Sliding]:
    params = eqn.params
    steps = params["window_strides"], params.get("window_dilation", [1] * x.ndim)
    sides = zip(*params["padding"], strict=True)
    fields = zip(x.shape, params["window_dimensions"], *steps, *sides, y.shape, strict=True)
    return [Sliding(*map(int, axis)) for axis in fields]


def _pool(eqn: JaxprEqn, axes: Sequence[Sliding], context: Context) -> _Pool | str:
    x = type_of(eqn.invars[-1])
    active = [i for i, a in enumerate(axes) if (a.kernel, a.stride, a.low, a.high) != (1, 1, 0, 0)]
    if not active or active[-1] - active[0] >= arguments.MAX_RANK:
        return f"the kernels take 1 to {arguments.MAX_RANK} neighbouring axes"
    own = tuple(axes[active[0] : active[-1] + 1])
    if any(a.low < 0 or tables.may_be_empty(a) for a in own):
        return "it crops, or has a window of nothing but padding"
    if max(eqn.params.get("base_dilation", [1])) > 1:
        return "the kernels have no base dilation"
    sizes = [math.prod(getattr(a, side) for a in axes) for side in ("size", "out")]
    if max(sizes) > arguments.MAX_IMAGE_ELEMENTS:
        return "it has more than 2**31 - 1 elements"
    reason = limits.refusal(x, [(a.size, a.out, a.kernel) for a in own])
    if reason := reason or match.refusal(eqn, is_tiny=sum(sizes) <= _FEW_ELEMENTS):
        return reason
    is_first = active[0] > 0 and active[-1] == len(axes) - 1
    moves = is_first and context.has_convolution and axes[active[0] - 1].size >= _MANY_CHANNELS
    return _Pool(active[0], own, moves)


def _type_refusal(eqn: JaxprEqn) -> str | None:
    return instructions.refusal(None, *map(type_of, (*eqn.invars, *eqn.outvars)))


_sum = functools.partial(api.avg_pool, divisor=1)


def reduce_window(eqn: JaxprEqn, context: Context) -> Match:
    if reason := _type_refusal(eqn):
        return reason
    is_sum = eqn.primitive.name == "reduce_window_sum"
    if is_sum and (gradient := _sum_gradient(eqn, context)):
        return gradient
    pool = _pool(eqn, _axes(eqn, *map(type_of, (*eqn.invars, *eqn.outvars))), context)
    if isinstance(pool, str):
        return pool
    run = functools.partial(pool.run, _sum if is_sum else api.max_pool)
    return Replacement(functools.partial(pool.apply, run), eqn.invars)


def _sum_gradient(eqn: JaxprEqn, context: Context) -> Replacement | None:
    """JAX writes a strided sum's gradient as an unstrided sum of the cotangent, spread by `pad`."""
    pad = context.graph.producer(eqn.invars[0], "pad")
    if not pad or context.graph.constant(pad.invars[1]) != 0:
        return None
    g, result = type_of(pad.invars[0]), type_of(eqn.outvars[0])
    axes = []
    for i, a in enumerate(_axes(eqn, type_of(eqn.invars[0]), result)):
        low, high, between = map(int, pad.params["padding_config"][i])
        if a.stride > 1 or min(low, high) < 0 or not g.size:
            return None
        low, stride = a.span - 1 - low - a.low, between + 1
        high = (g.shape[i] - 1) * stride + a.span - low - a.out
        axes.append(Sliding(a.out, a.kernel, stride, a.dilation, low, high, g.shape[i]))
    pool = _pool(eqn, axes, context)
    if isinstance(pool, str):
        return None

    def transposed(g: jax.Array) -> Any:
        image = jnp.zeros_like(g, shape=(len(g), *(a.size for a in pool.axes), g.shape[-1]))
        return jax.linear_transpose(functools.partial(pool.run, _sum), image)(g)[0]

    return Replacement(functools.partial(pool.apply, transposed), pad.invars[:1])


def maximum_gradient(eqn: JaxprEqn, context: Context) -> Match:
    if reason := _type_refusal(eqn):
        return reason
    g, x = map(type_of, eqn.invars)
    pool = _pool(eqn, _axes(eqn, x, g), context)
    if isinstance(pool, str):
        return pool
    taps = math.prod(axis.kernel for axis in pool.axes)
    if eqn.params["select_prim"].name != "ge" or taps > scatter.MAX_TAPS:
        return f"the kernel takes maxima of at most {scatter.MAX_TAPS} elements"

    def run(g: jax.Array, x: jax.Array) -> jax.Array:
        return primitive.run(scatter.MaximumGradient(pool.axes, x.shape[-1]), g, x)[0]

    return Replacement(functools.partial(pool.apply, run), eqn.invars)
