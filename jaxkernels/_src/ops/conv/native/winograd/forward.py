"""Winograd convolution: transform a block of tiles, multiply at each point, and transform back.

`guard.Repairs` then recomputes the outputs that the transforms may have spoiled.
"""

import functools
import itertools
import math
from collections.abc import Callable

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, when
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel
from jaxkernels._src.ops.conv.native import packing
from jaxkernels._src.ops.conv.native.winograd import guard, plans, transforms, weights
from jaxkernels._src.ops.conv.native.winograd.tiling import Outputs, Place, Transformed, with_depth


def convolve(
    p: plans.Forward,
    x: Ref,
    weight: packing.Source,
    packed: packing.Packing | None,
    output: Output,
    directly: Callable[[], None],
) -> None:
    """`directly` writes the stages that run instead, for weights that do not suit the algorithm."""
    if packed:
        panels, weight_range = packed.panels(weight.array), packed.range(weight.array)
    else:
        row_major, weight_range = weight.row_major(), kernel.shared(1)
        panels = packing.in_place(p.tile, row_major)
        weights.find_range(row_major, weight_range)
    with kernel.stages_if(lambda: weight_range.load() <= weights.MAX_RANGE):
        shared = None
        if packed and packed.transform:
            shared = packed.transformed(weight.array)
        elif p.shares_weights:
            shared = kernel.shared(p.tile.panels, *p.chunk_shape, staggered=True)
            weights.transform_all(p.tiling.form, p.tile, panels, shared)
        _convolve(p, with_depth(x), panels, shared, weight_range, output)
    with kernel.stages_if(lambda: weight_range.load() > weights.MAX_RANGE):
        directly()


def _convolve(
    p: plans.Forward,
    x: Ref,
    panels: packing.Panels,
    shared: Ref | None,
    weight_range: Ref,
    output: Output,
) -> None:
    tiling, tile, depth = p.tiling, p.tile, p.tiling.depth.kernel
    for task in kernel.parallel(math.prod(p.tasks)):
        block, group, split = unravel(task, p.tasks)
        first_panel = minimum(split * p.panels, tile.group_panels - p.panels)
        first_panel += group * tile.group_panels
        channels = x.shift(group * tile.inputs)
        inputs = Transformed(tiling, p.rows + (depth - 1) * tiling.tiles, tile.inputs)
        for row, place in tiling.places(block, tiling.input_frames):
            inputs.fill(row, channels, tiling.input_place(place), with_noise=True)

        # A few panels at a time, so that their sums stay in L2.
        sums = kernel.private(tiling.points, p.rows, p.together * tile.span, staggered=True)
        for offset in loop(0, p.panels, p.together):
            for start in loop(0, tile.inputs, p.inputs):
                count = (
                    minimum(tile.inputs - start, p.inputs) if tile.inputs % p.inputs else p.inputs
                )
                is_first = p.inputs == tile.inputs or index(start).equals(0)
                for i in loop(p.together):
                    panel = first_panel + offset + i
                    if shared is None:
                        own = kernel.private(*p.chunk_shape, staggered=True)
                        chunk = weights.as_chunk(own, tile, p.inputs)
                        weights.transform(tiling.form, tile, panels(panel)[:, start:], count, chunk)
                    else:
                        chunk = weights.as_chunk(shared[panel], tile, p.inputs)
                    result = sums[:, :, i * tile.span :]
                    _multiply(p, inputs.values[:, :, start:], chunk, count, result, is_first)

            outputs = Outputs(output, tile, first_panel + offset, p.together)
            repairs = guard.Repairs(tiling, outputs, weight_range)
            for row, place in tiling.places(block, tiling.frames):
                with when(tiling.pixel(outputs.y, place, 0, 0)[1]):
                    finite = _finish_tile(p, sums[:, row], outputs, place)
                    repairs.check(inputs, row, finite, place)
            repairs.compute(channels, panels)


def _multiply(
    p: plans.Forward, inputs: Ref, chunk: Ref, count: Index, result: Ref, is_first: Value | bool
) -> None:
    """One matrix product for each point, over `count` inputs."""
    tiling, tile = p.tiling, p.tile
    # Shared weights may have left L2, so each register tile fetches its share of the next point's.
    row_tiles = p.rows // tile.rows
    share = ceil_div(tile.width, row_tiles)

    def fetch(upcoming: Ref, k: Index, step: int) -> None:
        upcoming.shift(k * share).prefetch(step * share, level=2)

    for point in loop(tiling.points):
        for number in loop(row_tiles):
            row, sums = number * tile.rows, Sums(tile)
            for frame in loop(tiling.depth.kernel):
                rows = inputs[point, row + frame * tiling.tiles :]
                sources = [rows[m] for m in range(tile.rows)]
                if not p.shares_weights:
                    # A chunk is too short a piece of each row for the processor's own prefetcher.
                    for source in sources:
                        source.shift(inputs.strides[0]).prefetch(p.inputs, level=2)
                upcoming = chunk[point + 1, frame].shift(number * (p.inputs * share))
                meanwhile = functools.partial(fetch, upcoming) if p.shares_weights else None
                sums.add_tap(sources, chunk[point, frame], 0, count, meanwhile=meanwhile)
            sums.add_to([result[point, row:][m] for m in range(tile.rows)], is_first)


def _finish_tile(p: plans.Forward, sums: Ref, outputs: Outputs, place: Place) -> Value:
    """Transforms one tile's `(points, channels)` back. Returns whether all results were finite."""
    down, across, lanes, y = p.tiling.down, p.tiling.across, p.tile.lanes, outputs.y
    # A pixel outside the image goes to the tile's first, which is stored last and so replaces it.
    corners = list(itertools.product(range(down.outputs), range(across.outputs)))[::-1]
    offsets, first = kernel.private(len(corners), dtype="int64"), p.tiling.pixel(y, place, 0, 0)[0]
    for m, (i, j) in enumerate(corners):
        step = i * down.axis.dilation * y.strides[2] + j * across.axis.dilation * y.strides[3]
        offsets[m].store(values.where(p.tiling.pixel(y, place, i, j)[1], step, 0))

    def locate(channel: Index, m: Index) -> tuple[Ref, Index]:
        return first.shift(channel).shift(offsets[m].load()), channel

    total = Variable(values.zeros(lanes))
    for at, channel in outputs.vectors():
        square = [
            [sums[i * across.points + j, at].load(lanes) for j in range(across.points)]
            for i in range(down.points)
        ]
        lines = transforms.apply_both(down.transform.output, across.transform.output, square)
        total.value += values.add_up(map(values.add_up, lines))
        rows = [[lines[i][j]] for i, j in corners]
        outputs.output.store_tile(rows, [0], functools.partial(locate, channel))
    return (abs(total.value) < math.inf).all()
