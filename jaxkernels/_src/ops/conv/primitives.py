"""Convolution on CPU, as JAX sees it: a native kernel where one can run, and else XLA.

A convolution ties three arrays together: its input, its weight and its output. Any two give the
third, or its gradient, by a product that is linear in each. The derivatives of each product are
those same products, so every order runs as fast, and in as little memory, as the first.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxkernels._src import arguments, data_format
from jaxkernels._src.native import choice, primitive
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.ops.conv import cpu, layers, xla
from jaxkernels._src.ops.conv.problem import Problem
from jaxkernels._src.ops.conv.spec import ConvSpec
from jaxkernels._src.windows import UNIT_AXIS

# The operands of the product that gives each array.
_OPERANDS = {
    "output": ("input", "weight"),
    "input": ("output", "weight"),
    "weight": ("input", "output"),
}
# XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
_GROUPED_PENALTY = 16


@dataclasses.dataclass(frozen=True)
class Product:
    """Computes the array that `result` names from the other two."""

    name: str
    implementation: str | None
    spec: ConvSpec
    result: str
    dtype: np.dtype[Any]

    def has_batch(self, count: int) -> list[bool]:
        return [array != "weight" for array in (*_OPERANDS[self.result], self.result)]

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.spec.shape(self.result, arrays[0].shape[0]), self.dtype)]

    def is_tiny(self, *arrays: Shape) -> bool:
        spec = self.spec
        if jax.export.is_symbolic_dim(arrays[0].shape[0]):
            return False
        # XLA multiplies the zeros that it puts between a strided cotangent's pixels, too.
        pixels = math.prod(
            axis.out if self.result == "output" else max(axis.out, axis.size) for axis in spec.axes
        )
        products: int = arrays[0].shape[0] * pixels * math.prod(spec.shape("weight", 0))
        return products * (_GROUPED_PENALTY if spec.groups > 1 else 1) <= choice.FEW_PRODUCTS

    def on_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        spec, (a, b) = self.spec, arrays
        form = xla if self.is_tiny(Shape(a.shape, a.dtype)) else cpu
        if a.dtype != b.dtype or self.result == "weight":
            a, b = (array.astype(arguments.accumulation_dtype(a.dtype)) for array in (a, b))
        if self.result != "weight":
            sums = xla.sums(spec, a, b, transposed=self.result == "input", form=form.convolve)
            return [sums.astype(self.dtype)]
        x, windows = xla.with_windows(spec, data_format.to_channels_last(a, spec.channels_first))
        g = data_format.to_channels_last(b, spec.channels_first)
        gradient = form.weight_gradient(spec, x, g, windows).astype(self.dtype)
        return [jnp.moveaxis(gradient, (-1, -2), (0, 1)) if spec.channels_first else gradient]

    def as_layer(self, *arrays: Any) -> primitive.Chosen:
        dtypes = str(arrays[0].dtype), str(arrays[1].dtype)
        problem, shape = Problem.of(self.spec, arrays[0].shape[0], dtypes), arrays[-1].shape
        if self.result == "weight":
            return layers.weight_gradient(self.name, problem, shape, self.dtype)
        problem = problem.transposed if self.result == "input" else problem
        return layers.convolution(self.name, problem, shape, self.dtype)

    def write(self, *refs: Any) -> None:
        self.as_layer(*refs).write(*refs)

    def run(self, image: jax.Array, weight: jax.Array) -> jax.Array:
        spec = self.spec
        if len(spec.axes) > 1:
            return _bind(self, 0, image, weight)
        # XLA's forms take a signal as an image of one row.
        height, kernel_height = (2, 2) if spec.channels_first else (1, 0)
        planar = dataclasses.replace(spec, axes=(UNIT_AXIS, *spec.axes))
        arrays = jnp.expand_dims(image, height), jnp.expand_dims(weight, kernel_height)
        return dataclasses.replace(self, spec=planar).run(*arrays).squeeze(height)


def _bind(product: Product, depth: int, *arrays: jax.Array) -> jax.Array:
    if product.result == "input" and product.spec.boundary != "zeros":
        return _through_boundary(product, depth, *arrays)
    result: jax.Array = _product_p.bind(*arrays, operation=product, depth=depth)[0]
    return result


def _through_boundary(product: Product, depth: int, g: jax.Array, weight: jax.Array) -> jax.Array:
    """The gradient of the padded image, whose edges are then added to the pixels that they read."""
    spec, wide = product.spec, arguments.accumulation_dtype(product.dtype)
    padded = dataclasses.replace(product, spec=xla.after_boundary(spec), dtype=wide)

    def fold(sums: jax.Array) -> Any:
        pad = functools.partial(xla.with_boundary, spec, channels_first=spec.channels_first)
        image = jnp.zeros_like(sums, shape=spec.shape("input", sums.shape[0]))
        return jax.linear_transpose(pad, image)(sums)

    sums = _bind(padded, depth, g, weight)
    return primitive.over_depth(fold, depth, sums)[0].astype(product.dtype)


def _jvp(primals: Any, tangents: Any, *, operation: Product, depth: int) -> Any:
    y, (a, b), (da, db) = _bind(operation, depth, *primals), primals, tangents
    # The terms are added before they are rounded.
    wide = dataclasses.replace(operation, dtype=arguments.accumulation_dtype(y.dtype))
    pairs = [pair for pair in ((da, b), (a, db)) if not any(isinstance(x, ad.Zero) for x in pair)]
    terms = [_bind(wide, depth, *pair) for pair in pairs]
    return [y], [functools.reduce(jnp.add, terms).astype(y.dtype)]


def _transpose(cotangents: Any, *arrays: Any, operation: Product, depth: int) -> Any:
    g = ad.instantiate_zeros(cotangents[0])
    roles, wide = _OPERANDS[operation.result], arguments.accumulation_dtype(g.dtype)
    known = dict(zip(roles, arrays, strict=True)) | {operation.result: g}

    def gradient(array: Any, role: str) -> jax.Array:
        dtype = array.aval.dtype if array.aval.shape[:depth] == g.shape[:depth] else wide
        product = dataclasses.replace(operation, result=role, dtype=np.dtype(dtype))
        result = _bind(product, depth, *(known[operand] for operand in _OPERANDS[role]))
        shared = [axis for axis in range(depth) if array.aval.shape[axis] != result.shape[axis]]
        return (result.sum(shared, keepdims=True) if shared else result).astype(array.aval.dtype)

    return [
        gradient(array, role) if ad.is_undefined_primal(array) else None
        for array, role in zip(arrays, roles, strict=True)
    ]


_product_p = primitive.define("native_convolution")
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
