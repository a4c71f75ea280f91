"""Direct convolution, for any window, and its weights' gradient. Images are channels-last."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import ceil_div, even_size, loop, overlapping, portion, when
from jaxkernels._src.native.dot import matrices, tiles
from jaxkernels._src.native.dot.sums import Sums, correction
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel
from jaxkernels._src.ops.conv.native import packing, regions, weight_sums
from jaxkernels._src.ops.conv.native.regions import Axis, Region
from jaxkernels._src.ops.conv.problem import Problem

# Weights that stay close at hand while a block of pixels passes, and weights so few that all of
# them stay in L1.
_CHUNK_WEIGHTS, _FEW_WEIGHTS = 1 << 14, 1 << 12
# Narrow groups take all their panels for one register tile at a time, up to this many weights, or
# this many where a vector spans groups and so uses each weight only a few times.
_GROUP_WEIGHTS, _SPANNING_WEIGHTS = 1 << 15, 6 << 10
_BLOCK_PIXELS = 96
_FEW_INPUTS = 16
_LONG_ROW = 1 << 15  # elements
# Fewer multiplications are not worth another thread's while.
_TASK_PRODUCTS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "direct"
    axes: tuple[Axis, ...]
    tile: Tile
    pixels: int  # in a block
    sweep: int  # pixels that take a panel before the next panel is read
    # A chunk of a panel's weights, which stays in cache for a sweep.
    taps: int
    inputs: int
    # Tasks split the pixels into parts, and the panels into splits.
    parts: int
    splits: int
    # Whether the taps along a row are summed as one run, with the few channels of each.
    joins_taps: bool = False


def plan(problem: Problem, target: Target) -> Plan:
    axes, weight = regions.of(problem), problem.weight
    taps, inputs, groups, outputs = weight.shape
    used = math.prod(axis.most_taps for axis in axes)
    tile = tiles.choose(target, groups, inputs, outputs, used, problem.dot(target))
    chunk = _CHUNK_WEIGHTS // tile.width
    inputs = tile.chunk(chunk) if tile.along is Lanes.OUTPUTS else tile.inputs
    chunk_taps = even_size(used, max(chunk // inputs, 1))
    pixels = _BLOCK_PIXELS // tile.rows * tile.rows
    sweep = tile.rows if weight.size * used // taps <= _FEW_WEIGHTS else pixels
    if tile.spans_groups:
        sweep = tile.rows if weight.size <= _SPANNING_WEIGHTS else 2 * tile.rows
    elif tile.has_narrow_groups and weight.size <= _GROUP_WEIGHTS:
        sweep = tile.rows
    sweep = pixels if tile.dot.is_shifted else sweep

    total = problem.batch * math.prod(axis.covered for axis in axes)
    work = regions.pairs(problem) * weight.size // taps
    tasks = max(1, min(kernel.enough_tasks(target), work // _TASK_PRODUCTS))
    # Every task reads all of what is not split, so the larger array is split first.
    splits = min(tile.panels, tasks) if weight.size > math.prod(problem.input_shape) else 1
    parts = max(1, min(ceil_div(tasks, splits), total // pixels))
    splits = min(tile.panels, ceil_div(tasks, parts))
    across = axes[-1]
    has_rows = inputs == tile.inputs and used in (chunk_taps, across.most_taps)
    is_run = across.input_per_tap == across.tap_step == groups == 1
    is_run &= across.window.boundary == "zeros" and not weight.flipped
    joins = is_run and has_rows and tile.along is Lanes.OUTPUTS and inputs <= _FEW_INPUTS
    return Plan(axes, tile, pixels, sweep, chunk_taps, inputs, parts, splits, joins)


def convolve(p: Plan, x: Ref, weight: packing.Source, output: Output) -> None:
    axes, tile, y = p.axes, p.tile, output.places
    x = matrices.image_for(tile, x)
    weights = weight.panels(tile)
    if any(axis.covered < axis.window.out for axis in axes):
        _fill(output)
    for task in kernel.parallel(p.parts * p.splits):
        part, split = unravel(task, [p.parts, p.splits])
        panels = portion(split, p.splits, tile.panels)
        block = _Block(p, x, weights, output)
        for region, start, stop in regions.shares(axes, x, y, part, p.parts, p.pixels):
            block.select_taps(region)
            for first in loop(start, stop, p.pixels):
                count = minimum(stop - first, p.pixels)
                block.select_pixels(region, first, count)
                for sweep in loop(0, count, p.sweep):
                    rows = minimum(count - sweep, p.sweep) if p.sweep > tile.rows else tile.rows
                    for panel in loop(*panels):
                        for chunk in _chunks(p, region.taps):
                            initial = block.correction(panel, chunk)
                            for row in loop(0, rows, tile.rows):
                                block.multiply(sweep + row, panel, chunk, initial)


class _Block:
    """A task's current pixels and taps, as offsets."""

    def __init__(self, p: Plan, x: Ref, weights: packing.Panels, output: Output) -> None:
        self._p, self._x, self._weights, self._output = p, x, weights, output
        self._taps = kernel.private(math.prod(axis.kernel for axis in p.axes), 2, dtype="int64")
        self._pixels = kernel.private(p.pixels + p.tile.rows, 2, dtype="int64")
        self._partial = kernel.private(p.pixels, p.tile.span, dtype=p.tile.dot.sums)

    def select_taps(self, region: Region) -> None:
        self._run = region.taps_across if self._p.joins_taps else 1
        for i in loop(region.taps):
            for column, entry in enumerate(region.tap(i)):
                self._taps[i, column].store(entry)

    def select_pixels(self, region: Region, first: Index, count: Index) -> None:
        region.list_pixels(self._pixels, first, count)
        # The spare rows of the last tile compute the last pixel again.
        for spare in loop(count, count + (self._p.tile.rows - 1)):
            self._pixels[spare].store(self._pixels[count - 1].load(2))

    def _add_taps(
        self, panel: Index, chunk: "_Chunk", sums: Sums, inputs: list[Ref], moves: bool
    ) -> None:
        run = minimum(self._run, chunk.taps[1] - chunk.taps[0]) if self._p.joins_taps else 1
        for i in loop(*chunk.taps, run):
            reach, tap = self._taps[i, 0].load() if moves else 0, self._taps[i, 1].load()
            channels = chunk.inputs[0], chunk.inputs[1] * run
            sums.add_tap(
                [pixel.shift(reach) for pixel in inputs], self._weights(panel)[tap], *channels
            )

    def correction(self, panel: Index, chunk: "_Chunk") -> list[Value]:
        def add(sums: Sums, zeros: Ref) -> None:
            self._add_taps(panel, chunk, sums, [zeros], moves=False)

        return correction(self._p.tile, add, self._p.axes[-1].kernel)

    def multiply(self, row: Index, panel: Index, chunk: "_Chunk", start: list[Value]) -> None:
        """Adds a chunk to the register tile from `row`, and after the last chunk stores it."""
        tile = self._p.tile
        source, channel = tile.place(panel)
        pixels = [self._pixels[row:][m] for m in range(tile.rows)]
        inputs = [self._x.shift(source).shift(pixel[0].load()) for pixel in pixels]
        sums = Sums(tile, start=start)

        def locate(m: Index) -> tuple[Ref, Index]:
            return self._output.places.shift(self._pixels[row:][m, 1].load() + channel), channel

        if tile.has_narrow_groups:
            self._prefetch_inputs(inputs, self._taps[chunk.taps[1] - 1, 0].load())
        if self._output.tensors:
            with when(chunk.is_last):
                for m in range(tile.rows):
                    self._output.prefetch_tensors(locate(m)[0], tile.width)
        self._add_taps(panel, chunk, sums, inputs, moves=True)
        for totals in sums.carry(self._partial[row:], chunk.is_first, chunk.is_last):
            self._output.store_tile(totals, tile.starts, locate)

    def _prefetch_inputs(self, inputs: list[Ref], last_tap: Index) -> None:
        """Asks for what the outputs below these will be the first to read.

        Narrow groups do so little with each input that they would otherwise wait for memory. Where
        there is no row below, or it is too far off to stay in the cache, it looks along this row.
        """
        p, (*_, down, across, _) = self._p, self._x.strides
        rows, columns = (range(min(axis.input_per_output, 2)) for axis in p.axes[-2:])
        ahead = [(i + 1) * down for i in rows]
        if p.axes[-2].window.out == 1 or down > _LONG_ROW:
            further = 2 * p.tile.rows * p.axes[-1].input_per_output * across
            ahead = [further - i * down for i in rows]
        channels = p.tile.input_lanes if p.tile.spans_groups else p.tile.inputs
        for pixel, offset, j in itertools.product(inputs, ahead, columns):
            pixel.shift(last_tap + offset - j * across).prefetch(channels, level=2)


@dataclasses.dataclass(frozen=True)
class _Chunk:
    taps: tuple[Index, Index]
    inputs: tuple[Index, Index]
    is_first: Value | bool = True
    is_last: Value | bool = True


def _chunks(p: Plan, taps: Index) -> Iterator[_Chunk]:
    inputs = p.tile.inputs
    if p.inputs == inputs and p.taps >= math.prod(axis.most_taps for axis in p.axes):
        yield _Chunk((0, taps), (0, inputs))
        return
    for tap in loop(0, taps, p.taps):
        for k in loop(0, inputs, p.inputs):
            ends = minimum(tap + p.taps, taps), minimum(k + p.inputs, inputs)
            is_last = index(ends[0] + ends[1]).equals(taps + inputs)
            yield _Chunk((tap, ends[0]), (k, ends[1]), index(tap + k).equals(0), is_last)


def _fill(output: Output) -> None:
    """Gives every pixel the result of one that no tap reaches."""
    channels = output.places.shape[-1]
    pixels = output.places.reshape(-1, channels)
    lanes = min(kernel.target().lanes, channels)
    for first, last in kernel.parallel_ranges(pixels.shape[0], copies.TASK_ELEMENTS // channels):
        for pixel in loop(first, last):
            for channel in overlapping(channels, lanes):
                output.store(values.zeros(lanes), pixels[pixel, channel], channel)


@dataclasses.dataclass(frozen=True)
class Gradient:
    name = "direct"
    axes: tuple[Axis, ...]
    # Whether it is summed as that of the transposed convolution, whose outputs are our inputs.
    is_transposed: bool
    sums: weight_sums.Plan


def plan_gradient(problem: Problem, target: Target) -> Gradient:
    _, inputs, _, outputs = problem.weight.shape
    can_transpose = all(w.spread == 1 and w.boundary == "zeros" for w in problem.windows)
    # Few outputs would leave lanes idle.
    use_of_inputs, use_of_outputs = (n / ceil_div(n, target.lanes) for n in (inputs, outputs))
    is_narrow = outputs < target.lanes or (problem.weight.shape[0] == 1 and outputs < inputs)
    is_transposed = can_transpose and is_narrow and use_of_outputs * 1.05 < use_of_inputs
    summed = problem.transposed if is_transposed else problem
    axes = regions.of(summed)
    pixels = problem.batch * math.prod(axis.covered for axis in axes)
    sums = weight_sums.plan(
        summed.weight.shape, pixels, target, problem.spare_bytes, problem.dot(target)
    )
    return Gradient(axes, is_transposed, sums)


def weight_gradient(plan: Gradient, x: Ref, g: Ref, gradient: Ref) -> None:
    """`gradient` is `(taps, inputs, groups, outputs)`, with any strides."""
    p, axes = plan.sums, plan.axes
    if plan.is_transposed:
        x, g, gradient = g, x, packing.flipped(gradient).transpose(0, 3, 2, 1)
    widens = p.tile.along is Lanes.OUTPUTS and p.tile.dot.depth == 1
    x, g = copies.contiguous(x, widen=widens), copies.contiguous(g)
    pitch = x.shape[-1] * axes[-1].input_per_output
    for chunk in weight_sums.chunks(p, gradient):
        pixels = kernel.private(p.pixels, 2, dtype="int64")
        for region, start, stop in regions.shares(axes, x, g, chunk.part, p.parts, p.pixels):
            chunk.select_taps(region.taps, region.tap)
            for first in loop(start, stop, p.pixels):
                count = minimum(stop - first, p.pixels)
                region.list_pixels(pixels, first, count)
                chunk.add_block(count, x.shift(chunk.first_input), g, pitch, _listed(pixels))


def _listed(pixels: Ref) -> Callable[[Index], tuple[Index, Index]]:
    return lambda i: (pixels[i, 0].load(), pixels[i, 1].load())
