"""Deformable convolution on the GPU kernels: what they take, and their derivatives."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jaxkernels._src import autodiff
from jaxkernels._src.ops.conv import activations
from jaxkernels._src.ops.deform_conv import columns, xla
from jaxkernels._src.ops.deform_conv.gpu import fused, unfused
from jaxkernels._src.ops.deform_conv.gpu.plan import Layer, Plan, product
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.pallas.gpu import launch


def refusal(
    spec: DeformSpec, bias: Any, slope: Any, x: jax.Array, *others: jax.Array, interpret: bool
) -> str | None:
    if product(spec.conv.precision, x.dtype) is None:
        return f"the kernels have no matrix product for precision={spec.conv.precision}"
    result_size = x.shape[0] * spec.pixels * spec.conv.out_channels
    return launch.refusal([x, *others], result_size, interpret=interpret)


def run(
    spec: DeformSpec,
    bias: jax.Array | None,
    slope: jax.Array,
    *arrays: jax.Array,
    interpret: bool,
) -> jax.Array:
    """The result, channels-last. `arrays` are those of `xla.convolve`."""
    x = arrays[0]
    if not x.size:
        return xla.channels_last(spec, bias, slope, *arrays)
    plan = Plan(spec, x.shape[0], x.dtype, interpret)
    biased = bias is not None
    operands = arrays if bias is None else (*arrays, bias)
    if spec.conv.activation in (None, "function"):
        return _affine(plan, biased, activations.result_type(spec.conv, plan.dtype), *operands)

    def in_one_kernel(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        return fused.forward(plan, *_unpack(biased, operands), slope, plan.dtype)

    # The activation's derivative depends on the sums, which a rounded result no longer tells.
    def staged(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        sums = _affine(plan, biased, plan.wide, *operands)
        return columns.finish(spec, sums, None, slope, plan.dtype)

    if not plan.is_fused:
        return staged(slope, *operands)
    function = autodiff.differentiated_as(staged, in_one_kernel, keep_value=False)
    result: jax.Array = function(slope, *operands)
    return result


def _unpack(biased: bool, operands: Sequence[jax.Array]) -> tuple[Layer, jax.Array | None]:
    return (Layer(*operands[:-1]), operands[-1]) if biased else (Layer(*operands), None)


def _affine(
    plan: Plan, biased: bool, dtype: jax.typing.DTypeLike, *operands: jax.Array
) -> jax.Array:
    """The convolution and its bias, in `dtype`."""
    unpack, is_fused = functools.partial(_unpack, biased), plan.is_fused

    def finish(sums: jax.Array, bias: jax.Array | None) -> jax.Array:
        return columns.finish(plan.spec.without_activation, sums, bias, None, dtype)

    def portable(*operands: jax.Array) -> jax.Array:
        sums = xla.convolve(plan.spec, *(operands[:-1] if biased else operands))
        return finish(sums, unpack(operands)[1])

    def forward(*operands: jax.Array) -> jax.Array:
        layer, bias = unpack(operands)
        if is_fused:
            return fused.forward(plan, layer, bias, None, dtype)
        return finish(unfused.sums(plan, layer), bias)

    def backward(g: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        layer, bias = unpack(operands)
        d_bias = [] if bias is None else [g.sum((0, 1, 2), plan.wide).astype(bias.dtype)]
        return [*(fused.gradients if is_fused else unfused.gradients)(plan, layer, g), *d_bias]

    return autodiff.with_gradient(forward, backward, *operands, twin=portable)
