"""Takes over the maxima and sums of `reduce_window`, and their gradients."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from jaxkernels._src import arguments
from jaxkernels._src.accelerate.rules import images, match
from jaxkernels._src.accelerate.rules.match import Context, Match
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, type_of, types_of
from jaxkernels._src.native import primitive
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.pool import api, tables
from jaxkernels._src.ops.pool.native import scatter
from jaxkernels._src.ops.pool.spec import PoolSpec
from jaxkernels._src.taps.native import layer, limits
from jaxkernels._src.windows import Sliding

# Sums of bytes are taken in float32, which holds those of so many exactly.
_MAX_SUMMED_BYTES = 1 << 16


@dataclasses.dataclass(frozen=True)
class _Pool:
    """A window that slides along neighbouring axes."""

    spatial: images.Spatial
    axes: tuple[Sliding, ...]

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
    reason = limits.table_refusal((a.size, a.out, a.kernel) for a in own)
    if reason := reason or match.refusal(eqn, is_tiny=sum(sizes) <= images.FEW_ELEMENTS):
        return reason
    return _Pool(images.Spatial.of(x.shape, active, context), own)


def _type_refusal(eqn: JaxprEqn) -> str | None:
    types = types_of(eqn)
    return instructions.refusal(None, *types) or limits.refusal(types[0])


_sum = functools.partial(api.avg_pool, divisor=1)


def _of_bytes(eqn: JaxprEqn, image: Atom, context: Context, *, is_sum: bool) -> Match:
    result = type_of(eqn.outvars[0])
    pool = _pool(eqn, _axes(eqn, type_of(image), result), context)
    if isinstance(pool, str):
        return pool
    if is_sum and math.prod(axis.kernel for axis in pool.axes) > _MAX_SUMMED_BYTES:
        return f"the kernel adds at most {_MAX_SUMMED_BYTES} integers"
    taps = [*tables.sliding(PoolSpec(pool.axes, False, None)).values()]
    name = "sum pool" if is_sum else "max pool"
    run = functools.partial(layer.run, name, taps, result.dtype, adds=is_sum)
    return Replacement(functools.partial(pool.spatial.apply, run), [image])


def reduce_window(eqn: JaxprEqn, context: Context) -> Match:
    image, is_sum = eqn.invars[0], eqn.primitive.name == "reduce_window_sum"
    if type_of(image).dtype in (np.int16, np.int32):
        widening = context.graph.producer(image, "convert_element_type")
        image = widening.invars[0] if widening else image
    if type_of(image).dtype in limits.BYTES:
        return _of_bytes(eqn, image, context, is_sum=is_sum)
    if reason := _type_refusal(eqn):
        return reason
    if is_sum and (gradient := _sum_gradient(eqn, context)):
        return gradient
    pool = _pool(eqn, _axes(eqn, *types_of(eqn)), context)
    if isinstance(pool, str):
        return pool
    run = functools.partial(pool.run, _sum if is_sum else api.max_pool)
    return Replacement(functools.partial(pool.spatial.apply, run), eqn.invars)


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

    return Replacement(functools.partial(pool.spatial.apply, transposed), pad.invars[:1])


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

    return Replacement(functools.partial(pool.spatial.apply, run), eqn.invars)
