"""Deformable convolution on the native kernels, as JAX sees it.

The forward pass and its gradients are native. Forward mode and higher derivatives are XLA's.
"""

import dataclasses
import functools
import importlib
import math
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.interpreters import ad

from jaxkernels._src import autodiff
from jaxkernels._src.convolution import epilogue
from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.native import primitive
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.ops.deform_conv import xla
from jaxkernels._src.ops.deform_conv.spec import DeformSpec

_T = TypeVar("_T")
# Up to this many samples and products, XLA's form runs in well under a millisecond.
_FEW_SAMPLES, _FEW_PRODUCTS = 1 << 15, 1 << 20

_deformable_p = primitive.define("native_deformable_convolution")


def _kernels() -> Any:
    return importlib.import_module("jaxkernels._src.ops.deform_conv.native.kernels")


@dataclasses.dataclass(frozen=True)
class _Pass:
    """Its arrays are an image, another array, the offset and any mask, and then others."""

    name: str
    implementation: str | None
    spec: DeformSpec
    fields: int
    dtype: np.dtype[Any]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        results: Sequence[jax.Array] = _deformable_p.bind(*arrays, operation=self, depth=0)
        return results

    def is_tiny(self, *arrays: Shape) -> bool:
        pixels, conv = arrays[0].shape[0] * self.spec.pixels, self.spec.conv
        products = pixels * math.prod(conv.shape("weight", 0))
        samples = pixels * self.spec.taps * conv.in_channels
        return bool(samples <= _FEW_SAMPLES and products <= _FEW_PRODUCTS)

    def split(self, others: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T]]:
        return others[: self.fields], others[self.fields :]

    def portable(self, x: jax.Array, weight: jax.Array, *others: jax.Array) -> jax.Array:
        fields, extras = self.split(others)
        bias, slope = epilogue.unpack(self.spec.conv, extras)
        return xla.run(self.spec, x, weight, fields, bias, slope, self.dtype)


class _Forward(_Pass):
    """Of `x`, the weight, the fields and the epilogue's arrays."""

    def has_batch(self, count: int) -> list[bool]:
        return [True, False, *[True] * self.fields, *[False] * (count - 2 - self.fields), True]

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.spec.conv.shape("output", arrays[0].shape[0]), self.dtype)]

    def on_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        return [self.portable(*arrays)]

    def write(self, *refs: Any) -> None:
        x, weight, *others, y = refs
        fields, extras = self.split(others)
        _kernels().forward(
            self.spec, x, weight, fields, y, *epilogue.unpack(self.spec.conv, extras)
        )


class _InputGradients(_Pass):
    """Those of `x` and the fields, from `x`, the weight, the fields and the cotangent."""

    def has_batch(self, count: int) -> list[bool]:
        return [True, False, *[True] * (count - 1)]

    def results(self, *arrays: Shape) -> list[Shape]:
        return [arrays[0], *arrays[2:-1]]

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        x, weight, *fields, g = arrays
        gradients: Sequence[jax.Array] = jax.vjp(
            lambda x, *f: self.portable(x, weight, *f), x, *fields
        )[1](g)
        return gradients

    def write(self, *refs: Any) -> None:
        x, weight, *others = refs
        fields, (g, *gradients) = self.split(others)
        _kernels().input_gradients(self.spec, g, x, weight, fields, gradients)


class _WeightGradient(_Pass):
    """From `x`, the cotangent and the fields."""

    def has_batch(self, count: int) -> list[bool]:
        return [*[True] * count, False]

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.spec.conv.shape("weight", 0), arrays[0].dtype)]

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        x, g, *fields = arrays
        weight = jax.numpy.zeros_like(x, shape=self.spec.conv.shape("weight", 0))
        gradients: Sequence[jax.Array] = jax.vjp(lambda w: self.portable(x, w, *fields), weight)[1](
            g
        )
        return gradients

    def write(self, *refs: Any) -> None:
        x, g, *fields, gradient = refs
        _kernels().weight_gradient(self.spec, g, x, fields, gradient)


def run(
    name: str,
    implementation: str | None,
    spec: DeformSpec,
    x: jax.Array,
    weight: jax.Array,
    fields: Sequence[jax.Array],
    bias: jax.Array | None,
    slope: jax.Array,
) -> jax.Array:
    extras = epilogue.pack(spec.conv, bias, slope, np.float32)
    forward = _Forward(name, implementation, spec, len(fields), x.dtype)
    return forward(x, weight, *fields, *extras)[0]


def _differentiable(whole: _Forward, *arrays: jax.Array) -> list[jax.Array]:
    """`whole(*arrays)`, with the gradients' kernels as its backward pass."""

    def convolve(conv: ConvSpec, dtype: Any, *arrays: jax.Array) -> jax.Array:
        spec = dataclasses.replace(whole.spec, conv=conv)
        call = whole.name, whole.implementation, spec, whole.fields, dtype
        forward = _Forward(*call)

        def backward(g: jax.Array, x: jax.Array, weight: jax.Array, *others: jax.Array) -> Any:
            fields, bias = forward.split(others)
            dx, *d_fields = _InputGradients(*call)(x, weight, *fields, g)
            pixels = [axis for axis in range(g.ndim) if axis != conv.channel_axis]
            d_bias = [g.sum(pixels, np.float32) for _ in bias]
            return [dx, *_WeightGradient(*call)(x, g, *fields), *d_fields, *d_bias]

        return autodiff.with_gradient(
            lambda *a: forward(*a)[0], backward, *arrays, twin=forward.portable
        )

    operands, extras = arrays[: 2 + whole.fields], arrays[2 + whole.fields :]
    bias, slope = epilogue.unpack(whole.spec.conv, extras)
    slope = jax.numpy.zeros((), np.float32) if slope is None else slope
    return [epilogue.fuse(whole.spec.conv, convolve, operands, bias, slope)]


def _jvp(primals: Any, tangents: Any, *, operation: _Forward, depth: int) -> Any:
    """A rule of the primitive, so that `vmap` has joined the batch before it is differentiated.

    Under a `custom_jvp`, each example would get a weight gradient of its own, to be summed later.
    """
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    whole = functools.partial(_differentiable, operation)
    mapped = functools.partial(primitive.over_depth, whole, depth)
    return autodiff.partial_jvp(mapped, primals, moving)


ad.primitive_jvps[_deformable_p] = _jvp
