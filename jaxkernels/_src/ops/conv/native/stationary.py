"""Weight-stationary convolution, for a large weight on few pixels. Images are channels-last.

Reading the weights is then most of the work. So each is read once, in the order in which it lies in
memory, and meets all its pixels at that moment, while the sums of the whole image wait in scratch.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
import numpy.typing as npt

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, even_size, loop
from jaxkernels._src.native.dot import instructions, matrices, tiles
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, minimum
from jaxkernels._src.ops.conv.native import packing, regions
from jaxkernels._src.ops.conv.native.packing import Weights
from jaxkernels._src.ops.conv.problem import Problem

_MAX_PIXELS, _MAX_PAIRS, _LEAST_WEIGHTS = 256, 1 << 14, 1 << 15
_FEW_PIXELS = 32
# The weights of a panel that stay in L1, and those of a copy that stays in L2.
_L1_WEIGHTS, _L2_WEIGHTS = 1 << 12, 1 << 15
# The processor's prefetcher follows this many rows of a weight at once, if each is this long.
_STREAMS, _STREAM_LENGTH = 16, 1024


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "stationary direct"
    axes: tuple[regions.Axis, ...]
    tile: Tile
    # The size of a chunk of the weights. A task takes all the chunks of its panels.
    taps: int
    inputs: int
    panels: int
    # Whether a chunk is first copied, as it must be if its outputs are not contiguous.
    is_copied: bool


def plan(problem: Problem, target: Target, weights: Weights) -> Plan | None:
    layout, pixels = problem.weight, problem.pixels
    taps, inputs, groups, outputs = layout.shape
    if pixels > _MAX_PIXELS or not 0 < regions.pairs(problem) <= _MAX_PAIRS:
        return None
    is_packed = weights is not Weights.STORED
    # Stored weights are read where they lie, which no narrow dot can do.
    dot = problem.dot(target)
    if not is_packed and pixels <= _FEW_PIXELS and dot.sums == "float32":
        dot = instructions.FLOAT32
    tile = tiles.choose(target, groups, inputs, outputs, taps, dot)
    if layout.size < _LEAST_WEIGHTS or tile.along is not Lanes.OUTPUTS:
        return None
    if tile.dot.is_shifted or (dot.depth > 1 and not is_packed):
        return None
    tile = dataclasses.replace(tile, rows=even_size(pixels, tile.rows))

    def chunked(taps: int, most_inputs: int, panels: int, is_copied: bool) -> Plan:
        return Plan(regions.of(problem), tile, taps, tile.chunk(most_inputs), panels, is_copied)

    tap, row, _, column = layout.strides
    if is_packed:
        return chunked(1, _L1_WEIGHTS // tile.width, 1, False)
    if column == 1 and (row < tap or taps == 1):
        most = min(_STREAM_LENGTH // tile.width, ceil_div(tile.group_panels, target.threads))
        panels = even_size(tile.group_panels, most)
        is_reused = pixels > 2 * tile.rows
        return chunked(1, _STREAMS * (4 if is_reused else 1), panels, is_reused)
    together = taps if tap < row else 1
    return chunked(together, _L2_WEIGHTS // (together * tile.width), 1, True)


def _pairs(axis: regions.Axis) -> list[list[tuple[int, int]]]:
    """For each tap, the inputs that it reads, each with its output."""
    found: list[list[tuple[int, int]]] = [[] for _ in range(axis.kernel)]
    for output, (first, count, start) in enumerate(axis.reads(axis.window.out).tolist()):
        for i in range(count):
            found[first + i * axis.tap_step].append((axis.source(start, i), output))
    return found


def _tables(p: Plan, x: Ref, y: Ref) -> tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]:
    """Pairs of an offset in `x` and a pixel, and for each tap three bounds among them.

    The first of a tap's pairs fill whole register tiles, and the others tiles of one row less.
    Spare rows add to a pixel after the last.
    """
    pairs: list[tuple[int, int]] = []
    bounds, rows, pixels = [], p.tile.rows, y.size // y.shape[-1]
    for along_axes in itertools.product(*map(_pairs, p.axes)):
        own = [(0, 0)]
        whole_batch = [(image, image) for image in range(x.shape[0])]
        for places, x_step, y_step in zip((whole_batch, *along_axes), x.strides, y.strides):  # noqa: B905
            own = [
                (a + i * x_step, b + j * y_step // y.shape[-1]) for a, b in own for i, j in places
            ]
        count = ceil_div(len(own), rows)
        short = min(count * rows - len(own), count)
        size = count * rows - short
        bounds.append([len(pairs), len(pairs) + (count - short) * rows, len(pairs) + size])
        pairs += own + [(0, pixels)] * (size - len(own))
    return np.array(pairs, np.int64), np.array(bounds, np.int64)


def convolve(p: Plan, x: Ref, weight: packing.Source, output: Output) -> None:
    tile, x, layout = p.tile, matrices.image_for(p.tile, x), weight.layout
    listed, bounds = _tables(p, x, output.places)
    has_tiles = [(bounds[:, i] < bounds[:, i + 1]).any() for i in range(2)]
    pairs, ranges = kernel.table(listed), kernel.table(bounds[::-1] if layout.flipped else bounds)
    # From here on, taps are counted in the order in which they are stored.
    stored = dataclasses.replace(weight, layout=dataclasses.replace(layout, flipped=False))
    in_place = packing.in_place(tile, packing.view(layout, weight.array))
    panels = stored.panels(tile) if weight.is_packed else in_place
    y = output.places.reshape(-1, output.places.shape[-1])
    for task in kernel.parallel(tile.groups * (splits := ceil_div(tile.group_panels, p.panels))):
        first_panel = task // splits * tile.group_panels + task % splits * p.panels
        count = minimum(tile.group_panels - task % splits * p.panels, p.panels)
        sums = kernel.private(p.panels, y.shape[0] + 1, tile.span, dtype=tile.dot.sums)
        copies.clear(sums)
        for first_tap in loop(0, layout.shape[0], p.taps):
            for k in loop(0, tile.inputs, p.inputs):
                # The last chunk moves back to end at the edge, and skips what it repeats.
                start = minimum(k, tile.inputs - p.inputs)
                skipped = k - start if tile.inputs % p.inputs else 0
                chunk = functools.partial(_chunk, p, panels, first_panel, first_tap, start)
                weights = _copied(p, chunk, count) if p.is_copied else chunk
                for i in loop(count):
                    inputs = x.shift(tile.place(first_panel)[0] + start)
                    for tap in loop(p.taps):
                        edges = [ranges[first_tap + tap, j].load() for j in range(3)]
                        for j in itertools.compress(range(2), has_tiles):
                            for pair in loop(edges[j], edges[j + 1], tile.rows - j):
                                rows = [pairs[pair:][m] for m in range(tile.rows - j)]
                                ahead = pair - edges[0] if weight.is_packed else None
                                _add(p, inputs, weights(i)[tap], skipped, rows, sums[i], ahead)
        for i in loop(count):
            channel = tile.place(first_panel + i)[1]
            for pixel in loop(y.shape[0]):
                for v, first in enumerate(tile.starts):
                    total = sums[i, pixel, v * tile.lanes].load(tile.lanes)
                    output.store(total, y[pixel, channel:][first], channel + first)


def _chunk(p: Plan, panels: packing.Panels, first: Index, tap: Index, k: Index, i: Index) -> Ref:
    return panels(first + i)[tap:, k:][: p.taps, : p.inputs]


def _copied(p: Plan, chunk: packing.Panels, count: Index) -> packing.Panels:
    """A copy of the chunks of `count` panels, which is read as their memory runs."""
    tap, row, _ = chunk(0).strides
    if tap < row:
        copy = kernel.private(p.panels, p.inputs, p.taps, p.tile.width).transpose(0, 2, 1, 3)
    else:
        copy = kernel.private(p.panels, p.taps, p.inputs, p.tile.width)
    if p.panels == 1:
        copies.copy_in_task(copy[0], chunk(0))
        return copy.__getitem__
    for k in loop(p.inputs):
        for i in loop(count):
            for start in p.tile.starts:
                copy[i, 0, k, start].store(chunk(i)[0, k, start].load(p.tile.lanes))
    return copy.__getitem__


def _add(
    p: Plan, x: Ref, weights: Ref, skipped: Index, rows: list[Ref], totals: Ref, ahead: Index | None
) -> None:
    """Adds one chunk to a register tile, whose rows are pairs from the table.

    With packed weights, the tiles of a chunk share out the prefetching of the next one. `ahead` is
    the number of pairs that earlier tiles have taken, and `None` for other weights.
    """
    tile, size = p.tile, p.inputs * p.tile.width
    least = math.prod(min(map(len, _pairs(axis))) for axis in p.axes)
    share = ceil_div(tile.width, max(least // tile.rows, 1))

    def fetch(k: Index, step: int) -> None:
        if ahead is not None:
            done = (ahead + 1) // tile.rows * p.inputs + k
            weights.shift(size + done * share).prefetch(step * share, level=2)

    sums = Sums(tile, len(rows))
    inputs = [x.shift(pair[0].load()) for pair in rows]
    sums.add_tap(inputs, weights, skipped, p.inputs, meanwhile=fetch)
    sums.add_to([totals[pair[1].load()] for pair in rows], is_first=False)
