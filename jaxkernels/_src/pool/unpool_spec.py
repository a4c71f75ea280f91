"""Validation of `max_unpool`'s arguments."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.pool import spec as specs


def parse(
    x: arguments.Array, indices: arguments.Array, size: object, data_format: object
) -> specs.AdaptiveSpec:
    spec = specs.parse_adaptive(x, size, data_format, integers=True)
    if not jnp.issubdtype(arguments.array_type("indices", indices, integers=True), jnp.integer):
        raise TypeError(f"indices has type {indices.dtype}, but must have an integer type")
    if indices.shape != x.shape:
        raise ValueError(f"indices has shape {indices.shape}, but must have x's shape, {x.shape}")
    if not isinstance(indices, jax.core.Tracer) and indices.size:
        known = np.asarray(indices)
        for index in map(int, (known.min(), known.max())):
            if not -1 <= index < math.prod(spec.outs):
                raise ValueError(f"indices holds {index}, which is outside size={spec.outs}")
    return spec
