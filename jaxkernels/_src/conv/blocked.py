"""Convolution as one batch of matrix products for each block of the output."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, autodiff, blocks, epilogue, fusion, separable
from jaxkernels._src.conv import passes
from jaxkernels._src.conv import plan as plans
from jaxkernels._src.conv.plan import Plan
from jaxkernels._src.conv_spec import ConvSpec


def forward(spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    """The sums of a channels-last convolution, in the wide type of `weight`."""
    sums: jax.Array = _sweep(spec, x, weight, bias=bias)[0]
    return sums


def backward(spec: ConvSpec, g: jax.Array, x: jax.Array, weight: jax.Array) -> list[jax.Array]:
    """The wide gradients of `x` and `weight`."""
    if any(axis.stride > 1 for axis in spec.axes):
        (d_weight,) = autodiff.only([1], functools.partial(_sweep, spec), x, weight, g)
        return [_strided_input_gradient(spec, g, weight), d_weight]
    # The input's gradient is a convolution of g. Its own weight gradient, for the cotangent x, is
    # the one we want, so the two share g's transform.
    reverse = dataclasses.replace(
        spec,
        axes=tuple(axis.reversed for axis in spec.axes),
        in_channels=spec.out_channels,
        out_channels=spec.in_channels,
    )
    dx, d_weight = _sweep(reverse, g, reversed_weight(spec, weight), x)
    return [dx, reversed_weight(spec, d_weight)]


def reversed_weight(spec: ConvSpec, weight: jax.Array) -> jax.Array:
    """Flips the taps, and swaps each group's inputs and outputs."""
    rank = len(spec.axes)
    grouped = jnp.flip(weight, range(rank)).reshape(*weight.shape[:-1], spec.groups, -1)
    return lax.collapse(grouped.swapaxes(-1, -3), rank + 1)


def _sweep(
    spec: ConvSpec,
    x: jax.Array,
    weight: jax.Array,
    cotangent: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> Any:
    """The sums, and with a `cotangent` the weight's gradient."""
    batch, plan = x.shape[0], plans.choose(spec, blocks.known_batch(x))
    points = [t.points for t in plan if t.tile > 1]
    tiles = [t.tiles for t in plan]
    rows = (math.prod(points), batch * math.prod(tiles))
    # As an image, the weight has no batch, and its two channel axes are one.
    transformed = passes.spread(plan, "weight", lax.collapse(weight, len(plan)))
    matrices = transformed.reshape(rows[0], -1, *weight.shape[-2:])

    def step(sums: Any, block: blocks.Block) -> Any:
        y, d_matrices = sums
        starts = [s * t.axis.stride - t.axis.low for s, t in zip(block.starts, plan, strict=True)]
        window = _read(x, starts, [t.span for t in plan], [(0, t.axis.stop) for t in plan])
        columns = passes.unfold(plan, passes.spread(plan, "input", window))
        products = _multiply(spec, rows, columns, matrices)
        part = passes.collect(plan, "output", products, (*points, batch, *tiles, y.shape[-1]))
        y = block.write(y, epilogue.add_bias(part[:, *(slice(t.out) for t in plan)], bias))
        if cotangent is not None:
            g = passes.spread(plan, "output", _read_once(plan, block, cotangent))
            d_matrices += _matrix_gradient(spec, rows, columns, g)
        return y, d_matrices

    y = jnp.zeros_like(x, weight.dtype, shape=(batch, *spec.outs, spec.out_channels))
    gradient_shape = (rows[0], spec.groups, spec.out_channels // spec.groups, *matrices.shape[1:3])
    start = y, None if cotangent is None else jnp.zeros_like(matrices, shape=gradient_shape)
    y, d_matrices = blocks.loop(step, start, spec.outs, [t.out for t in plan])
    if d_matrices is None:
        return y, None
    d_matrices = d_matrices.transpose(0, 3, 4, 1, 2)
    return y, passes.collect(plan, "weight", d_matrices, transformed.shape).reshape(weight.shape)


def _read(
    x: jax.Array, starts: Sequence[Any], sizes: Sequence[int], bounds: Sequence[Any]
) -> jax.Array:
    """A box of `x`, widened, with zeros outside each axis's `bounds`."""
    wide = arguments.accumulator(x.dtype)
    known = not any(isinstance(start, jax.Array) for start in starts)
    whole = [(0, size) for size in x.shape[1:-1]]
    if known and list(zip(starts, sizes, strict=True)) == list(bounds) == whole:
        return x.astype(wide)

    def read(x: jax.Array, starts: Sequence[Any], bounds: Sequence[Any]) -> jax.Array:
        for axis, (start, size, (low, high)) in enumerate(
            zip(starts, sizes, bounds, strict=True), 1
        ):
            index = start + jnp.arange(size, dtype=jnp.int32)
            x = separable.take_or_zero(x, axis, index, (index >= low) & (index < high))
        return x.astype(wide)

    return fusion.isolated(read, x, *jax.tree.map(jnp.int32, (starts, bounds)))


def _read_once(plan: Plan, block: blocks.Block, g: jax.Array) -> jax.Array:
    """A block of a cotangent in whole tiles, less what earlier blocks have covered."""
    fresh = [start + repeat for start, repeat in zip(block.starts, block.repeats, strict=True)]
    bounds = list(zip(fresh, g.shape[1:-1], strict=True))
    return _read(g, block.starts, [t.tile * t.tiles for t in plan], bounds)


def _grouped(spec: ConvSpec, rows: Sequence[Any], array: jax.Array, channels: int) -> jax.Array:
    """`(points, N * tiles, taps, groups, channels / groups)`."""
    taps = array.size // (math.prod(rows) * channels)
    return array.reshape(*rows, taps, spec.groups, channels // spec.groups)


def _multiply(
    spec: ConvSpec, rows: Sequence[Any], columns: jax.Array, matrices: jax.Array
) -> jax.Array:
    """`(points, N * tiles, out)`, or with the groups on an axis of their own."""
    points, taps, depth, _ = matrices.shape
    if spec.groups == 1:
        flat = columns.reshape(*rows, taps * depth), lax.collapse(matrices, 1, 3)
        return jnp.einsum("ptk,pko->pto", *flat, precision=spec.precision)

    def operands(columns: jax.Array, matrices: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = matrices.reshape(points, taps, depth, spec.groups, -1)
        return _grouped(spec, rows, columns, spec.in_channels), weights

    def unrolled(*arrays: jax.Array) -> jax.Array:
        v, u = operands(*arrays)
        pairs = ((k, c) for k in range(taps) for c in range(depth))
        return passes.total(v[:, :, k, :, c, None] * u[:, None, k, c] for k, c in pairs)

    if taps * depth <= plans.MAX_UNROLLED_DEPTH:
        return fusion.isolated(unrolled, columns, matrices)
    return jnp.einsum("ptkgc,pkcgo->ptgo", *operands(columns, matrices), precision=spec.precision)


def _matrix_gradient(
    spec: ConvSpec, rows: Sequence[Any], columns: jax.Array, g: jax.Array
) -> jax.Array:
    """`(points, groups, out/groups, taps, in/groups)`: XLA then transposes `g`, the smaller."""
    v = _grouped(spec, rows, columns, spec.in_channels)
    g = g.reshape(*rows, spec.groups, spec.out_channels // spec.groups)
    return jnp.einsum("ptgo,ptkgc->pgokc", g, v, precision=spec.precision)


def _strided_input_gradient(spec: ConvSpec, g: jax.Array, weight: jax.Array) -> jax.Array:
    """Multiplies each output's cotangent by every tap, and adds the products where they belong."""
    batch = g.shape[0]
    plan = plans.blocked(spec, blocks.known_batch(g), (1,) * len(spec.axes))
    taps = weight.reshape(-1, weight.shape[-2], spec.groups, spec.out_channels // spec.groups)
    matrix = taps.reshape(-1, spec.out_channels).T

    def cells(t: plans.Tiling, outputs: int) -> int:
        return (outputs - 1 + -(-t.axis.span // t.axis.stride)) * t.axis.stride

    def step(padded: jax.Array, block: blocks.Block) -> jax.Array:
        part = _read_once(plan, block, g).reshape(batch * math.prod(block.sizes), *taps.shape[2:])
        if spec.groups == 1:
            columns = jnp.dot(part[:, 0], matrix, precision=spec.precision)
        else:
            columns = jnp.einsum("tgo,kcgo->tkgc", part, taps, precision=spec.precision)
        window = passes.fold(plan, batch, spec.in_channels, columns)
        if window.shape == padded.shape:
            return window
        starts = [start * t.axis.stride for start, t in zip(block.starts, plan, strict=True)]
        place = blocks.Block(window.shape[1:-1], starts, block.repeats)
        return place.write(padded, window + fusion.isolated(blocks.Block.read, place, padded))

    shape = (batch, *(cells(t, t.axis.out) for t in plan), spec.in_channels)
    padded = blocks.loop(step, jnp.zeros_like(g, shape=shape), spec.outs, [t.out for t in plan])
    for i, axis in enumerate(spec.axes, start=1):
        index = jnp.arange(axis.size, dtype=jnp.int32) + axis.low
        if axis.low or axis.size != padded.shape[i]:
            padded = separable.take_or_zero(padded, i, index, (index >= 0) & (index < axis.reach))
    return padded
