"""Brings a convolution of 1 to 3 spatial axes to the CPU's products, which take 2 or 3."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src.ops.conv.products import Product
from jaxkernels._src.windows import UNIT_AXIS


def run(product: Product, x: jax.Array, weight: jax.Array, *epilogue: Any) -> jax.Array:
    """`product.run`, with a signal as an image of one row."""
    spec = product.spec
    if len(spec.axes) > 1:
        return product.run(x, weight, *epilogue)
    height, kernel_height = (2, 2) if spec.channels_first else (1, 0)
    planar = dataclasses.replace(spec, axes=(UNIT_AXIS, *spec.axes))
    x, weight = jnp.expand_dims(x, height), jnp.expand_dims(weight, kernel_height)
    return dataclasses.replace(product, spec=planar).run(x, weight, *epilogue).squeeze(height)
