"""Deformable convolution on the GPU sampler, for the layers and cards that `fused` does not serve.

The samples, or columns, pass through GPU memory to XLA's matrix product. A depthwise layer has no
such product, and needs columns only for its weight's gradient.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src.ops.deform_conv.gpu import taps
from jaxkernels._src.ops.deform_conv.gpu.plan import Layer, Plan
from jaxkernels._src.pallas.gpu.block import Matrix
from jaxkernels._src.pallas.indexing import split
from jaxkernels._src.sampler.gpu.kernels import Locate, Queries, Sampler

# The columns that exist at once, unless one image has more.
_COLUMN_ELEMENTS = 1 << 27


def sums(plan: Plan, layer: Layer) -> jax.Array:
    """`(N, pixels, out)`, in the accumulation dtype."""
    if plan.group_inputs == 1:
        y = _depthwise(plan, layer).sample(_repeated(plan, layer.x), plan.wide)
        return lax.collapse(y, 2)

    def of_images(plan: Plan, layer: Layer) -> jax.Array:
        columns = _columns(plan, layer, plan.operand_type)
        return _product(plan, "ptgc,tcgo->pgo", columns, _grouped_weight(plan, layer))

    stacked: jax.Array = _in_blocks(of_images, plan, layer)
    return stacked.reshape(plan.batch, plan.spec.pixels, plan.spec.conv.out_channels)


def gradients(plan: Plan, layer: Layer, g: jax.Array) -> list[jax.Array]:
    """Those of `x`, the weight, the offset and, if there is one, the mask."""
    depthwise = plan.group_inputs == 1

    def grouped(g: jax.Array) -> jax.Array:
        return g.reshape(-1, plan.spec.conv.groups, plan.group_outputs)

    def for_weight(plan: Plan, layer: Layer, g: jax.Array) -> jax.Array:
        if depthwise:
            return (_columns(plan, layer, plan.wide) * grouped(g).astype(plan.wide)[:, None]).sum(0)
        columns = _columns(plan, layer, plan.operand_type)
        return _product(plan, "ptgc,pgo->tcgo", columns, grouped(g))

    def through(sampler: Sampler, x: jax.Array, g: jax.Array, layer: Layer) -> list[jax.Array]:
        g = g.reshape(*sampler.shape, x.shape[-1])
        d_fields = sampler.field_gradients(x, g, **layer.field_gradients)
        return [sampler.input_gradient(x, g), *d_fields]

    def for_images(plan: Plan, layer: Layer, g: jax.Array) -> list[jax.Array]:
        d_columns = _product(plan, "pgo,tcgo->ptgc", grouped(g), _grouped_weight(plan, layer))
        x = plan.by_offset_group(layer.x)
        dx, *d_fields = through(_column_sampler(plan, layer), x, d_columns, layer)
        return [dx.astype(plan.dtype), *d_fields]

    if depthwise:
        dx, *d_fields = through(_depthwise(plan, layer), _repeated(plan, layer.x), g, layer)
        dx = dx.reshape(*layer.x.shape, plan.group_outputs).sum(-1)
    else:
        dx, *d_fields = _in_blocks(for_images, plan, layer, g)
    found = dx, _in_blocks(for_weight, plan, layer, g).sum(0), *d_fields
    arrays = layer.x, layer.weight, *layer.fields.values()
    return [d.reshape(a.shape).astype(a.dtype) for d, a in zip(found, arrays, strict=True)]


def _in_blocks(function: Callable[..., Any], plan: Plan, layer: Layer, *others: jax.Array) -> Any:
    """`function(plan, layer, *others)` for a few images at a time, with its results stacked."""
    spec = plan.spec
    most = max(_COLUMN_ELEMENTS // (spec.pixels * spec.taps * spec.conv.in_channels), 1)
    size = max(n for n in range(1, min(most, plan.batch) + 1) if plan.batch % n == 0)

    def for_block(arrays: Any) -> Any:
        x, fields, others = arrays
        part = Layer(x, layer.weight, **fields)
        return function(dataclasses.replace(plan, batch=size), part, *others)

    arrays = layer.x, layer.fields, others
    return lax.map(for_block, jax.tree.map(lambda a: a.reshape(-1, size, *a.shape[1:]), arrays))


def _product(plan: Plan, subscripts: str, *operands: jax.Array) -> jax.Array:
    a, b = (operand.astype(plan.operand_type) for operand in operands)
    return jnp.einsum(subscripts, a, b, precision=plan.precision, preferred_element_type=plan.wide)


def _grouped_weight(plan: Plan, layer: Layer) -> jax.Array:
    return layer.weight.reshape(plan.spec.taps, plan.group_inputs, -1, plan.group_outputs)


def _columns(plan: Plan, layer: Layer, dtype: Any) -> jax.Array:
    """`(all pixels, taps, groups, in / groups)`."""
    columns = _column_sampler(plan, layer).sample(plan.by_offset_group(layer.x), dtype)
    return columns.reshape(-1, plan.spec.taps, plan.spec.conv.groups, plan.group_inputs)


def _column_sampler(plan: Plan, layer: Layer) -> Sampler:
    spec = plan.spec

    def locate(queries: Queries, **fields: Matrix) -> Locate:
        number, offset_group = split(queries.number, spec.offset_groups)
        pixel, tap = split(number, spec.taps)
        return lambda _: taps.locate(plan, taps.Pixels.at(plan, pixel), offset_group, tap, **fields)

    shape = plan.batch, spec.pixels, spec.taps, spec.offset_groups
    return Sampler("deform_conv2d_columns", shape, 1, locate, layer.fields, plan.interpret)


def _depthwise(plan: Plan, layer: Layer) -> Sampler:
    spec = plan.spec

    def locate(queries: Queries, **fields: Matrix) -> Locate:
        pixel, offset_group = split(queries.number, spec.offset_groups)
        pixels = taps.Pixels.at(plan, pixel)
        return lambda tap: taps.locate(plan, pixels, offset_group, tap, **fields)

    name, shape = "deform_conv2d_depthwise", (plan.batch, spec.pixels, spec.offset_groups)
    factors = layer.weight.reshape(spec.taps, spec.offset_groups, -1)
    return Sampler(name, shape, spec.taps, locate, layer.fields, plan.interpret, factors)


def _repeated(plan: Plan, x: jax.Array) -> jax.Array:
    """A depthwise layer's input, with a channel for each output."""
    return plan.by_offset_group(jnp.repeat(x, plan.group_outputs, axis=-1))
