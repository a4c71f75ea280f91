"""Deformable convolution on the TPU kernels: what they take, and their derivatives.

XLA locates the samples before the kernels, and applies bias and activation after them.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import autodiff
from jaxkernels._src.ops.deform_conv import columns, xla
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.ops.deform_conv.tpu import kernels
from jaxkernels._src.ops.deform_conv.tpu import plan as tpu_plan
from jaxkernels._src.ops.deform_conv.tpu.plan import BORDER
from jaxkernels._src.pallas import launch


def refusal(
    spec: DeformSpec, bias: Any, slope: Any, x: jax.Array, *others: jax.Array, interpret: bool
) -> str | None:
    if x.dtype == jnp.float64:
        return "a TPU has no float64"
    if tpu_plan.dot_precision(spec.conv.precision) is None:
        return f"the kernels have no matrix product for precision={spec.conv.precision}"
    plan = tpu_plan.Plan(spec, x.shape[0], interpret)
    if plan.vmem_bytes > (limit := tpu_plan.vmem_limit()):
        return (
            f"{tpu_plan.LANES} channels of an image of {plan.sizes} pixels, with their "
            f"weights, need {plan.vmem_bytes / 2**20:.0f} MiB of VMEM, and the limit is "
            f"{limit >> 20} MiB"
        )
    return launch.refusal([x, *others], x.shape[0] * spec.pixels * spec.conv.out_channels)


def run(
    spec: DeformSpec, bias: jax.Array | None, slope: jax.Array, *arrays: jax.Array, interpret: bool
) -> jax.Array:
    """The result, channels-last. `arrays` are those of `xla.convolve`."""
    x = arrays[0]
    plan = tpu_plan.Plan(spec, x.shape[0], interpret)
    portable = functools.partial(xla.convolve, spec)
    passes = functools.partial(forward, plan), functools.partial(backward, plan)
    sums = autodiff.with_gradient(*passes, *arrays, twin=portable) if x.size else portable(*arrays)
    return columns.finish(spec, sums, bias, slope, x.dtype)


def _laid_out(
    plan: tpu_plan.Plan, x: jax.Array, weight: jax.Array, *fields: jax.Array
) -> tuple[tuple[jax.Array, ...], jax.Array]:
    """The kernels' corner weights, image and matrices, and each sample's first row."""
    sides, nan = columns.neighbours(plan.spec, jnp.float32, 0, *fields)
    # In the border, a sample needs no mask, and its corners lie at fixed distances from the first.
    line, column = (
        jnp.where(near, cell[:, :1].clip(-BORDER, size) + BORDER, 0)
        for (_, cell, near), size in zip(sides, plan.sizes, strict=True)
    )
    weights = lax.collapse(sides[0][0][:, :, None] * sides[1][0][:, None], 1, 3)
    weights = jnp.where(jnp.isnan(nan), nan, weights)
    first = plan.table(line * plan.pitch + column)
    return (plan.table(weights), plan.image(x), plan.matrices(weight)), first


def forward(plan: tpu_plan.Plan, *arrays: jax.Array) -> jax.Array:
    """The wide sums, as from `xla.convolve`."""
    operands, first = _laid_out(plan, *arrays)
    return plan.sums(kernels.forward(plan, first, *operands))


def backward(plan: tpu_plan.Plan, g: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
    operands, pull, first = jax.vjp(functools.partial(_laid_out, plan), *arrays, has_aux=True)
    weights, _, matrices = operands
    g = plan.padded(g)
    d_weights, d_matrices = kernels.weight_gradients(plan, first, *operands, g)
    d_image = kernels.image_gradient(plan, first, weights, matrices, g)
    return list(pull((d_weights, d_image, d_matrices)))
