"""Deformable convolution on the native kernels, as JAX sees it.

The forward pass and its gradients are native. Forward mode and higher derivatives are XLA's.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxkernels._src import autodiff
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import choice, primitive
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.conv import activations
from jaxkernels._src.ops.deform_conv import xla
from jaxkernels._src.ops.deform_conv.native import kernels
from jaxkernels._src.ops.deform_conv.spec import DeformSpec

# Up to this many samples, XLA's form runs in well under a millisecond.
_FEW_SAMPLES = 1 << 15

_deformable_p = primitive.define("native_deformable_convolution")


@dataclasses.dataclass(frozen=True)
class _Core:
    """Takes the weight and the fields."""

    spec: DeformSpec
    shape: tuple[int, ...]

    @property
    def channel_axis(self) -> int:
        return self.spec.conv.channel_axis

    def input_rows(self, prologue: Expression) -> None:
        return None

    def describe(self) -> Description:
        return Description()

    def write(self, x: Input, others: Sequence[Ref], output: Output) -> None:
        kernels.forward(self.spec, x.array, others[0], others[1:], output)


@dataclasses.dataclass(frozen=True)
class _Pass:
    """Its arrays are an image, another array, the offset and any mask, and maybe a cotangent."""

    name: str
    implementation: str | None
    spec: DeformSpec
    fields: int
    dtype: np.dtype[Any]

    def __call__(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        results: Sequence[jax.Array] = _deformable_p.bind(*arrays, operation=self, depth=0)
        return results

    def has_batch(self, count: int) -> list[bool]:
        return [True, False, *[True] * (count - 1)]

    def is_tiny(self, *arrays: Shape) -> bool:
        pixels, conv = arrays[0].shape[0] * self.spec.pixels, self.spec.conv
        products = pixels * math.prod(conv.shape("weight", 0))
        samples = pixels * self.spec.taps * conv.in_channels
        return bool(samples <= _FEW_SAMPLES and products <= choice.FEW_PRODUCTS)

    def as_layer(self, *arrays: Any) -> Any:
        return None

    def portable(self, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> jax.Array:
        return xla.run(self.spec, x, weight, fields, None, None, self.dtype)


class _Forward(_Pass):
    """The sums, from `x`, the weight and the fields."""

    def as_layer(self, *arrays: Any) -> Layer:
        core = _Core(self.spec, self.spec.conv.shape("output", arrays[0].shape[0]))
        return Layer(self.name, core, Expression.storing(self.dtype))

    def results(self, *arrays: Shape) -> list[Shape]:
        return self.as_layer(*arrays).results()

    def on_xla(self, *arrays: jax.Array) -> list[jax.Array]:
        return [self.portable(*arrays)]

    def write(self, *refs: Any) -> None:
        self.as_layer(*refs).write(*refs)


class _InputGradients(_Pass):
    """Those of `x` and the fields, from `x`, the weight, the fields and the cotangent."""

    def results(self, *arrays: Shape) -> list[Shape]:
        return [arrays[0], *arrays[2:-1]]

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        x, weight, *fields, g = arrays
        _, pull_back = jax.vjp(lambda x, *f: self.portable(x, weight, *f), x, *fields)
        return list(pull_back(g))

    def write(self, *refs: Any) -> None:
        x, weight, *others = refs
        fields, (g, *gradients) = others[: self.fields], others[self.fields :]
        kernels.input_gradients(self.spec, g, x, weight, fields, gradients)


class _WeightGradient(_Pass):
    """From `x`, the cotangent and the fields."""

    def has_batch(self, count: int) -> list[bool]:
        return [*[True] * count, False]

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.spec.conv.shape("weight", 0), arrays[0].dtype)]

    def on_xla(self, *arrays: jax.Array) -> Sequence[jax.Array]:
        x, g, *fields = arrays
        weight = jnp.zeros_like(x, shape=self.spec.conv.shape("weight", 0))
        _, pull_back = jax.vjp(lambda w: self.portable(x, w, *fields), weight)
        return list(pull_back(g))

    def write(self, *refs: Any) -> None:
        x, g, *fields, gradient = refs
        kernels.weight_gradient(self.spec, g, x, fields, gradient)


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
    def sums(dtype: Any) -> jax.Array:
        forward = _Forward(name, implementation, spec.without_activation, len(fields), dtype)
        return forward(x, weight, *fields)[0]

    return activations.fused(spec.conv, sums, bias, slope, x.dtype)


def _differentiable(forward: _Forward, *arrays: jax.Array) -> list[jax.Array]:
    """`forward(*arrays)`, with the gradients' kernels as its backward pass."""

    def backward(g: jax.Array, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> Any:
        dx, *d_fields = _InputGradients(**vars(forward))(x, weight, *fields, g)
        return [dx, *_WeightGradient(**vars(forward))(x, g, *fields), *d_fields]

    sums = autodiff.with_gradient(
        lambda *a: forward(*a)[0], backward, *arrays, twin=forward.portable
    )
    return [sums]


def _jvp(primals: Any, tangents: Any, *, operation: _Forward, depth: int) -> Any:
    """A rule of the primitive, so that `vmap` has joined the batch before it is differentiated.

    Under a `custom_jvp`, each example would get a weight gradient of its own, to be summed later.
    """
    moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}
    whole = functools.partial(_differentiable, operation)
    mapped = functools.partial(primitive.over_depth, whole, depth)
    return autodiff.partial_jvp(mapped, primals, moving)


ad.primitive_jvps[_deformable_p] = _jvp
