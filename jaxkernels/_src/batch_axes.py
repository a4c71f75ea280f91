"""Lets code that knows one batch axis serve any number. Works on JAX and NumPy arrays alike."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax

_Result = TypeVar("_Result")


def as_one(function: Callable[..., _Result], example_ndim: int, *arrays: Any) -> _Result:
    """`function(*arrays)`, with the batch axes joined before and parted again in each result.

    They are the axes of `arrays[0]` ahead of its last `example_ndim`, and every array has them.
    """
    batch = arrays[0].shape[:-example_ndim]
    if len(batch) == 1:
        return function(*arrays)
    joined = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[len(batch) :]), arrays)
    result: _Result = jax.tree.map(lambda y: y.reshape((*batch, *y.shape[1:])), function(*joined))
    return result
