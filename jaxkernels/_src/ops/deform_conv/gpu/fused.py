"""The four GPU kernels that sample straight into the tensor cores, with no columns in memory.

A *segment* is a run of input channels within one offset group and one weight group, so its samples
share their positions and their matrix. A *chunk* is as much of a segment as fits one tile. XLA pads
each product's right-hand side to whole tiles. Only the input's gradient uses atomic adds.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src.ops.deform_conv.gpu import taps
from jaxkernels._src.ops.deform_conv.gpu.plan import Layer, Plan
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import (
    LINE_BYTES,
    OPERAND,
    PRODUCT_ROWS,
    Add,
    Block,
    Matrix,
    Product,
    Span,
    Tile,
)
from jaxkernels._src.pallas.indexing import blocks, fold, split

# The output channels of one block. Each block samples anew, so this is as much as registers allow.
OUTPUTS = 128
# Blocks for the weight's gradient: four for each of an H100's 132 multiprocessors.
_WEIGHT_BLOCKS = 528
# Pixels are numbered down the columns of strips this high. A tile is then a patch, not a line,
# and its samples share more cache lines.
_STRIP = 8
# The float32 values of one atomic add.
_ATOMIC_VECTOR = 4


def forward(
    plan: Plan,
    layer: Layer,
    bias: jax.Array | None,
    slope: jax.Array | None,
    dtype: Any,
    outputs: int = OUTPUTS,
) -> jax.Array:
    """The result in `dtype`. The activation is applied only if there is a `slope`."""
    spec, conv, tile = plan.spec, plan.spec.conv, _tile(plan, plan.vector)
    product, parts = _divide_outputs(plan, tile, outputs)
    chunks, segments = blocks(plan.segment, tile.width), plan.group_inputs // plan.segment
    stored = _round_up(plan.group_outputs, tile.vector)

    def kernel(
        block: Block,
        part: jax.Array,
        group: jax.Array,
        number: jax.Array,
        x: Matrix,
        operand: Matrix,
        y: Matrix,
        bias: Matrix | None = None,
        slope: Matrix | None = None,
        **fields: Matrix,
    ) -> None:
        pixels = _patch(plan, block, number)

        def loop(add: Add, sums: Any) -> Any:
            def add_tap(step: jax.Array, sums: Any) -> Any:
                segment, tap = split(step, spec.taps)
                offset_group, start = _place(plan, group * segments + segment)
                corners = taps.locate(plan, pixels, offset_group, tap, **fields)

                def add_chunk(chunk: jax.Array, sums: Any) -> Any:
                    values = corners.sample(x, tile.span(chunk, plan.segment, start))
                    return add(sums, step * chunks + chunk, values)

                return fold(chunks, add_chunk, sums)

            return fold(segments * spec.taps, add_tap, sums)

        first_row = (group * parts + part) * (product.tiles * tile.width)
        steps = segments * spec.taps * chunks
        for i, sums in enumerate(block.multiply(operand, first_row, 0, steps, loop)):
            first = (part * product.tiles + i) * tile.width
            span = Span(group * stored + first, stored - first)
            if bias is not None:
                sums += bias.load(block.full_rows(0, jnp.int32), pixels.live, span)
            if slope is not None:
                sums = _activate(conv.activation, sums, slope.scalar(0))
            y.store(pixels.row, pixels.live, span, sums)

    # (groups, outputs, segments, taps, channels): the summed axes come last.
    weight = _padded_weight(plan, layer, tile, parts * product.tiles * tile.width)
    weight = weight.transpose(0, 4, 1, 2, 3).reshape(-1, segments * spec.taps * weight.shape[3])
    inputs = {
        "x": plan.by_offset_group(layer.x),
        OPERAND: weight,
        "bias": None if bias is None else _pad_groups(plan, bias.astype(plan.wide), stored),
        "slope": None if slope is None else jnp.full((1,), slope, plan.wide),
    }
    result = {"y": jax.ShapeDtypeStruct((plan.batch, *conv.outs, conv.groups * stored), dtype)}
    grid = parts, conv.groups, _pixel_tiles(plan)
    (y,) = _run(plan, "forward", kernel, grid, tile, inputs | layer.fields, result, product=product)
    y = y.reshape(*y.shape[:-1], conv.groups, stored)[..., : plan.group_outputs]
    return y.reshape(*y.shape[:-2], conv.out_channels)


def gradients(plan: Plan, layer: Layer, g: jax.Array) -> list[jax.Array]:
    """Those of `x`, the weight, the offset and, if there is one, the mask."""
    arguments = plan, layer, g.astype(plan.operand_type)
    return [input_gradient(*arguments), weight_gradient(*arguments), *field_gradient(*arguments)]


def input_gradient(plan: Plan, layer: Layer, g: jax.Array) -> jax.Array:
    """Adds each sample's gradient to its four corners."""
    tile = _tile(plan, _ATOMIC_VECTOR)

    def kernel(
        block: Block,
        tap: jax.Array,
        chunk: jax.Array,
        segment: jax.Array,
        number: jax.Array,
        g: Matrix,
        operand: Matrix,
        dx: Matrix,
        **fields: Matrix,
    ) -> None:
        pixels, (offset_group, start) = _patch(plan, block, number), _place(plan, segment)
        gradient = _sample_gradient(plan, pixels, segment, tap, chunk, g, operand)
        corners = taps.locate(plan, pixels, offset_group, tap, **fields)
        corners.add_to(dx, tile.span(chunk, plan.segment, start), gradient)

    grid = plan.spec.taps, blocks(plan.segment, tile.width), _segments(plan), _pixel_tiles(plan)
    inputs = _backward_inputs(plan, layer, tile, g)
    outputs = {"dx": jax.ShapeDtypeStruct(plan.by_offset_group(layer.x).shape, plan.wide)}
    (dx,) = _run(plan, "input_gradient", kernel, grid, tile, inputs, outputs, zeroed=True)
    return dx.reshape(layer.x.shape).astype(plan.dtype)


def field_gradient(plan: Plan, layer: Layer, g: jax.Array) -> list[jax.Array]:
    """The gradient of the offset and, if there is one, of the mask."""
    tile, outputs = _tile(plan, plan.vector), layer.field_gradients
    chunks, segments = blocks(plan.segment, tile.width), plan.offset_channels // plan.segment

    def kernel(
        block: Block,
        tap: jax.Array,
        offset_group: jax.Array,
        number: jax.Array,
        x: Matrix,
        g: Matrix,
        operand: Matrix,
        offset: Matrix,
        mask: Matrix | None = None,
        **outputs: Matrix,
    ) -> None:
        pixels = _patch(plan, block, number)
        corners = taps.locate(plan, pixels, offset_group, tap, offset, mask)

        def add_chunk(step: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
            own, chunk = split(step, chunks)
            segment = offset_group * segments + own
            gradient = _sample_gradient(plan, pixels, segment, tap, chunk, g, operand)
            span = tile.span(chunk, plan.segment, own * plan.segment)
            return corners.add_weight_gradients(sums, x, span, gradient)

        zeros = [block.full_rows(0, plan.wide)] * len(corners.rows)
        assert corners.pull_back is not None
        corners.pull_back(fold(segments * chunks, add_chunk, zeros), **outputs)

    grid = plan.spec.taps, plan.spec.offset_groups, _pixel_tiles(plan)
    inputs = {"x": plan.by_offset_group(layer.x), **_backward_inputs(plan, layer, tile, g)}
    return _run(plan, "field_gradient", kernel, grid, tile, inputs, outputs)


def weight_gradient(plan: Plan, layer: Layer, g: jax.Array, outputs: int = OUTPUTS) -> jax.Array:
    """Each block sums over one share of the pixels. XLA adds the shares, so no atomics do."""
    spec, conv = plan.spec, plan.spec.conv
    tile = Tile(PRODUCT_ROWS, PRODUCT_ROWS // plan.vector, plan.vector)
    product, parts = _divide_outputs(plan, tile, outputs, transposed=True)
    padded, chunks = parts * product.tiles * tile.width, blocks(plan.segment, tile.width)
    per_share = spec.taps * parts * chunks * _segments(plan)
    steps = blocks(_pixel_tiles(plan), max(_WEIGHT_BLOCKS // per_share, 1))
    shares = blocks(_pixel_tiles(plan), steps)

    def kernel(
        block: Block,
        tap: jax.Array,
        part: jax.Array,
        chunk: jax.Array,
        segment: jax.Array,
        share: jax.Array,
        x: Matrix,
        operand: Matrix,
        d_weight: Matrix,
        **fields: Matrix,
    ) -> None:
        offset_group, start = _place(plan, segment)
        first_pixel = share * (steps * tile.rows)

        def loop(add: Add, sums: Any) -> Any:
            def add_pixels(step: jax.Array, sums: Any) -> Any:
                pixels = taps.Pixels.at(plan, first_pixel + step * tile.rows + block.down())
                corners = taps.locate(plan, pixels, offset_group, tap, **fields)
                return add(sums, step, corners.sample(x, tile.span(chunk, plan.segment, start)))

            return fold(steps, add_pixels, sums)

        first = part * (product.tiles * tile.width)
        group = split(segment * plan.segment, plan.group_inputs)[0]
        channel = chunk * tile.rows + block.down()
        row = (share * spec.taps + tap) * conv.in_channels + segment * plan.segment + channel
        tiles = block.multiply(operand, group * padded + first, first_pixel, steps, loop)
        for i, sums in enumerate(tiles):
            d_weight.store(row, channel < plan.segment, Span(first + i * tile.width), sums)

    g = _pad_groups(plan, g.reshape(-1, conv.out_channels), padded)
    g = jnp.pad(g.T, [(0, 0), (0, shares * steps * tile.rows - len(g))])
    inputs = {"x": plan.by_offset_group(layer.x), OPERAND: g, **layer.fields}
    shape = shares, spec.taps, conv.groups, plan.group_inputs, padded
    result = {"d_weight": jax.ShapeDtypeStruct(shape, plan.wide)}
    grid = spec.taps, parts, chunks, _segments(plan), shares
    (sums,) = _run(plan, "weight_gradient", kernel, grid, tile, inputs, result, product=product)
    d_weight = sums[..., : plan.group_outputs].sum(0).swapaxes(1, 2)
    return d_weight.reshape(layer.weight.shape).astype(plan.dtype)


def _sample_gradient(
    plan: Plan, pixels: taps.Pixels, segment: Any, tap: Any, chunk: Any, g: Matrix, weight: Matrix
) -> jax.Array:
    """The cotangent of a chunk's samples."""
    tile = g.block.tile
    stored = _round_up(plan.group_outputs, tile.vector)
    start = split(segment * plan.segment, plan.group_inputs)[0] * stored
    steps = blocks(stored, tile.width)

    def loop(add: Add, sums: Any) -> Any:
        def add_outputs(step: jax.Array, sums: Any) -> Any:
            return add(sums, step, g.load(pixels.row, pixels.live, tile.span(step, stored, start)))

        return fold(steps, add_outputs, sums)

    number = (segment * plan.spec.taps + tap) * blocks(plan.segment, tile.width) + chunk
    return g.block.multiply(weight, number * tile.width, 0, steps, loop)[0]


def _backward_inputs(plan: Plan, layer: Layer, tile: Tile, g: jax.Array) -> dict[str, jax.Array]:
    """What `_sample_gradient` and `taps.locate` read."""
    weight = _padded_weight(plan, layer, tile, _round_up(plan.group_outputs, tile.width))
    g = _pad_groups(plan, g, _round_up(plan.group_outputs, tile.vector))
    return {"g": g, OPERAND: weight, **layer.fields}


def _padded_weight(plan: Plan, layer: Layer, tile: Tile, outputs: int) -> jax.Array:
    """`(groups, segments of a group, taps, a segment's channels in whole chunks, outputs)`."""
    shape = plan.spec.taps, -1, plan.segment, plan.spec.conv.groups, plan.group_outputs
    weight = layer.weight.astype(plan.operand_type).reshape(shape).transpose(3, 1, 0, 2, 4)
    padding = (0, -plan.segment % tile.width), (0, outputs - plan.group_outputs)
    return jnp.pad(weight, [(0, 0)] * 3 + [*padding])


def _pad_groups(plan: Plan, array: jax.Array, outputs: int) -> jax.Array:
    """Pads the last axis to `outputs` channels in each weight group."""
    *others, _ = array.shape
    groups = array.reshape(*others, plan.spec.conv.groups, plan.group_outputs)
    padding = [(0, 0)] * array.ndim + [(0, outputs - plan.group_outputs)]
    return jnp.pad(groups, padding).reshape(*others, -1)


def _tile(plan: Plan, vector: int) -> Tile:
    """One cache line of the product's operands wide."""
    return Tile(PRODUCT_ROWS, LINE_BYTES // plan.operand_type.itemsize // vector, vector)


def _divide_outputs(
    plan: Plan, tile: Tile, outputs: int, *, transposed: bool = False
) -> tuple[Product, int]:
    """A product of at most `outputs` channels, and how many of them a weight group needs."""
    parts = blocks(plan.group_outputs, outputs)
    return Product(blocks(plan.group_outputs, parts * tile.width), transposed), parts


def _segments(plan: Plan) -> int:
    return plan.spec.conv.in_channels // plan.segment


def _place(plan: Plan, segment: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A segment's offset group, and its first channel there."""
    return split(segment * plan.segment, plan.offset_channels)


def _pixel_tiles(plan: Plan) -> int:
    return blocks(plan.batch * plan.spec.pixels, PRODUCT_ROWS)


def _round_up(count: int, multiple: int) -> int:
    return blocks(count, multiple) * multiple


def _patch(plan: Plan, block: Block, number: jax.Array) -> taps.Pixels:
    height, width = plan.spec.conv.outs
    image, pixel = split(number * PRODUCT_ROWS + block.down(), plan.spec.pixels)
    strip, pixel = split(pixel, _STRIP * width)
    x, y = split(pixel, _STRIP)
    if height % _STRIP:
        short_x, short_y = split(pixel, height % _STRIP)
        is_short = strip == height // _STRIP
        x, y = jnp.where(is_short, short_x, x), jnp.where(is_short, short_y, y)
    y += strip * _STRIP
    return taps.Pixels(image, (y, x), (image * height + y) * width + x, image < plan.batch)


def _run(
    plan: Plan, name: str, kernel: Callable[..., None], *args: Any, **options: Any
) -> list[jax.Array]:
    run = functools.partial(launch.run, interpret=plan.interpret, product=Product())
    return run(f"deform_conv2d_{name}", kernel, *args, **options)


def _activate(activation: str | None, sums: jax.Array, slope: jax.Array) -> jax.Array:
    # Comparisons, because Triton's maximum and minimum drop NaN.
    if activation == "leaky_relu":
        return jnp.where(sums < 0, sums * slope, sums)
    sums = jnp.where(sums < 0, 0, sums)
    return jnp.where(sums > 6, 6, sums) if activation == "relu6" else sums
