"""Hand-written backward passes that keep forward mode, vmap and higher derivatives.

`jax.custom_vjp` gives up jvp, and `linear_call` cannot be vmapped. So a linear map and its
transpose are one primitive here, whose transpose is the same primitive with the two swapped.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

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


def with_gradient(
    forward: Function, backward: Callable[..., Arrays], *args: jax.Array
) -> jax.Array:
    """`forward(*args)`; reverse mode calls `backward(g, *args)` for the gradient of each argument.

    Forward mode and higher derivatives differentiate the two functions as they are written.
    """
    function = jax.custom_jvp(forward)

    def jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def push(fixed: Arrays, tangents: Arrays) -> Arrays:
            def of_moving(*values: jax.Array) -> jax.Array:
                moved = dict(zip(moving, values, strict=True))
                return forward(*(moved.get(i, value) for i, value in enumerate(fixed)))

            return [jax.jvp(of_moving, [fixed[i] for i in moving], list(tangents))[1]]

        def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
            return only(moving, backward, *cotangents, *fixed)

        (tangent,) = linear_map(push, pull, primals, [tangents[i] for i in moving])
        return function(*primals), tangent

    function.defjvp(jvp, symbolic_zeros=True)
    return function(*varying_alike(args))


def only(wanted: Sequence[int], function: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """The `wanted` results of `function(*args)`. XLA alone would leave the others in a loop."""
    closed = jax.make_jaxpr(function)(*args)
    used = [i in wanted for i in range(len(closed.out_avals))]
    jaxpr, _ = partial_eval.dce_jaxpr(closed.jaxpr, used, instantiate=True)
    results: Arrays = jax.core.eval_jaxpr(jaxpr, closed.consts, *args)
    return results


def varying_alike(tree: _Tree) -> _Tree:
    """Under `shard_map`, marks all as varying, so that JAX sums a shared weight's gradient."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(tree)]
    axes = frozenset().union(*varying)

    def cast(x: jax.Array) -> jax.Array:
        missing = tuple(axes - jax.typeof(x).manual_axis_type.varying)
        return lax.pcast(x, missing, to="varying") if missing else x

    result: _Tree = jax.tree.map(cast, tree)
    return result


_Map = Callable[[Arrays, Arrays], Arrays]
_linear_p = Primitive("linear_map")
_linear_p.multiple_results = True


def linear_map(apply: _Map, transpose: _Map, fixed: Arrays, xs: Arrays) -> Arrays:
    # jit lets the shape rule and the lowering share one trace.
    maps = jax.jit(apply), jax.jit(transpose)
    results: Arrays = _linear_p.bind(*fixed, *xs, maps=maps, fixed=len(fixed))
    return results


def _evaluate(*args: Any, maps: tuple[Any, Any], fixed: int) -> Any:
    return maps[0](args[:fixed], args[fixed:])


def _shapes(*args: Any, maps: tuple[Any, Any], fixed: int) -> Any:
    jaxpr = maps[0].trace(args[:fixed], args[fixed:]).jaxpr
    return jaxpr.out_avals, jaxpr.effects


def _jvp(primals: Any, tangents: Any, *, maps: tuple[Any, Any], fixed: int) -> Any:
    results = _linear_p.bind(*primals, maps=maps, fixed=fixed)
    dxs = [ad.instantiate_zeros(tangent) for tangent in tangents[fixed:]]
    changes = _linear_p.bind(*primals[:fixed], *dxs, maps=maps, fixed=fixed)
    if all(isinstance(tangent, ad.Zero) for tangent in tangents[:fixed]):
        return results, changes
    _, through_fixed = jax.jvp(
        lambda *values: maps[0](values, tuple(primals[fixed:])),
        list(primals[:fixed]),
        [ad.instantiate_zeros(tangent) for tangent in tangents[:fixed]],
    )
    return results, [a + b for a, b in zip(changes, through_fixed, strict=True)]


def _transpose(cotangents: Any, *args: Any, maps: tuple[Any, Any], fixed: int) -> Any:
    gs = map(ad.instantiate_zeros, cotangents)
    results = _linear_p.bind(*args[:fixed], *gs, maps=maps[::-1], fixed=fixed)
    return [None] * fixed + [
        result if ad.is_undefined_primal(x) else None
        for result, x in zip(results, args[fixed:], strict=True)
    ]


def _batch(args: Any, axes: Any, *, maps: tuple[Any, Any], fixed: int) -> Any:
    size = next(x.shape[axis] for x, axis in zip(args, axes, strict=True) if axis is not None)
    xs = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(args[fixed:], axes[fixed:], strict=True)
    ]
    apply, transpose = (jax.vmap(f, (tuple(axes[:fixed]), 0)) for f in maps)
    results = linear_map(apply, transpose, args[:fixed], xs)
    return results, [0] * len(results)


_linear_p.def_impl(_evaluate)
_linear_p.def_effectful_abstract_eval(_shapes)
mlir.register_lowering(_linear_p, mlir.lower_fun(_evaluate, multiple_results=True))
ad.primitive_jvps[_linear_p] = _jvp
ad.primitive_transposes[_linear_p] = _transpose
batching.primitive_batchers[_linear_p] = _batch
