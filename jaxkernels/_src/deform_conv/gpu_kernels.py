"""The four GPU kernels of a deformable convolution. Samples never reach GPU memory.

Arrays are channels-last. Only the input's gradient uses atomic adds.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import gpu_launch
from jaxkernels._src.deform_conv import gpu_sampler as sampler
from jaxkernels._src.deform_conv.gpu_plan import Chunk, Plan
from jaxkernels._src.gpu_launch import Tile
from jaxkernels._src.indexing import blocks, fold, split
from jaxkernels._src.triton import Matrix

# Programs for the weight's gradient: four for each of an H100's 132 multiprocessors.
_WEIGHT_PROGRAMS = 528


@dataclasses.dataclass(frozen=True)
class Layer:
    x: jax.Array
    weight: jax.Array
    offset: jax.Array
    mask: jax.Array | None = None


def forward(
    plan: Plan,
    layer: Layer,
    bias: jax.Array | None,
    slope: jax.Array | None,
    dtype: Any,
    tile: Tile | None = None,
) -> jax.Array:
    """The result in `dtype`. The activation is applied only if there is a `slope`."""
    spec, conv = plan.spec, plan.spec.conv
    tile = tile or plan.tile("forward")
    segment_chunks = plan.chunks(tile, plan.segment)

    def dense(column: Any, pixels: sampler.Pixels, x: Matrix, weight: Matrix, **fields: Any) -> Any:
        group, block = split(column, plan.output_blocks(tile))
        outputs, live = plan.outputs(tile, group, block)
        segments = plan.group_lanes // plan.segment

        def add_tap(step: jax.Array, sums: jax.Array) -> jax.Array:
            segment, tap = split(step, spec.taps)
            first = (group * segments + segment) * segment_chunks
            samples = _locate(plan, pixels, plan.chunk(tile, first).offset_group, tap, **fields)
            weights = samples.weights()

            def add_chunk(i: jax.Array, sums: jax.Array) -> jax.Array:
                chunk = plan.chunk(tile, first + i)
                values = sampler.blend(samples.corners(x, chunk.channels, chunk.live), weights)
                index = outputs.T, _weight_rows(plan, chunk, tap)
                return sums + plan.dot(values, weight.load(index, live.T & chunk.live), (1, 1))

            return fold(segment_chunks, add_chunk, sums)

        zeros = jnp.zeros((tile.pixels, tile.outputs), plan.wide)
        return fold(segments * spec.taps, add_tap, zeros), outputs, live

    def depthwise(
        column: Any, pixels: sampler.Pixels, x: Matrix, weight: Matrix, **fields: Any
    ) -> Any:
        chunk = plan.chunk(tile, column)

        def add_tap(tap: jax.Array, sums: jax.Array) -> jax.Array:
            values = _sample(plan, pixels, chunk, tap, x, **fields)
            return sums + values * _tap_weights(plan, chunk, tap, weight)

        zeros = jnp.zeros((tile.pixels, tile.channels), plan.wide)
        return fold(spec.taps, add_tap, zeros), chunk.lanes, chunk.live

    def kernel(
        column: jax.Array,
        block: jax.Array,
        y: Matrix,
        bias: Matrix | None = None,
        slope: Matrix | None = None,
        **inputs: Matrix,
    ) -> None:
        pixels = sampler.pixels(spec, plan.batch, block, tile.pixels)
        sums, outputs, live = (depthwise if plan.depthwise else dense)(column, pixels, **inputs)
        zero = jnp.zeros((1, 1), jnp.int32)
        if bias is not None:
            sums += bias.load((zero, outputs), live).astype(plan.wide)
        if slope is not None:
            sums = _activate(conv.activation, sums, slope.load((zero, zero), zero == 0))
        y.store((pixels.row, outputs), pixels.live & live, sums)

    if plan.depthwise:
        columns, weight = plan.chunks(tile, plan.lanes), layer.weight
    else:
        # Tensor cores want the summed axis contiguous in both operands.
        columns = conv.groups * plan.output_blocks(tile)
        weight = plan.operand(layer.weight).reshape(-1, conv.out_channels).T
    slope = None if slope is None else jnp.full((1,), slope, plan.wide)
    inputs = vars(layer) | {"weight": weight, "bias": bias, "slope": slope}
    y = jax.ShapeDtypeStruct((plan.batch, *conv.outs, conv.out_channels), dtype)
    grid = columns, plan.pixel_blocks(tile)
    return _run(plan, "forward", kernel, grid, tile, inputs, {"y": y})[0]


def input_gradient(plan: Plan, layer: Layer, g: jax.Array, tile: Tile | None = None) -> jax.Array:
    """Adds each sample's gradient to its four corners."""
    tile = tile or plan.tile("input_gradient")

    def kernel(
        tap: Any, number: Any, block: Any, g: Matrix, weight: Matrix, dx: Matrix, **fields: Any
    ) -> None:
        pixels = sampler.pixels(plan.spec, plan.batch, block, tile.pixels)
        chunk = plan.chunk(tile, number)
        gradient = _sample_gradient(plan, tile, pixels, chunk, tap, g, weight)
        samples = _locate(plan, pixels, chunk.offset_group, tap, **fields)
        for row, live, share in zip(samples.rows, samples.live, samples.weights(), strict=True):
            dx.add((row, chunk.channels), live & chunk.live, gradient * share)

    grid = plan.spec.taps, plan.chunks(tile, plan.lanes), plan.pixel_blocks(tile)
    inputs = vars(layer) | {"x": None, "g": g}
    outputs = {"dx": jax.ShapeDtypeStruct(layer.x.shape, plan.wide)}
    (dx,) = _run(plan, "input_gradient", kernel, grid, tile, inputs, outputs, zeroed=True)
    return dx.astype(plan.dtype)


def field_gradient(
    plan: Plan, layer: Layer, g: jax.Array, tile: Tile | None = None
) -> list[jax.Array]:
    """The gradient of the offset and, if there is one, of the mask."""
    tile = tile or plan.tile("field_gradient")
    chunks = plan.chunks(tile, plan.offset_lanes)

    def kernel(
        tap: jax.Array,
        offset_group: jax.Array,
        block: jax.Array,
        x: Matrix,
        g: Matrix,
        weight: Matrix,
        doffset: Matrix,
        dmask: Matrix | None = None,
        **fields: Any,
    ) -> None:
        pixels = sampler.pixels(plan.spec, plan.batch, block, tile.pixels)
        samples = _locate(plan, pixels, offset_group, tap, **fields)

        def add_chunk(i: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            chunk = plan.chunk(tile, offset_group * chunks + i)
            gradient = _sample_gradient(plan, tile, pixels, chunk, tap, g, weight)
            corners = samples.corners(x, chunk.channels, chunk.live)
            return [
                total + (corner * gradient).sum(1, keepdims=True)
                for total, corner in zip(sums, corners, strict=True)
            ]

        zeros = [jnp.zeros((tile.pixels, 1), plan.wide)] * len(samples.rows)
        *shifts, modulation = samples.gradients(fold(chunks, add_chunk, zeros))
        column = sampler.field_column(plan.spec, offset_group, tap)
        for i, shift in enumerate(shifts):
            doffset.store((pixels.row, 2 * column + i), pixels.live, shift)
        if dmask is not None:
            dmask.store((pixels.row, column), pixels.live, modulation)

    outputs = {
        name: jax.ShapeDtypeStruct(field.shape, field.dtype)
        for name, field in (("doffset", layer.offset), ("dmask", layer.mask))
        if field is not None
    }
    grid = plan.spec.taps, plan.spec.offset_groups, plan.pixel_blocks(tile)
    return _run(plan, "field_gradient", kernel, grid, tile, vars(layer) | {"g": g}, outputs)


def weight_gradient(plan: Plan, layer: Layer, g: jax.Array, tile: Tile | None = None) -> jax.Array:
    """Each program sums over one part of the pixels. XLA adds the parts, so no atomics do."""
    spec = plan.spec
    tile = tile or plan.tile("weight_gradient")
    columns = plan.chunks(tile, plan.lanes) * plan.output_blocks(tile)
    pixel_blocks = max(plan.pixel_blocks(tile), 1)
    steps = blocks(pixel_blocks, max(_WEIGHT_PROGRAMS // (spec.taps * columns), 1))
    parts = blocks(pixel_blocks, steps)

    def kernel(
        tap: Any, column: Any, part: Any, x: Matrix, g: Matrix, dweight: Matrix, **fields: Any
    ) -> None:
        number, block = split(column, plan.output_blocks(tile))
        chunk = plan.chunk(tile, number)
        if plan.depthwise:
            outputs, live = chunk.lanes, chunk.live
        else:
            outputs, live = plan.outputs(tile, chunk.group, block)

        def add_pixels(step: jax.Array, sums: jax.Array) -> jax.Array:
            pixels = sampler.pixels(spec, plan.batch, part * steps + step, tile.pixels)
            values = _sample(plan, pixels, chunk, tap, x, **fields)
            cotangent = g.load((pixels.row, outputs), pixels.live & live)
            if plan.depthwise:
                return sums + values * cotangent.astype(plan.wide)
            return sums + plan.dot(cotangent, values, (0, 0))

        height = tile.pixels if plan.depthwise else tile.outputs
        sums = fold(steps, add_pixels, jnp.zeros((height, tile.channels), plan.wide))
        slab = part * spec.taps + tap
        if plan.depthwise:
            dweight.store((jnp.full((1, 1), slab), outputs), live, sums.sum(0, keepdims=True))
        else:
            dweight.store((_weight_rows(plan, chunk, slab), outputs.T), live.T & chunk.live, sums)

    inputs = vars(layer) | {"weight": None, "g": g}
    outputs = {"dweight": jax.ShapeDtypeStruct((parts, *layer.weight.shape), plan.wide)}
    grid = spec.taps, columns, parts
    (sums,) = _run(plan, "weight_gradient", kernel, grid, tile, inputs, outputs)
    return sums.sum(0).astype(plan.dtype)


def _run(
    plan: Plan, name: str, kernel: Callable[..., None], *args: Any, zeroed: bool = False
) -> list[jax.Array]:
    form = "depthwise_" if plan.depthwise else ""
    name = f"deform_conv2d_{form}{name}"
    return gpu_launch.run(name, kernel, *args, interpret=plan.interpret, zeroed=zeroed)


def _locate(
    plan: Plan,
    pixels: sampler.Pixels,
    offset_group: jax.Array,
    tap: jax.Array,
    offset: Matrix,
    mask: Matrix | None = None,
) -> sampler.Samples:
    return sampler.locate(plan.spec, plan.wide, pixels, offset_group, tap, offset, mask)


def _sample(
    plan: Plan, pixels: sampler.Pixels, chunk: Chunk, tap: jax.Array, x: Matrix, **fields: Matrix
) -> jax.Array:
    samples = _locate(plan, pixels, chunk.offset_group, tap, **fields)
    return sampler.blend(samples.corners(x, chunk.channels, chunk.live), samples.weights())


def _weight_rows(plan: Plan, chunk: Chunk, tap: jax.Array) -> jax.Array:
    """A chunk's rows in the weight as a `(taps * in/groups, out)` matrix."""
    return (tap - chunk.group) * plan.group_lanes + chunk.lanes


def _tap_weights(plan: Plan, chunk: Chunk, tap: jax.Array, weight: Matrix) -> jax.Array:
    return weight.load((jnp.full((1, 1), tap), chunk.lanes), chunk.live).astype(plan.wide)


def _sample_gradient(
    plan: Plan,
    tile: Tile,
    pixels: sampler.Pixels,
    chunk: Chunk,
    tap: jax.Array,
    g: Matrix,
    weight: Matrix,
) -> jax.Array:
    """The cotangent of a chunk's samples, `(pixels, channels)`."""
    if plan.depthwise:
        cotangent = g.load((pixels.row, chunk.lanes), pixels.live & chunk.live)
        return cotangent.astype(plan.wide) * _tap_weights(plan, chunk, tap, weight)

    def add_outputs(block: jax.Array, sums: jax.Array) -> jax.Array:
        outputs, live = plan.outputs(tile, chunk.group, block)
        cotangent = g.load((pixels.row, outputs), pixels.live & live)
        matrix = weight.load((_weight_rows(plan, chunk, tap).T, outputs), chunk.live.T & live)
        return sums + plan.dot(cotangent, matrix, (1, 1))

    zeros = jnp.zeros((tile.pixels, tile.channels), plan.wide)
    return fold(plan.output_blocks(tile), add_outputs, zeros)


def _activate(activation: str | None, sums: jax.Array, slope: jax.Array) -> jax.Array:
    # Comparisons, because Triton's maximum and minimum drop NaN.
    if activation == "leaky_relu":
        return jnp.where(sums < 0, sums * slope, sums)
    sums = jnp.where(sums < 0, 0, sums)
    return jnp.where(sums > 6, 6, sums) if activation == "relu6" else sums
