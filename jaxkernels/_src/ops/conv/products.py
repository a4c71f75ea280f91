"""Convolution on CPU, as JAX sees it: a native kernel where one can run, and else XLA.

A convolution ties three arrays together: its input, its weight and its output. Any two give the
third, or its gradient, by a product that is linear in each. The derivatives of each product are
those same products, so every order runs as fast, and in as little memory, as the first.
"""

import dataclasses
import functools
import importlib
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxkernels._src import arguments, data_format
from jaxkernels._src.convolution import epilogue
from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.native import primitive
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.ops.conv import cpu, xla

# The operands of the product that gives each array.
_OPERANDS = {
    "output": ("input", "weight"),
    "input": ("output", "weight"),
    "weight": ("input", "output"),
}
# Up to this many multiplications, XLA's convolution runs in well under a millisecond.
_FEW_PRODUCTS = 1 << 20
# XLA runs a grouped convolution as a dense one with a mask, or as scalar code.
_GROUPED_PENALTY = 16


@dataclasses.dataclass(frozen=True)
class Product:
    """Takes its two operands, then a bias if there is one, then the slope of a leaky ReLU."""

    name: str
    implementation: str | None
    spec: ConvSpec
    result: str
    dtype: np.dtype[Any]

    def has_batch(self, count: int) -> list[bool]:
        arrays = [*_OPERANDS[self.result], *["weight"] * (count - 2), self.result]
        return [array != "weight" for array in arrays]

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
        return products * (_GROUPED_PENALTY if spec.groups > 1 else 1) <= _FEW_PRODUCTS

    def on_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        spec, (a, b, *extras) = self.spec, arrays
        form = xla if self.is_tiny(Shape(a.shape, a.dtype)) else cpu
        if a.dtype != b.dtype or self.result == "weight":
            a, b = (array.astype(arguments.accumulation_dtype(a.dtype)) for array in (a, b))
        if self.result != "weight":
            bias, slope = epilogue.unpack(spec, extras)
            run = functools.partial(xla.run, transposed=self.result == "input", dtype=self.dtype)
            return [run(spec, a, b, bias, slope, form=form.convolve)]
        x, windows = xla.with_windows(spec, data_format.to_channels_last(a, spec.channels_first))
        g = data_format.to_channels_last(b, spec.channels_first)
        gradient = form.weight_gradient(spec, x, g, windows).astype(self.dtype)
        return [jnp.moveaxis(gradient, (-1, -2), (0, 1)) if spec.channels_first else gradient]

    def write(self, *refs: Any) -> None:
        kernels = importlib.import_module("jaxkernels._src.ops.conv.native.kernels")
        a, b, *extras, result = refs
        if self.result == "weight":
            kernels.weight_gradient(self.spec, a, b, result)
        else:
            finish = epilogue.unpack(self.spec, extras)
            kernels.convolve(self.spec, a, b, result, *finish, transposed=self.result == "input")

    def run(
        self, image: jax.Array, weight: jax.Array, bias: jax.Array | None, slope: jax.Array
    ) -> jax.Array:
        def bind(spec: ConvSpec, dtype: Any, *arrays: jax.Array) -> jax.Array:
            return _bind(dataclasses.replace(self, spec=spec, dtype=dtype), 0, *arrays)

        return epilogue.fuse(self.spec, bind, [image, weight], bias, slope)


def _bind(product: Product, depth: int, *arrays: jax.Array) -> jax.Array:
    result: jax.Array = _product_p.bind(*arrays, operation=product, depth=depth)[0]
    return result


def _along_channels(spec: ConvSpec, depth: int) -> list[int]:
    """The axes of an image that a bias has."""
    return [*range(depth), depth + spec.channel_axis]


def _jvp(primals: Any, tangents: Any, *, operation: Product, depth: int) -> Any:
    assert operation.spec.activation is None, "epilogue.fuse differentiates the activation"
    y, (a, b, *_), (da, db, *d_bias) = _bind(operation, depth, *primals), primals, tangents
    # The terms are added before they are rounded.
    wide = dataclasses.replace(operation, dtype=arguments.accumulation_dtype(y.dtype))
    pairs = [pair for pair in ((da, b), (a, db)) if not any(isinstance(x, ad.Zero) for x in pair)]
    terms = [_bind(wide, depth, *pair) for pair in pairs]
    axes = _along_channels(operation.spec, depth)
    terms += [
        jax.lax.broadcast_in_dim(d, y.shape, axes) for d in d_bias if not isinstance(d, ad.Zero)
    ]
    return [y], [functools.reduce(jnp.add, terms).astype(y.dtype)]


def _transpose(cotangents: Any, *arrays: Any, operation: Product, depth: int) -> Any:
    g = ad.instantiate_zeros(cotangents[0])
    wide = arguments.accumulation_dtype(g.dtype)
    known = dict(zip(_OPERANDS[operation.result], arrays, strict=False)) | {operation.result: g}

    def gradient(array: Any, role: str | None) -> jax.Array:
        if role is None:
            axes = _along_channels(operation.spec, depth)
            result: jax.Array = g.sum([axis for axis in range(g.ndim) if axis not in axes], wide)
        else:
            dtype = array.aval.dtype if array.aval.shape[:depth] == g.shape[:depth] else wide
            product = dataclasses.replace(operation, result=role, dtype=np.dtype(dtype))
            result = _bind(product, depth, *(known[operand] for operand in _OPERANDS[role]))
        shared = [axis for axis in range(depth) if array.aval.shape[axis] != result.shape[axis]]
        return (result.sum(shared, keepdims=True) if shared else result).astype(array.aval.dtype)

    roles = [*_OPERANDS[operation.result], None]
    return [
        gradient(array, role) if ad.is_undefined_primal(array) else None
        for array, role in zip(arrays, roles, strict=False)
    ]


_product_p = primitive.define("cpu_convolution")
ad.primitive_jvps[_product_p] = _jvp
ad.primitive_transposes[_product_p] = _transpose
