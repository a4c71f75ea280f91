"""`jaxkernels.accelerate`, beside the layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jaxkernels._src.accelerate import api

_P = ParamSpec("_P")
_Result = TypeVar("_Result")


def accelerate(fun: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """The same as `jaxkernels.accelerate`, for functions that change NNX modules.

    As under `nnx.jit`, changes to the NNX objects among the arguments are kept. So a training step
    can update the parameters, the batch statistics and the optimizer in place.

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
    return api.accelerate(fun)
