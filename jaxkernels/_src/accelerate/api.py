"""Whole functions on our kernels."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.accelerate import libraries, prepared
from jaxkernels._src.accelerate.rewrite import rewrite, rewrite_in_bfloat16
from jaxkernels._src.graph import deferred

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def check_callable(name: str, fun: object) -> None:
    if not callable(fun):
        raise TypeError(f"{name} takes a function, got {type(fun).__name__}")


def rewrite_for(precision: object) -> Callable[..., Any]:
    """The pass for the option `precision`, which may also be the type `jnp.bfloat16`."""
    is_type = isinstance(precision, type | np.dtype)
    name = np.dtype(precision).name if is_type else precision  # type: ignore[call-overload]
    return (
        rewrite_in_bfloat16 if arguments.choice("precision", name, (None, "bfloat16")) else rewrite
    )


def _call(trace: Callable[[Callable[[], Any]], Any], fun: Any, args: Any, kwargs: Any) -> Any:
    """`trace(lambda: fun(*args, **kwargs))`, with changes to NNX and Keras state kept."""
    if libraries.has_keras():
        trace = functools.partial(libraries.keras().keeping_assignments, trace)
    if libraries.has_nnx():
        return libraries.nnx().call(trace, fun, args, kwargs)
    return trace(lambda: fun(*args, **kwargs))


def accelerate(
    fun: Callable[_P, _Result], *, precision: Literal["bfloat16"] | None = None
) -> Callable[_P, _Result]:
    """Runs the layers of any JAX function on our CPU kernels.

    By default it changes the function's speed and nothing else. It takes convolutions, matrix
    products, attention, pools and resizes, with the norms and the elementwise work between them.
    Whatever it does not know stays as it was, and so does the whole program on a GPU or TPU, under
    `jax.export` and in a `jit` over several devices.

    It is no `jit`, and works inside or outside `jit`, `grad`, `jvp`, `vmap`, `remat` and
    `shard_map`. Put it around a whole training step, so that it sees both passes at once.

    Args:
      fun: a function that JAX can trace. Arguments and results that are no arrays pass through
        untraced. Changes to Flax NNX objects among the arguments are kept, as under `nnx.jit`, and
        so are assignments to Keras variables.
      precision: `"bfloat16"` lets float32 convolutions, matrix products and attention round their
        operands to bfloat16, where this processor is faster so. Sums and results keep their type.

    Returns:
      A function with the same signature, and the same results up to rounding.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> @jax.jit
      ... @jk.accelerate
      ... def layer(x, weight):
      ...     return jax.nn.relu(jax.lax.conv(x, weight, (1, 1), "VALID") - 70)
      >>> layer(jnp.ones((1, 8, 16, 16)), jnp.ones((8, 8, 3, 3))).max().item()
      2.0
    """
    check_callable("accelerate", fun)
    rewriting = rewrite_for(precision)
    if libraries.has_keras():
        libraries.keras().renew_step(fun)

    @functools.wraps(fun, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        result: _Result = _call(functools.partial(deferred.call, rewriting), fun, args, kwargs)
        return result

    return accelerated


def prepare(
    fun: Callable[..., _Result], *weights: Any, precision: Literal["bfloat16"] | None = None
) -> Callable[..., _Result]:
    """The jitted and accelerated `fun` for inference, with `weights` bound.

    The work that depends on the weights alone is done once: a normalisation's vectors, Winograd's
    transform, and packing for the kernels. The result compiles once for each shape, as `jit` does,
    and may be called from many threads. It may also be jitted, mapped, differentiated or exported.

    `run` gives what `fun` would have given when `prepare` was called, or raises a `ValueError`: if
    a closure, a global or a plain object has changed when it meets a new shape, or if `fun` changes
    state that it also reads, as dropout does in training.

    Args:
      fun: a function or a callable model. The arrays of a pytree, an NNX module or a Keras model
        count as weights, also through a method or a `functools.partial`.
      weights: its first arguments. Later changes to them have no effect.
      precision: as for `accelerate`.

    Returns:
      `run`, for which `run(*args)` is `fun(*weights, *args)`. Numbers among `args` are traced,
      while flags, strings and other objects without arrays are static. NNX objects among them
      are changed as under `nnx.jit`.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> def layer(weight, x):
      ...     return jax.lax.conv(x, weight, (1, 1), "VALID")
      >>> run = jk.prepare(layer, jnp.ones((8, 8, 3, 3)))
      >>> run(jnp.ones((1, 8, 16, 16))).max().item()
      72.0
    """
    check_callable("prepare", fun)
    return prepared.Prepared(fun, weights, rewrite_for(precision))
