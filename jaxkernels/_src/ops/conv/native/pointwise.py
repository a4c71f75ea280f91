"""Channels-first convolution whose window has no extent past the first axis, as in 1x1 or 3x1x1.

A plane's pixels then lie in one run of memory and use the same taps, so vectors run along them and
no image is transposed. This is the direct kernel's product with the roles swapped: a register
tile's rows are output channels, and its panel is a run of pixels.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxkernels._src.convolution.native import tiles
from jaxkernels._src.convolution.native.epilogue import Epilogue
from jaxkernels._src.convolution.native.products import Sums
from jaxkernels._src.convolution.native.tiles import Tile
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, either, even_size, loop, overlapping
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, index, minimum, unravel
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.windows import UNIT_AXIS, Sliding

# The values of a block's copy, which stays in L2, and the most that are worth trying.
_BLOCK_VALUES, _MAX_BLOCK_VALUES = 1 << 16, 1 << 17
# With more of the lanes idle, transposing the images is faster.
_LEAST_USE = 0.75
# The longest dot product that is summed in registers.
_DOT_PIXELS = 512
_MAX_GRADIENT_CHANNELS = 640


@dataclasses.dataclass(frozen=True)
class Plan:
    # The first axis, if the window extends along it. A frame is one step on it.
    frames: regions.Axis
    pixels: int  # of a frame
    tile: Tile


def plan(axes: Sequence[Sliding], weight: Ref, *, transposed: bool) -> Plan | None:
    """`weight` is `(taps, inputs, groups, outputs)`."""
    taps, inputs, groups, _ = weight.shape
    first, *others = (UNIT_AXIS, *axes) if _is_pointwise(axes[0]) else axes
    if groups > 1 or not others or not all(map(_is_pointwise, others)):
        return None
    pixels, target = math.prod(axis.size for axis in others), kernel.target()
    tile = tiles.along_outputs(target, 1, inputs, pixels)
    use = pixels / (tile.panels * len(tile.starts) * target.lanes)
    if use < _LEAST_USE or taps * inputs * tile.width > _MAX_BLOCK_VALUES:
        return None
    return Plan((regions.transposed if transposed else regions.forward)(first), pixels, tile)


def _is_pointwise(axis: Sliding) -> bool:
    return (axis.kernel, axis.stride, axis.low, axis.out) == (1, 1, 0, axis.size)


def _planes(image: Ref, pixels: int) -> Ref:
    """`(N, frames, C, pixels)`, of a channels-last view of a channels-first array."""
    batch, *spatial, channels = image.shape
    strides = image.strides[0], pixels, image.strides[-1], 1
    return image.view([batch, math.prod(spatial) // pixels, channels, pixels], strides)


def convolve(p: Plan, x: Ref, weight: Ref, y: Ref, epilogue: Epilogue) -> None:
    kernel.label("pointwise")
    x, y, tile = _planes(x, p.pixels), _planes(y, p.pixels), p.tile
    weights = copies.contiguous(weight[:, :, 0].transpose(2, 0, 1), widen=True)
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
                    plane = x[image, source + tap * p.frames.input_per_tap, i]
                    for panel, pixel in _panels(tile, number, panels):
                        for start in tile.starts:
                            block[panel, tap, i, start].store(plane[pixel:][start].load(tile.lanes))
            for output in overlapping(outputs, rows):
                for panel, pixel in _panels(tile, number, panels):
                    sums = Sums(tile, rows)
                    for tap in loop(count):
                        factors = weights[output:, first_tap + tap * p.frames.tap_step]
                        sums.add_tap([factors[m] for m in range(rows)], block[panel, tap])
                    for m, row in enumerate(sums.rows()):
                        results = [epilogue(total, output + m, channels=1) for total in row]
                        for start, result in zip(tile.starts, results, strict=True):
                            y[image, frame, output:, pixel:][m, start].store(result)


def _panels(tile: Tile, block: Index, size: int) -> Iterator[tuple[Index, Index]]:
    """Loops over the panels of a block of `size`, each with its first pixel."""
    for panel in loop(minimum(tile.panels - block * size, size)):
        yield panel, tile.place(block * size + panel)[1]


def suits_gradient(p: Plan, g: Ref, gradient: Ref) -> bool:
    """Short dot products are slow, and with many channels, transposing the images costs little."""
    _, inputs, _, outputs = gradient.shape
    is_long = (
        p.pixels >= _DOT_PIXELS // 4 and g.size // outputs >= _DOT_PIXELS * kernel.target().threads
    )
    return is_long and inputs + outputs <= _MAX_GRADIENT_CHANNELS


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref) -> None:
    """Each weight's is a dot product of two planes, which is summed a block of pixels at a time."""
    kernel.label("pointwise")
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
    parts = kernel.part_count(1, min(steps, kernel.memory_budget() // (4 * gradient.size)))
    with copies.summed(gradient[:, :, 0].transpose(2, 1, 0), parts) as partial:
        for part in kernel.parallel(parts):
            samples, cotangents = (kernel.private(n, size, staggered=True) for n in (columns, rows))
            totals = kernel.private(taps, rows, columns)
            for scratch in (samples, cotangents, totals):
                copies.clear(scratch)
            for step in loop(part * steps // parts, (part + 1) * steps // parts):
                image, number, frame = unravel(step, counts)
                first_tap, count, source = (reads[frame, i].load() for i in range(3))
                _copy_block(cotangents, g[image, frame], number)
                for tap in loop(count):
                    _copy_block(samples, x[image, source + tap * p.frames.input_per_tap], number)
                    for o in loop(0, rows, tile.rows):
                        for i in loop(0, columns, tile.width):
                            sums = Sums(tile)
                            factors = [cotangents[o:][m] for m in range(tile.rows)]
                            sums.add_tap(factors, samples[i:].transpose(1, 0))
                            corner = totals[first_tap + tap, o:, i]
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
