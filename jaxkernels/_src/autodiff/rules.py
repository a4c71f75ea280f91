"""Gives a function the derivatives of another, or a backward pass of its own."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from jaxkernels._src.autodiff.linear_maps import Arrays, linear_map, varying_alike

Function = Callable[..., Any]


def partial_jvp(
    function: Function, primals: Arrays, tangents: Mapping[int, jax.Array]
) -> tuple[Any, Any]:
    """`jax.jvp` with respect to the arguments whose positions are the keys of `tangents`."""

    def of_moving(moved: dict[int, jax.Array]) -> Any:
        return function(*(moved.get(i, value) for i, value in enumerate(primals)))

    value, change = jax.jvp(of_moving, [{i: primals[i] for i in tangents}], [dict(tangents)])
    return value, change


def differentiated_as(twin: Function, kernel: Function, *, keep_value: bool = True) -> Function:
    """`kernel`, with the derivatives of `twin`, which computes the same.

    Without `keep_value`, a call that is differentiated takes its value from `twin` too.
    """
    function = jax.custom_jvp(kernel)

    def jvp(primals: Sequence[jax.Array], tangents: Sequence[Any]) -> tuple[Any, Any]:
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        value, change = partial_jvp(twin, primals, moving)
        return function(*primals) if keep_value else value, change

    function.defjvp(jvp, symbolic_zeros=True)
    return function


def with_gradient(
    forward: Function,
    backward: Callable[..., Arrays],
    *args: jax.Array,
    twin: Function | None = None,
) -> jax.Array:
    """`forward(*args)`; reverse mode calls `backward(g, *args)` for the gradient of each argument.

    Forward mode and higher derivatives differentiate the two functions as they are written. If
    they are kernels that JAX cannot look into, `twin` computes what `forward` does and stands in.
    """
    plain = twin or forward
    if twin is not None:
        forward = differentiated_as(twin, forward)
        backward = differentiated_as(lambda g, *args: list(jax.vjp(twin, *args)[1](g)), backward)
    function = jax.custom_jvp(forward)

    def jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, SymbolicZero)]

        def push(fixed: Arrays, tangents: Arrays) -> Arrays:
            return [partial_jvp(plain, fixed, dict(zip(moving, tangents, strict=True)))[1]]

        def pull(fixed: Arrays, cotangents: Arrays) -> Arrays:
            return only(moving, backward, *cotangents, *fixed)

        y, changes = function(*primals), [tangents[i] for i in moving]
        return y, linear_map(push, pull, primals, changes, types=[jax.typeof(y)])[0]

    function.defjvp(jvp, symbolic_zeros=True)
    result: jax.Array = function(*varying_alike(args))
    return result


def only(wanted: Sequence[int], function: Callable[..., Arrays], *args: jax.Array) -> Arrays:
    """The `wanted` results of `function(*args)`. XLA alone would leave the others in a loop."""
    closed = jax.make_jaxpr(function)(*args)
    used = [i in wanted for i in range(len(closed.out_avals))]
    # Older JAX wraps a jaxpr to give it constants.
    whole = closed if isinstance(closed, Jaxpr) else closed.jaxpr
    jaxpr, _ = partial_eval.dce_jaxpr(whole, used, instantiate=True)
    results: Arrays = jax.core.eval_jaxpr(jaxpr, closed.consts, *args)
    return results
