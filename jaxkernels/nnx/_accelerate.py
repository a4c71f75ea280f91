"""`jaxkernels.accelerate` for functions that change NNX modules."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from flax import nnx

from jaxkernels._src.accelerate import api

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def accelerate(fun: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """As `jaxkernels.accelerate`, and changes to the NNX objects among the arguments are kept.

    It is to that function what `nnx.jit` is to `jax.jit`. A training step needs it, since that
    updates the parameters, the batch statistics and the optimizer in place.

    Args:
      fun: a function that takes modules, optimizers or other NNX objects, or a module itself.

    Returns:
      A function with the same signature, results and effects on its arguments.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import jaxkernels.nnx
      >>> norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
      >>> step = nnx.jit(jaxkernels.nnx.accelerate(lambda norm, x: norm(x)))
      >>> _ = step(norm, jnp.ones((4, 3)))
      >>> norm.mean[...].tolist()
      [0.5, 0.5, 0.5]
    """
    if not callable(fun):
        raise TypeError(f"accelerate takes a function, got {type(fun).__name__}")
    # A module that is called, or whose method is, is an argument like the others.
    owner = getattr(fun, "__self__", fun)
    module = owner if isinstance(owner, nnx.Module) else None

    def call(module: Any, args: Any, kwargs: Any) -> Any:
        if module is None:
            return fun(*args, **kwargs)
        return (module if owner is fun else getattr(module, fun.__name__))(*args, **kwargs)

    lifted: Any = nnx.split_inputs(api.accelerate(nnx.merge_inputs(call)))

    @functools.wraps(fun, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        result: _Result = lifted(module, args, kwargs)
        return result

    return accelerated
