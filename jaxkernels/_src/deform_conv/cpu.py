"""Deformable convolution on CPU, a block of pixels at a time, so that samples stay in cache.

The backward pass samples again instead of keeping the columns.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, autodiff, blocks, fusion, sampling
from jaxkernels._src.deform_conv import columns, xla
from jaxkernels._src.deform_conv.spec import DeformSpec

_BLOCK_ELEMENTS = 1 << 20
# Up to this many samples fit the cache whole, and the portable form compiles faster.
_FEW_SAMPLES = 1 << 17


def convolve(spec: DeformSpec, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> jax.Array:
    """The wide sums, `(N, pixels, out)`. `fields` are the flat offset and, if given, mask."""
    if blocks.known_batch(x) * spec.pixels * spec.taps * x.shape[-1] <= _FEW_SAMPLES:
        return xla.convolve(spec, x, weight, *fields)
    wide = arguments.accumulator(x.dtype)
    return autodiff.with_gradient(
        functools.partial(_forward, spec),
        functools.partial(_backward, spec),
        x.astype(wide),
        weight.astype(wide),
        *fields,
    )


def _block_pixels(spec: DeformSpec, x: jax.Array) -> int:
    per_pixel = blocks.known_batch(x) * spec.taps * spec.conv.in_channels
    return blocks.even_size(spec.pixels, _BLOCK_ELEMENTS // per_pixel)


def _locate(spec: DeformSpec, dtype: Any, block: blocks.Block, *fields: jax.Array) -> Any:
    return columns.locate(spec, dtype, block.starts[0], *fields)


def _forward(spec: DeformSpec, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> jax.Array:
    grid = columns.grid(spec)
    rows = grid.rows(x)

    def sample(rows: jax.Array, block: blocks.Block, *fields: jax.Array) -> jax.Array:
        return grid.sample(rows, *_locate(spec, x.dtype, block, *map(block.read, fields)))

    def step(y: jax.Array, block: blocks.Block) -> jax.Array:
        samples = fusion.isolated(sample, rows, block, *fields)
        return block.write(y, columns.mix(spec, samples, weight))

    y = jnp.zeros_like(x, shape=(x.shape[0], spec.pixels, spec.conv.out_channels))
    return blocks.loop(step, y, [spec.pixels], [_block_pixels(spec, x)])


def _backward(
    spec: DeformSpec, g: jax.Array, x: jax.Array, weight: jax.Array, *fields: jax.Array
) -> Sequence[jax.Array]:
    grid = columns.grid(spec)
    rows = grid.rows(x)

    def weight_gradients(rows: jax.Array, first: jax.Array, d_samples: jax.Array) -> Any:
        return sampling.weight_gradients(grid.read_corners(rows, first), d_samples)

    def field_gradients(block: blocks.Block, d_weights: Any, *parts: jax.Array) -> Any:
        locate = functools.partial(_locate, spec, x.dtype, block)
        return jax.vjp(locate, *parts, has_aux=True)[1](d_weights)

    def step(sums: list[jax.Array], block: blocks.Block) -> list[jax.Array]:
        d_rows, d_weight, *d_fields = sums
        cotangent, *parts = fusion.isolated(lambda b, *f: [b.read(a) for a in f], block, g, *fields)
        weights, first = fusion.isolated(functools.partial(_locate, spec, x.dtype), block, *parts)
        samples = fusion.isolated(grid.sample, rows, weights, first)
        _, pull = jax.vjp(functools.partial(columns.mix, spec), samples, weight)
        d_samples, d_block = pull(block.once(cotangent))
        d_weights = fusion.isolated(weight_gradients, rows, first, d_samples)
        d_parts = fusion.isolated(field_gradients, block, d_weights, *parts)
        return [
            grid.add_samples(d_rows, weights, first, d_samples),
            d_weight + d_block,
            *(block.write(d, block.read(d) + p) for d, p in zip(d_fields, d_parts, strict=True)),
        ]

    zeros = [jnp.zeros_like(array) for array in (rows, weight, *fields)]
    d_rows, *others = blocks.loop(step, zeros, [spec.pixels], [_block_pixels(spec, x)])
    return [grid.image(d_rows), *others]
