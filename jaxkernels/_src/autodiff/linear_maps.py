"""Linear maps with hand-written transposes, which keep forward mode, vmap and higher derivatives.

`jax.custom_vjp` gives up jvp, and `linear_call` cannot be vmapped. So a linear map and its
transpose are one primitive here, whose transpose is the same primitive with the two swapped.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkernels._src.graph import checks

Function = Callable[..., jax.Array]
Arrays = Sequence[jax.Array]
_Tree = TypeVar("_Tree")


def linear(apply: Function, transpose: Function, x: jax.Array, *fixed: jax.Array) -> jax.Array:
    """`apply(x, *fixed)`, which is linear in `x`; reverse mode calls `transpose(g, *fixed)`.

    Neither function may close over a traced value.
    """
    (result,) = linear_map(
        lambda fixed, xs: [apply(*xs, *fixed)],
        lambda fixed, gs: [transpose(*gs, *fixed)],
        *varying_alike((fixed, [x])),
    )
    return result


def varying_alike(tree: _Tree) -> _Tree:
    """Under `shard_map`, marks all as varying, so that JAX sums a shared weight's gradient."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)]
    axes = frozenset().union(*varying)

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axes - jax.typeof(x).manual_axis_type.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    result: _Tree = jax.tree.map(cast, tree)
    return result


# Takes the fixed arrays, and those that it is linear in.
Map = Callable[[Arrays, Arrays], Arrays]


class _Maps(NamedTuple):
    apply: Any
    transpose: Any
    types: tuple[Any, ...] = ()


_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True


def linear_map(
    apply: Map, transpose: Map, fixed: Arrays, xs: Arrays, *, types: Sequence[Any] = ()
) -> Arrays:
    """`apply(fixed, xs)`. Given the `types` of its results, reverse mode never traces `apply`."""
    # jit lets the shape rule and the lowering share one trace.
    maps = _Maps(jax.jit(apply), jax.jit(transpose), tuple(types))
    results: Arrays = _linear_p.bind(*fixed, *xs, maps=maps, fixed=len(fixed))
    return results


def _evaluate(*args: Any, maps: _Maps, fixed: int) -> Any:
    return maps.apply(args[:fixed], args[fixed:])


def _shapes(*args: Any, maps: _Maps, fixed: int) -> Any:
    if maps.types:
        return maps.types, frozenset()
    jaxpr = maps.apply.trace(args[:fixed], args[fixed:]).jaxpr
    return jaxpr.out_avals, jaxpr.effects


def _jvp(primals: Any, tangents: Any, *, maps: _Maps, fixed: int) -> Any:
    results = _linear_p.bind(*primals, maps=maps, fixed=fixed)
    dxs = [ad.instantiate_zeros(tangent) for tangent in tangents[fixed:]]
    changes = _linear_p.bind(*primals[:fixed], *dxs, maps=maps, fixed=fixed)
    if all(isinstance(tangent, ad.Zero) for tangent in tangents[:fixed]):
        return results, changes
    _, through_fixed = jax.jvp(
        lambda *values: maps.apply(values, tuple(primals[fixed:])),
        list(primals[:fixed]),
        [ad.instantiate_zeros(tangent) for tangent in tangents[:fixed]],
    )
    return results, [a + b for a, b in zip(changes, through_fixed, strict=True)]


def _transpose(cotangents: Any, *args: Any, maps: _Maps, fixed: int) -> Any:
    gs = map(ad.instantiate_zeros, cotangents)
    swapped = _Maps(maps.transpose, maps.apply)
    results = _linear_p.bind(*args[:fixed], *gs, maps=swapped, fixed=fixed)
    return [None] * fixed + [
        result if ad.is_undefined_primal(x) else None
        for result, x in zip(results, args[fixed:], strict=True)
    ]


def _batch(mapped: Any, args: Any, axes: Any, *, maps: _Maps, fixed: int) -> Any:
    if all(axis is None for axis in axes):
        results = _linear_p.bind(*args, maps=maps, fixed=fixed)
        return results, [None] * len(results)
    fixed_axes, x_axes = tuple(axes[:fixed]), tuple(axes[fixed:])
    # An `x` that the examples share is not copied for each, and its cotangent is their sum.
    apply = jax.vmap(maps.apply, (fixed_axes, x_axes))

    def transpose(fixed: Arrays, gs: Arrays) -> Arrays:
        parts = jax.vmap(maps.transpose, (fixed_axes, 0))(fixed, gs)
        return [
            part.sum(0) if axis is None else jnp.moveaxis(part, 0, axis)
            for part, axis in zip(parts, x_axes, strict=True)
        ]

    results = linear_map(apply, transpose, args[:fixed], args[fixed:])
    return results, [0] * len(results)


_linear_p.def_impl(_evaluate)
_linear_p.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.fancy_primitive_batchers[_linear_p] = _batch
checks.check_results(_linear_p)
