"""Runs passes over uint8 images, on the native kernel where it can."""

import jax
import numpy as np

from jaxkernels._src import isolation
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.interpolate.fixed_point import native
from jaxkernels._src.ops.interpolate.fixed_point.passes import Recipe


def resize(name: str, recipe: Recipe, x: jax.Array) -> jax.Array:
    """Applies the recipe's passes in order to `(N, H, W, C)`: uint8, unless they only pick."""
    passes, shape = recipe.passes(), x.shape

    def portable(x: jax.Array) -> jax.Array:
        for step in passes:
            x = isolation.isolated_on_cpu(step, x)
        return x

    if not passes or x.dtype != np.uint8:
        return portable(x)
    for step in passes:
        shape = step.shape(shape)
    kernels = Kernels(name, None, native, recipe, defers_xla=True)
    return kernels.forward(portable, jax.ShapeDtypeStruct(shape, np.uint8), x)
