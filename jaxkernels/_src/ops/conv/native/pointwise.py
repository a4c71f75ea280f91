"""Channels-first convolution whose window has no extent past the first axis, as in 1x1 or 3x1x1.

A plane's pixels then lie in one run of memory and use the same taps, so vectors run along them and
no image is transposed. This is the direct kernel's product with the roles swapped: a register
tile's rows are output channels, and its panel is a run of pixels.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, either, even_size, loop, overlapping, portion
from jaxkernels._src.native.dot import tiles
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.dot.tiles import Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, index, minimum, unravel
from jaxkernels._src.ops.conv.native import packing, regions
from jaxkernels._src.ops.conv.problem import UNIT_WINDOW, Problem

# The values of a block's copy, which stays in L2, and the most that are worth trying.
_BLOCK_VALUES, _MAX_BLOCK_VALUES = 1 << 16, 1 << 17
# With more of the lanes idle, transposing the images is faster.
_LEAST_USE = 0.75
# The longest dot product that is summed in registers.
_DOT_PIXELS = 512
_MAX_GRADIENT_CHANNELS = 640


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "pointwise"
    # The first axis, if the window extends along it. A frame is one step on it.
    frames: regions.Axis
    pixels: int  # of a frame
    tile: Tile


def plan(problem: Problem, target: Target) -> Plan | None:
    (taps, inputs, groups, _), windows = problem.weight.shape, problem.windows
    first, *others = (UNIT_WINDOW, *windows) if windows[0].is_pointwise else windows
    if not problem.channels_first or groups > 1 or not all(w.is_pointwise for w in others):
        return None
    pixels = math.prod(window.size for window in others)
    tile = tiles.along_outputs(target, 1, inputs, pixels)
    use = pixels / (tile.panels * len(tile.starts) * target.lanes)
    if use < _LEAST_USE or taps * inputs * tile.width > _MAX_BLOCK_VALUES:
        return None
    return Plan(regions.along(first), pixels, tile)


def _planes(image: Ref, pixels: int) -> Ref:
    """`(N, frames, C, pixels)`, of a channels-last view of a channels-first array."""
    batch, *spatial, channels = image.shape
    strides = image.strides[0], pixels, image.strides[-1], 1
    return image.view([batch, math.prod(spatial) // pixels, channels, pixels], strides)


def convolve(p: Plan, x: Ref, weight: packing.Source, output: Output) -> None:
    x, y, tile = _planes(x, p.pixels), _planes(output.places, p.pixels), p.tile
    stored = packing.view(weight.layout, weight.array)[:, :, 0]
    weights = copies.contiguous(stored.transpose(2, 0, 1), widen=True).transpose(1, 0, 2)
    weights = packing.in_order(weight.layout, weights).transpose(1, 0, 2)
    outputs, _, inputs = weights.shape
    taps, rows = p.frames.most_taps, min(tile.rows, outputs)
    reads = kernel.table(p.frames.reads(y.shape[1]))
    frames = y.shape[0] * y.shape[1]
    most = min(
        _BLOCK_VALUES // (taps * inputs * tile.width), tile.panels * frames // kernel.enough_tasks()
    )
    panels = even_size(tile.panels, most)
    counts = [y.shape[0], ceil_div(tile.panels, panels), y.shape[1]]
    least = copies.TASK_ELEMENTS // (panels * tile.width * (inputs + outputs))
    for first, last in kernel.parallel_ranges(math.prod(counts), least):
        block = kernel.private(panels, taps, inputs, tile.width)
        for step in loop(first, last):
            image, number, frame = unravel(step, counts)
            first_tap, count, source = (reads[frame, i].load() for i in range(3))
            for tap in loop(count):
                for i in loop(inputs):
                    plane = x[image, p.frames.source(source, tap), i]
                    for panel, pixel in _panels(tile, number, panels):
                        for start in tile.starts:
                            block[panel, tap, i, start].store(plane[pixel:][start].load(tile.lanes))
            for channel in overlapping(outputs, rows):
                for panel, pixel in _panels(tile, number, panels):
                    sums = Sums(tile, rows)
                    for tap in loop(count):
                        factors = weights[channel:, first_tap + tap * p.frames.tap_step]
                        sums.add_tap([factors[m] for m in range(rows)], block[panel, tap])
                    locate = functools.partial(_locate, y[image, frame, channel:, pixel], channel)
                    output.store_tile(sums.rows(), tile.starts, locate, one_channel=True)


def _locate(corner: Ref, channel: Index, row: Index) -> tuple[Ref, Index]:
    return corner[row], channel + row


def _panels(tile: Tile, block: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Loops over the panels of a block of `size`, each with its first pixel."""
    for panel in loop(minimum(tile.panels - block * size, size)):
        yield panel, tile.place(block * size + panel)[1]


def suits_gradient(p: Plan, problem: Problem, target: Target) -> bool:
    """Short dot products are slow, and with many channels, transposing the images costs little."""
    _, inputs, _, outputs = problem.weight.shape
    is_long = p.pixels >= _DOT_PIXELS // 4 and problem.pixels >= _DOT_PIXELS * target.threads
    return is_long and inputs + outputs <= _MAX_GRADIENT_CHANNELS


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref) -> None:
    """Each weight's is a dot product of two planes, which is summed a block of pixels at a time."""
    x, g, target = _planes(x, p.pixels), _planes(g, p.pixels), kernel.target()
    taps, inputs, _, outputs = gradient.shape
    size = even_size(
        p.pixels, min(_DOT_PIXELS, _MAX_BLOCK_VALUES // (inputs + outputs)), target.lanes
    )
    tile = tiles.along_inputs(target, 1, size, inputs)
    rows, columns = (ceil_div(n, m) * m for n, m in ((outputs, tile.rows), (inputs, tile.width)))
    reads = kernel.table(p.frames.reads(g.shape[1]))
    counts = [g.shape[0], ceil_div(p.pixels, size), g.shape[1]]
    steps = math.prod(counts)
    affordable = kernel.memory_budget() // (4 * gradient.size)
    parts = kernel.part_count(1, min(steps, affordable))
    with copies.summed(gradient[:, :, 0].transpose(2, 1, 0), parts) as partial:
        for part in kernel.parallel(parts):
            samples, cotangents = (kernel.private(n, size, staggered=True) for n in (columns, rows))
            totals = kernel.private(taps, rows, columns)
            for scratch in (samples, cotangents, totals):
                copies.clear(scratch)
            for step in loop(*portion(part, parts, steps)):
                image, number, frame = unravel(step, counts)
                first_tap, count, source = (reads[frame, i].load() for i in range(3))
                _copy_block(cotangents, g[image, frame], number)
                for tap in loop(count):
                    _copy_block(samples, x[image, p.frames.source(source, tap)], number)
                    for o in loop(0, rows, tile.rows):
                        for i in loop(0, columns, tile.width):
                            sums = Sums(tile)
                            factors = [cotangents[o:][m] for m in range(tile.rows)]
                            sums.add_tap(factors, samples[i:].transpose(1, 0))
                            corner = totals[first_tap + tap * p.frames.tap_step, o:, i]
                            sums.add_to([corner[m] for m in range(tile.rows)], is_first=False)
            for o in loop(outputs):
                for i in loop(inputs):
                    for tap in loop(taps):
                        partial[part, o, i, tap].store(totals[tap, o, i].load())


def _copy_block(block: Ref, planes: Ref, number: Index) -> None:
    """Copies block `number` of `(C, pixels)`. Zeros fill up the last."""
    size, channels = block.shape[1], planes.shape[0]
    whole, rest = divmod(planes.shape[1], size)
    for is_whole in either(index(number) < whole if rest else True):
        length = size if is_whole else rest
        copies.copy_block(block[:channels, :length], planes[:, number * size :][:, :length])
        if not is_whole:
            copies.clear(block[:channels, length:])
