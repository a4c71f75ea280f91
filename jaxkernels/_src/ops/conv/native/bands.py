"""A depthwise convolution with the 1x1 layers around it, a band of rows at a time.

The wide images between those layers would each go to memory and back. Here a band of them stays in
the cache of one core. A task walks down its rows, and keeps the inputs that bands share in a ring.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, ceil_div, portion, repeat_while
from jaxkernels._src.native.dot import blocks, matrices, tiles
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, Value, index, maximum, minimum, where
from jaxkernels._src.ops.conv.native import depthwise, packing
from jaxkernels._src.ops.conv.problem import Problem

# The values of a band, and the weights of both 1x1 layers, that stay in L2.
_BAND_VALUES, _MAX_WEIGHTS = 1 << 16, 1 << 17
# A smaller image stays in the cache anyway.
_LEAST_VALUES = 1 << 16
_BAND_PIXELS = 112
# The share of the expansion that may be computed twice, where the rows of two tasks meet.
_MAX_OVERLAP = 0.15


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "bands"
    expansion: Tile | None
    strips: depthwise.Plan
    projection: Tile | None
    rows: int  # outputs of a band
    tasks: int


def _tile(problem: Problem, target: Target) -> Tile | None:
    """That of a 1x1 layer, with no more rows than a row has pixels. `None` for any other layer."""
    _, inputs, groups, outputs = problem.weight.shape
    is_wide = tiles.choose(target, groups, inputs, outputs, 1).along is Lanes.OUTPUTS
    if not (problem.is_matrix_product and is_wide):
        return None
    dot = problem.dot(target)
    tile = tiles.for_matrices(target, problem.pixels, dot.words(inputs), outputs, dot)
    return dataclasses.replace(tile, rows=min(tile.rows, problem.windows[-1].size))


def plan(
    expansion: Problem | None, problem: Problem, projection: Problem | None, target: Target
) -> Plan | None:
    """`None` where one layer after the other is as fast."""
    strips, others = depthwise.plan(problem, target), [p for p in (expansion, projection) if p]
    if not strips or len(problem.windows) != 2 or problem.channels_first:
        return None
    (down, across), channels = problem.windows, problem.weight.shape[2]
    if down.spread > 1 or down.boundary != "zeros" or down.stride > down.span:
        return None
    weights = sum(p.weight.size for p in others)
    if weights > _MAX_WEIGHTS or not all(_tile(p, target) for p in others):
        return None
    lines, shared = problem.batch * down.out, down.span - down.stride if expansion else 0
    affordable = int(lines * down.stride * _MAX_OVERLAP / max(shared, 0.5)) + 1
    tasks = min(kernel.enough_tasks(target), affordable, lines) // target.threads * target.threads
    if not tasks or problem.batch * down.size * across.size * channels < _LEAST_VALUES:
        return None
    # Half of that overlap is faster, as long as each thread has a task.
    tasks = min(tasks, max(affordable // 2 // target.threads, 1) * target.threads)
    in_cache = _BAND_VALUES // (across.size * channels * down.stride)
    rows = max(min(in_cache, ceil_div(_BAND_PIXELS, across.out), down.out), 1)
    first, last = (_tile(p, target) if p else None for p in (expansion, projection))
    return Plan(first, strips, last, rows, tasks)


class Part(NamedTuple):
    """One of the layers. An `output` that goes to the next one has no results of its own."""

    weight: packing.Source
    output: Output


def _into(output: Output, result: Ref) -> Output:
    return dataclasses.replace(output, results=[result])


class _Product:
    """A 1x1 layer. Make it outside any stage, since it may add one that packs the weights."""

    def __init__(self, tile: Tile, part: Part) -> None:
        self.tile, self.output, self._panels = tile, part.output, part.weight.panels(tile)

    def multiply(self, x: Ref, count: Index, most: int, output: Output, first: Index) -> None:
        """Takes `count` rows of `x`, never over `most`, to the pixels of `output` from `first`."""
        tile, y = self.tile, output.places.reshape(-1, self.tile.outputs)
        if matrices.is_in_words(x, tile.dot.inputs):
            words = matrices.as_words(x)
        else:
            words = kernel.private(most, tile.inputs)
            matrices.copy_rows(words, x, 0, count, tile.dot.inputs)
        rows = blocks.Rows.of(words)
        for panel, own, skipped in blocks.panels(tile, 0, tile.panels):
            channel, weights = tile.place(panel)[1] + skipped, self._panels(panel)[0, :, skipped:]
            for _, row, sums in blocks.multiply(own, rows, count, weights, tile.inputs):
                locate = tiles.rows_at(y[first + row :, channel], channel)
                output.store_tile(sums.rows(), own.starts, locate)


def _bands(p: Plan, lines: int, task: Index) -> Iterator[tuple[Value, Index, Index]]:
    """Loops over a task's bands: the first row, the number of rows, and how many lie above."""
    start, stop = portion(task, p.tasks, lines)
    height, line = p.strips.axes[0].window.out, Variable(start)
    for _ in repeat_while(lambda: line.value < stop):
        first = line.value
        count = minimum(minimum(height - first % height, stop - first), p.rows)
        yield first, count, minimum(first - start, first % height)
        line.value = first + count


def _expand(
    layer: _Product, image: Ref, start: Index, stop: Index, ring: Ref, slot: depthwise.Slot
) -> None:
    """A range of rows, into a `ring` of them. Where that wraps around, they are two runs."""
    (slots, width, _), row = ring.shape, Variable(start)
    for _ in repeat_while(lambda: row.value < stop):
        first = slot(row.value)
        pixels = minimum(stop - row.value, slots - first) * width
        source = image.reshape(-1, image.shape[-1])[row.value * width :]
        layer.multiply(source, pixels, slots * width, _into(layer.output, ring), first * width)
        row.value += pixels // width


def convolve(p: Plan, x: Ref, before: Part | None, middle: Part, after: Part | None) -> None:
    """`x` is channels-last and contiguous."""
    down, across = (axis.window for axis in p.strips.axes)
    batch, channels, shared = x.shape[0], middle.weight.layout.shape[2], down.span - down.stride
    expansion = _Product(p.expansion, before) if p.expansion and before else None
    projection = _Product(p.projection, after) if p.projection and after else None
    narrowed = projection.tile.dot.inputs if projection else "float32"
    filters, slots = middle.weight.row_major(widen=True), p.rows * down.stride + shared
    for task in kernel.parallel(p.tasks):
        ring = kernel.private(slots if expansion else 0, across.size, channels)
        band = kernel.private(p.rows if projection else 0, across.out, channels, dtype=narrowed)
        for line, count, above in _bands(p, batch * down.out, task):
            wide, slot, result = x, None, middle.output
            if expansion:
                top = line % down.out * down.stride - down.low
                slot = functools.partial(_slot, top - above * down.stride, slots)
                # The band above has left the rows that the two share in the ring.
                start = maximum(where(index(above) > 0, top + shared, top), 0)
                stop = minimum(top + count * down.stride + shared, down.size)
                _expand(expansion, x[line // down.out], start, stop, ring, slot)
                wide = ring.view([batch, *ring.shape], [0, *ring.strides])
            if projection:
                result = _into(result, _in_place_of(band, line, batch, down.out))
            depthwise.convolve_lines(p.strips, wide, filters, result, line, line + count, slot)
            if projection:
                source, pixels = band.reshape(-1, channels), count * across.out
                first = line * across.out
                projection.multiply(source, pixels, source.shape[0], projection.output, first)


def _slot(first: Index, slots: int, row: Index) -> Index:
    return (row - first) % slots


def _in_place_of(band: Ref, first_row: Index, batch: int, height: int) -> Ref:
    """The whole batch of images, of which only the rows from `first_row` on exist, in `band`."""
    return band.shift(first_row * -band.strides[0]).view(
        [batch, height, *band.shape[1:]], [height * band.strides[0], *band.strides]
    )
