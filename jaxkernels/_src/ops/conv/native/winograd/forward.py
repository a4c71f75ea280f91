"""Winograd convolution: transform a block of tiles, multiply at each point, and transform back.

`guard.Repairs` then recomputes the outputs that the transforms may have spoiled.
"""

import functools
import itertools
import math

from jaxkernels._src.convolution.native import products
from jaxkernels._src.convolution.native.epilogue import Epilogue
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, when
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel
from jaxkernels._src.ops.conv.native.winograd import guard, plans, transforms
from jaxkernels._src.ops.conv.native.winograd.tiling import Outputs, Place, Transformed, with_depth

# How many rows ahead the untransformed weights are prefetched.
_AHEAD = 4


def convolve(p: plans.Forward, x: Ref, weight: Ref, y: Ref, epilogue: Epilogue) -> None:
    """`weight` is `(taps, inputs, groups, outputs)`, and its last three axes are contiguous."""
    tiling, tile, depth = p.tiling, p.tile, p.tiling.depth.kernel
    kernel.label(f"winograd {tiling.down.outputs}x{tiling.across.outputs}")
    x, y, weights = with_depth(copies.contiguous(x)), with_depth(y), products.in_place(tile, weight)
    chunk_shape = tiling.points, depth * p.inputs * tile.width
    if p.shares_weights:
        shared = kernel.shared(tile.panels, *chunk_shape, staggered=True)
        for first, last in kernel.parallel_ranges(tile.panels, 1):
            for panel in loop(first, last):
                _transform_weights(p, weights(panel), tile.inputs, shared[panel])

    for task in kernel.parallel(math.prod(p.tasks)):
        block, group, split = unravel(task, p.tasks)
        first_panel = minimum(split * p.panels, tile.group_panels - p.panels)
        first_panel += group * tile.group_panels
        channels = x.shift(group * tile.inputs)
        matrices = tiling.down.transform.input, tiling.across.transform.input
        inputs = Transformed(tiling, *matrices, p.rows + (depth - 1) * tiling.tiles, tile.inputs)
        for row, place in tiling.places(block, tiling.input_frames):
            inputs.fill(row, channels, tiling.input_place(place))

        # A few panels at a time, so that their sums stay in L2.
        sums = kernel.private(tiling.points, p.rows, p.together * tile.span, staggered=True)
        own = None if p.shares_weights else kernel.private(*chunk_shape, staggered=True)
        for offset in loop(0, p.panels, p.together):
            for start in loop(0, tile.inputs, p.inputs):
                count = (
                    minimum(tile.inputs - start, p.inputs) if tile.inputs % p.inputs else p.inputs
                )
                is_first = p.inputs == tile.inputs or index(start).equals(0)
                for i in loop(p.together):
                    panel = first_panel + offset + i
                    if own is not None:
                        _transform_weights(p, weights(panel)[:, start:], count, own)
                    chunk, result = (
                        shared[panel] if own is None else own,
                        sums[:, :, i * tile.span :],
                    )
                    _multiply(p, inputs.values[:, :, start:], chunk, count, result, is_first)

            outputs = Outputs(y, tile, first_panel + offset, p.together, epilogue)
            repairs = guard.Repairs(tiling, outputs)
            for row, place in tiling.places(block, tiling.frames):
                with when(tiling.pixel(y, place, 0, 0)[1]):
                    finite = _finish_tile(p, sums[:, row], outputs, place)
                    repairs.check(inputs.magnitudes[row:], finite, place)
            repairs.compute(channels, weights)


def _chunk_view(p: plans.Forward, chunk: Ref) -> Ref:
    """Transformed weights, as `(points, depth, inputs, width)`."""
    width = p.tile.width
    shape = [p.tiling.points, p.tiling.depth.kernel, p.inputs, width]
    return chunk.view(shape, [chunk.strides[0], p.inputs * width, width, 1])


def _transform_weights(p: plans.Forward, panel: Ref, count: Index, chunk: Ref) -> None:
    """Fills `chunk` from the first `count` inputs of a `(taps, inputs, width)` panel."""
    down, across, tile = p.tiling.down, p.tiling.across, p.tile
    height, width = down.axis.kernel, across.axis.kernel
    for frame in loop(p.tiling.depth.kernel):
        for k in loop(count):
            for first in overlapping(tile.width, tile.lanes):
                taps = panel[frame * (height * width) :, k:, first]
                square = [
                    [taps[i * width + j].load(tile.lanes) for j in range(width)]
                    for i in range(height)
                ]
                for tap in range(height * width):
                    taps[tap, _AHEAD].prefetch()
                lines = transforms.apply_both(
                    down.transform.weight, across.transform.weight, square
                )
                for point, value in enumerate(itertools.chain(*lines)):
                    _chunk_view(p, chunk)[point, frame, k, first].store(value)


def _multiply(
    p: plans.Forward, inputs: Ref, chunk: Ref, count: Index, result: Ref, is_first: Value | bool
) -> None:
    """One matrix product for each point, over `count` inputs."""
    tiling, tile, weights = p.tiling, p.tile, _chunk_view(p, chunk)
    # Shared weights may have left L2, so each register tile fetches its share of the next point's.
    row_tiles = p.rows // tile.rows
    share = ceil_div(tile.width, row_tiles)

    def fetch(upcoming: Ref, k: Index, step: int) -> None:
        upcoming.shift(k * share).prefetch(step * share, level=2)

    for point in loop(tiling.points):
        for number in loop(row_tiles):
            row, sums = number * tile.rows, products.Sums(tile)
            for frame in loop(tiling.depth.kernel):
                rows = inputs[point, row + frame * tiling.tiles :]
                sources = [rows[m] for m in range(tile.rows)]
                if not p.shares_weights:
                    # A chunk is too short a piece of each row for the processor's own prefetcher.
                    for source in sources:
                        source.shift(inputs.strides[0]).prefetch(p.inputs, level=2)
                upcoming = weights[point + 1, frame].shift(number * (p.inputs * share))
                meanwhile = functools.partial(fetch, upcoming) if p.shares_weights else None
                sums.add_tap(sources, weights[point, frame], 0, count, meanwhile=meanwhile)
            sums.add_to([result[point, row:][m] for m in range(tile.rows)], is_first)


def _finish_tile(p: plans.Forward, sums: Ref, outputs: Outputs, place: Place) -> Value:
    """Transforms one tile's `(points, channels)` back. Returns whether all results were finite."""
    down, across, lanes, y = p.tiling.down, p.tiling.across, p.tile.lanes, outputs.y
    outside = kernel.private(y.shape[-1], dtype=y.dtype)
    corners = itertools.product(range(down.outputs), range(across.outputs))
    pixels = [p.tiling.pixel(y, place, i, j) for i, j in corners]
    targets = [pixel.otherwise(inside, outside) for pixel, inside in pixels]
    total = Variable(values.zeros(lanes))
    for at, channel in outputs.vectors():
        square = [
            [sums[i * across.points + j, at].load(lanes) for j in range(across.points)]
            for i in range(down.points)
        ]
        lines = transforms.apply_both(down.transform.output, across.transform.output, square)
        for i, line in enumerate(lines):
            total.value += values.add_up(line)
            results = [outputs.epilogue(value, channel) for value in line]
            for target, result in zip(targets[i * across.outputs :], results, strict=False):
                target.shift(channel).store(result)
    return (abs(total.value) < math.inf).all()
