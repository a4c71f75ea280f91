"""Deformable attention on the GPU sampler, which reads locations and weights as they are given."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.ops.deformable_attention import xla
from jaxkernels._src.ops.deformable_attention.spec import AttentionSpec
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Matrix
from jaxkernels._src.pallas.indexing import split
from jaxkernels._src.sampler.gpu import corners
from jaxkernels._src.sampler.gpu.kernels import Locate, Queries, Sampler


def refusal(spec: AttentionSpec, *arrays: jax.Array, interpret: bool) -> str | None:
    value, _, weights = arrays
    result_size = math.prod(weights.shape[:3]) * value.shape[-1]
    return launch.refusal(arrays, result_size, interpret=interpret)


def run(spec: AttentionSpec, *arrays: jax.Array, interpret: bool) -> jax.Array:
    def forward(*arrays: jax.Array) -> jax.Array:
        value = arrays[0]
        return lax.collapse(sampler(spec, interpret, *arrays).sample(value, value.dtype), 2)

    def backward(g: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        value, locations, weights = arrays
        points = sampler(spec, interpret, *arrays)
        g = g.reshape(*points.shape, value.shape[-1])
        d_locations, d_weights = points.field_gradients(
            value, g, d_locations=locations, d_weights=weights[..., None]
        )
        d_value = points.input_gradient(value, g).astype(value.dtype)
        return [d_value, d_locations, d_weights.reshape(weights.shape)]

    portable = functools.partial(xla.attend, spec)
    return autodiff.with_gradient(forward, backward, *arrays, twin=portable)


def sampler(spec: AttentionSpec, interpret: bool, *arrays: jax.Array) -> Sampler:
    """Its queries are the heads of the operator's queries, and its steps their points."""
    value, locations, weights = arrays
    _, pixels, heads, _ = value.shape
    _, per_image, _, levels, points = weights.shape
    wide = arguments.accumulation_dtype(value.dtype)
    position_type = arguments.accumulation_dtype(*(array.dtype for array in arrays))

    def at(queries: Queries, step: jax.Array, locations: Matrix, weights: Matrix) -> Any:
        *sizes, first_pixel = _level(spec, split(step, points)[0])
        point = queries.number * (levels * points) + step, queries.live
        extents = [size.astype(position_type) for size in sizes]
        y, x = (
            corners.Side.at(
                locations.read(*point, 1 - axis).astype(position_type) * extents[axis] - 0.5,
                sizes[axis],
                wide,
            )
            for axis in range(2)
        )
        query, head = split(queries.number, heads)
        first_row = (split(query, per_image)[0] * pixels + first_pixel) * heads + head
        scale = weights.read(*point, 0).astype(wide)
        found = corners.bilinear(y, x, first_row, heads, queries.live, scale)

        def pull_back(sums: Sequence[jax.Array], d_locations: Matrix, d_weights: Matrix) -> None:
            *slopes, d_scale = corners.bilinear_gradients(y, x, scale, found, sums)
            for axis, slope in enumerate(slopes):
                d_locations.write(*point, 1 - axis, slope.astype(position_type) * extents[axis])
            d_weights.write(*point, 0, d_scale)

        return dataclasses.replace(found, pull_back=pull_back)

    def locate(queries: Queries, **fields: Matrix) -> Locate:
        return lambda step: at(queries, step, **fields)

    fields = {"locations": locations, "weights": weights[..., None]}
    shape = weights.shape[:3]
    return Sampler("deformable_attention", shape, levels * points, locate, fields, interpret)


def _level(spec: AttentionSpec, level: jax.Array) -> list[jax.Array]:
    """Its height, its width, and the number of its first pixel."""
    found, first_pixel = [jnp.int32(0)] * 3, 0
    for i, sizes in enumerate(spec.levels):
        own = zip((*sizes, first_pixel), found, strict=True)
        found = [jnp.where(level == i, number, other) for number, other in own]
        first_pixel += math.prod(sizes)
    return found
