"""Deformable convolution on the GPU kernels: what they take, and their derivatives."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax

from jaxkernels._src import epilogue, gpu_launch, twin
from jaxkernels._src.deform_conv import gpu_kernels as kernels
from jaxkernels._src.deform_conv import gpu_plan, xla
from jaxkernels._src.deform_conv.spec import DeformSpec


def refusal(
    spec: DeformSpec, bias: Any, slope: Any, x: jax.Array, *others: jax.Array, interpret: bool
) -> str | None:
    if gpu_plan.product(spec.conv.precision, x.dtype) is None:
        return f"the kernels have no matrix product for precision={spec.conv.precision}"
    result_size = x.shape[0] * spec.pixels * spec.conv.out_channels
    return gpu_launch.refusal([x, *others], result_size, interpret=interpret)


def run(
    spec: DeformSpec,
    bias: jax.Array | None,
    slope: jax.Array,
    *arrays: jax.Array,
    interpret: bool,
) -> jax.Array:
    """The result, channels-last. `arrays` are those of `xla.convolve`."""
    x = arrays[0]
    plan = gpu_plan.Plan(spec, x.shape[0], x.dtype, interpret)
    biased = bias is not None
    operands = arrays if bias is None else (*arrays, bias)
    if spec.conv.activation is None:
        return _affine(plan, biased, plan.dtype, *operands)

    def fused(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        return kernels.forward(plan, *_unpack(biased, operands), slope, plan.dtype)

    # The activation's derivative depends on the sums, which a rounded result no longer tells.
    def staged(slope: jax.Array, *operands: jax.Array) -> jax.Array:
        conv = dataclasses.replace(spec.conv, channels_first=False)
        sums = _affine(plan, biased, plan.wide, *operands)
        return epilogue.finish(conv, sums, None, slope, plan.dtype)

    result: jax.Array = twin.differentiated_as(staged, fused, keep_value=False)(slope, *operands)
    return result


def _unpack(
    biased: bool, operands: tuple[jax.Array, ...]
) -> tuple[kernels.Layer, jax.Array | None]:
    if biased:
        return kernels.Layer(*operands[:-1]), operands[-1]
    return kernels.Layer(*operands), None


def _affine(
    plan: gpu_plan.Plan, biased: bool, dtype: jax.typing.DTypeLike, *operands: jax.Array
) -> jax.Array:
    """The convolution and its bias, in `dtype`."""
    unpack = functools.partial(_unpack, biased)

    def portable(*operands: jax.Array) -> jax.Array:
        conv = dataclasses.replace(plan.spec.conv, channels_first=False, activation=None)
        sums = xla.convolve(plan.spec, *(operands[:-1] if biased else operands))
        sums = sums.reshape(plan.batch, *conv.outs, conv.out_channels)
        return epilogue.finish(conv, sums, unpack(operands)[1], lax.full((), 0), dtype)

    def forward(*operands: jax.Array) -> jax.Array:
        return kernels.forward(plan, *unpack(operands), None, dtype)

    def backward(g: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        layer, bias = unpack(operands)
        narrow = g if plan.depthwise else plan.operand(g)
        return [
            kernels.input_gradient(plan, layer, narrow),
            kernels.weight_gradient(plan, layer, narrow),
            *kernels.field_gradient(plan, layer, narrow),
            *([] if bias is None else [g.sum((0, 1, 2), plan.wide).astype(bias.dtype)]),
        ]

    return twin.with_gradient(portable, forward, backward, *operands)
