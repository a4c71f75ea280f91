"""Deformable convolution, a block of pixels at a time, so that the samples never leave the cache.

The gradients sample again instead of keeping the samples.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, even_size, loop, portion
from jaxkernels._src.native.dot import tiles
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, index, minimum, unravel
from jaxkernels._src.ops.conv.native import packing, weight_sums
from jaxkernels._src.ops.conv.problem import WeightLayout
from jaxkernels._src.ops.deform_conv.native.sampling import Block
from jaxkernels._src.ops.deform_conv.spec import DeformSpec

# A block of pixels, and the values of theirs that should stay in L2, or at the least in L3.
_BLOCK_PIXELS, _BLOCK_VALUES, _MAX_BLOCK_VALUES = 96, 1 << 16, 1 << 19
# The samples of a pixel whose products are summed in registers at one go.
_CHUNK_SAMPLES = 384


def _image(spec: DeformSpec, array: Ref) -> Ref:
    """`(N, *spatial, C)`."""
    return array.transpose(0, *range(2, len(array.shape)), 1) if spec.conv.channels_first else array


def _rows(image: Ref) -> Ref:
    return image.reshape(-1, image.shape[-1])


def _inputs(spec: DeformSpec, x: Ref, fields: Sequence[Ref]) -> tuple[Ref, Ref, Ref | None]:
    """The image, offsets and mask, as `Block` takes them."""
    x, offset, *mask = (copies.contiguous(_image(spec, a)) for a in (x, *fields))
    return x, _rows(offset), _rows(mask[0]) if mask else None


def _block_size(spec: DeformSpec, tile: Tile, pixels: int, channels: int) -> int:
    """Enough pixels to pay for reading the weights, while `channels` for each stay in L2."""
    corners = 2 * 2 ** len(spec.conv.axes) * spec.offset_groups * spec.taps
    most = min(_BLOCK_PIXELS, _BLOCK_VALUES // (channels + corners))
    return even_size(pixels, max(most, 4 * tile.rows), tile.rows)


def _columns(pixels: int, taps: int, channels: int) -> Ref:
    """Private `(pixels, taps, channels)`, whose pixels do not share cache sets."""
    rows = kernel.private(pixels, taps * channels, staggered=True)
    return rows.view([pixels, taps, channels], [rows.strides[0], channels, 1])


def forward(spec: DeformSpec, x: Ref, weight: Ref, fields: Sequence[Ref], output: Output) -> None:
    conv, inputs, layout = spec.conv, _inputs(spec, x, fields), WeightLayout.of(spec.conv)
    tile = tiles.choose(kernel.target(), conv.groups, layout.shape[1], layout.shape[3], spec.taps)
    weights, pixels = packing.Source(layout, weight).panels(tile), x.shape[0] * spec.pixels
    taps = even_size(spec.taps, _CHUNK_SAMPLES // tile.inputs)
    size = _block_size(spec, tile, pixels, taps * conv.in_channels + conv.out_channels)
    with output.viewed(functools.partial(_image, spec)).row_major() as result:
        for task in kernel.parallel(ceil_div(pixels, size)):
            first, count = task * size, minimum(pixels - task * size, size)
            block, columns = Block(spec, *inputs, size), _columns(size, taps, conv.in_channels)
            partial = kernel.private(tile.panels, size, tile.span)
            block.locate(first, count)
            for start in loop(0, spec.taps, taps):
                stop = minimum(start + taps, spec.taps)
                is_first = taps == spec.taps or index(start).equals(0)
                is_last = taps == spec.taps or index(stop).equals(spec.taps)
                for i in loop(count):
                    block.sample(i, (start, stop), 0, conv.in_channels, columns[i])
                for panel in loop(tile.panels):
                    source, channel = tile.place(panel)
                    for row in loop(0, count, tile.rows):
                        # The spare rows of the last tile compute the last pixel again.
                        rows = [minimum(row + m, count - 1) for m in range(tile.rows)]
                        sums = Sums(tile)
                        for tap in loop(start, stop):
                            samples = columns[:, tap - start, source]
                            sums.add_tap([samples[i] for i in rows], weights(panel)[tap])
                        for totals in sums.carry(partial[panel, row:], is_first, is_last):
                            y = _rows(result.places)[first + row :, channel]
                            locate = functools.partial(_locate, y, count - 1 - row, channel)
                            result.store_tile(totals, tile.starts, locate)


def _locate(pixels: Ref, last: Index, channel: Index, row: Index) -> tuple[Ref, Index]:
    return pixels[minimum(last, row)], channel


def weight_gradient(spec: DeformSpec, g: Ref, x: Ref, fields: Sequence[Ref], gradient: Ref) -> None:
    conv, inputs = spec.conv, _inputs(spec, x, fields)
    gradient = packing.view(WeightLayout.of(conv), gradient)
    g, pixels = _rows(copies.contiguous(_image(spec, g))), x.shape[0] * spec.pixels
    plan = weight_sums.plan(gradient.shape, pixels, kernel.target(), kernel.memory_budget())
    tile, margin = plan.tile, kernel.target().lanes
    # A task samples only the channels that its chunk of the gradient reads.
    channels = min(plan.channels, conv.in_channels)
    corners = 2 * 2 ** len(conv.axes) * spec.offset_groups
    size = min(plan.pixels, max(_MAX_BLOCK_VALUES // (spec.taps * (channels + corners)), 8))
    blocks = ceil_div(pixels, size)
    for chunk in weight_sums.chunks(plan, gradient):
        block = Block(spec, *inputs, size)
        columns = _columns(size, spec.taps, channels + 2 * margin).shift(margin)
        lowest = tile.place(chunk.first_panel)[0] + chunk.first_input
        lowest = 0 if channels == conv.in_channels else minimum(lowest, conv.in_channels - channels)
        chunk.select_taps(spec.taps, _spaced(columns.strides[1], 1))
        pitch, offsets = columns.strides[0], _spaced(columns.strides[0], g.strides[0])
        for number in loop(*portion(chunk.part, plan.parts, blocks)):
            first, count = number * size, minimum(pixels - number * size, size)
            block.locate(first, count)
            for i in loop(count):
                block.sample(i, (0, spec.taps), lowest, channels, columns[i])
            samples = columns.shift(chunk.first_input - lowest)
            chunk.add_block(count, samples, g[first], pitch, offsets)


def _spaced(first: int, second: int) -> Callable[[Index], tuple[Index, Index]]:
    return lambda i: (i * first, i * second)


def input_gradients(
    spec: DeformSpec, g: Ref, x: Ref, weight: Ref, fields: Sequence[Ref], gradients: Sequence[Ref]
) -> None:
    """The gradients of `x` and of `fields`.

    A sample may land anywhere in its image. So each task adds to a copy of one image that it owns,
    with no atomics, and the copies are added in order.
    """
    conv, inputs = spec.conv, _inputs(spec, x, fields)
    layout = dataclasses.replace(WeightLayout.of(conv).transposed, flipped=False)
    tile = tiles.choose(kernel.target(), conv.groups, layout.shape[1], layout.shape[3], 1)
    g = _rows(copies.contiguous(_image(spec, g), widen=tile.along is Lanes.OUTPUTS))
    weights, batch = packing.Source(layout, weight).panels(tile), x.shape[0]
    size = _block_size(spec, tile, spec.pixels, conv.in_channels + conv.out_channels)
    affordable = max(2 * kernel.memory_budget() // (4 * x.size), 1)
    parts = kernel.part_count(batch, min(ceil_div(spec.pixels, size), affordable))
    with contextlib.ExitStack() as stack:
        dx, d_offset, *d_mask = (
            stack.enter_context(copies.written_contiguously(_image(spec, gradient)))
            for gradient in gradients
        )
        dx = stack.enter_context(copies.summed(dx, parts, widen=True))
        for task in kernel.parallel(batch * parts):
            image, part = unravel(task, [batch, parts])
            block = Block(spec, *inputs, size)
            changes = _columns(size + tile.rows, 1, conv.in_channels)
            unread = kernel.private(conv.in_channels)
            copies.clear(dx[part, image])
            start, stop = (image * spec.pixels + edge for edge in portion(part, parts, spec.pixels))
            for first in loop(start, stop, size):
                count = minimum(stop - first, size)
                block.locate(first, count)
                for tap in loop(spec.taps):
                    for panel in loop(tile.panels):
                        source, channel = tile.place(panel)
                        for row in loop(0, count, tile.rows):
                            sums = Sums(tile)
                            rows = [first + minimum(row + m, count - 1) for m in range(tile.rows)]
                            sums.add_tap([g[i, source] for i in rows], weights(panel)[tap])
                            for m, vectors in enumerate(sums.rows()):
                                for at, vector in zip(tile.starts, vectors, strict=True):
                                    changes[row:, 0, channel:][m, at].store(vector)
                    for i in loop(count):
                        block.spread(i, tap, changes[i], dx[part, image], unread)
                for i in loop(count):
                    block.store_gradients(i, _rows(d_offset), _rows(d_mask[0]) if d_mask else None)
