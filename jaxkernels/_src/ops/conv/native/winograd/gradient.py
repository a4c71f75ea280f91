"""The weights' gradient by Winograd's algorithm, with a guard.

Its rounding error grows with the magnitude of each input tile times that of its cotangents. A
direct sum's grows only with the pairs that meet at a tap. Where the first is far larger, as beside
an outlier that the loss ignores, or where anything is not finite, the whole gradient is summed
again directly.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from jaxkernels._src.convolution.native import products
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, unrolled, when
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, add_up, fma, index, minimum, unravel
from jaxkernels._src.ops.conv.native.winograd import transforms
from jaxkernels._src.ops.conv.native.winograd.plans import Gradient as Plan
from jaxkernels._src.ops.conv.native.winograd.tiling import Tiling, Transformed, with_depth

# How far the tiles' bound on the error may exceed a tap's own. On even data that ratio is 36.
_GUARD_RATIO = 576.0
# Below this total magnitude, no transform overflows.
_LARGEST = 1e30


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref, directly: Callable[[], None]) -> None:
    """`gradient` is contiguous. `directly` writes the stages that replace an unsafe one."""
    tiling, tile, depth = p.tiling, p.tile, p.tiling.depth.kernel
    kernel.label(f"winograd {tiling.down.outputs}x{tiling.across.outputs}")
    x, g = with_depth(x), with_depth(g)
    down, across = tiling.down.transform, tiling.across.transform
    (taps, inputs, _, outputs), blocks = gradient.shape, math.prod(tiling.blocks)
    bounds = kernel.shared(p.parts, math.prod(p.chunks), taps + depth + 1)
    with copies.summed(gradient, p.parts) as parts:
        for task in kernel.parallel(p.parts * math.prod(p.chunks)):
            part, chunk = unravel(task, [p.parts, math.prod(p.chunks)])
            group, i, o = unravel(chunk, p.chunks)
            first_input = minimum(i * tile.inputs, inputs - tile.inputs)
            first_output = minimum(o * tile.outputs, outputs - tile.outputs)
            own_x, own_g = (
                x.shift(group * inputs + first_input),
                g.shift(group * outputs + first_output),
            )
            rows = tiling.input_frames * tiling.tiles
            samples = Transformed(tiling, down.input, across.input, rows, tile.inputs)
            matrices = down.output.T, across.output.T
            cotangents = Transformed(tiling, *matrices, tiling.rows, tile.outputs)
            sums, guard = _sums(p), _Guard(tiling)
            first = part * blocks // p.parts
            for block in loop(first, (part + 1) * blocks // p.parts):
                for row, place in tiling.places(block, tiling.input_frames):
                    samples.fill(row, own_x, tiling.input_place(place))
                for row, place in tiling.places(block, tiling.frames):
                    cotangents.fill(row, own_g, place)
                guard.add(samples.magnitudes, cotangents.magnitudes)
                _multiply(p, samples.values, cotangents.values, sums, index(block).equals(first))
            guard.store(bounds[part, chunk])
            _transform_back(p, sums, parts[part, :, first_input:, group, first_output:])

    unsafe = kernel.shared(1, dtype="int64")
    for _ in kernel.parallel(1):
        unsafe.store(values.where(_is_unsafe(bounds, taps, depth), 1, 0))
    with kernel.stages_if(lambda: unsafe.load() > 0):
        directly()


def _sums(p: Plan) -> Ref:
    """Private `(points, depth, panels, inputs, span)`, whose points do not share cache sets."""
    shape = p.tiling.depth.kernel, p.tile.panels, p.tile.inputs, p.tile.span
    flat = kernel.private(p.tiling.points, math.prod(shape), staggered=True)
    return flat.view([p.tiling.points, *shape], [flat.strides[0], *flat[0].reshape(*shape).strides])


def _even_rows(size: int, most: int) -> Iterator[tuple[Index, int]]:
    """Starts and heights of register tiles that cover `size`, and differ in height by at most 1."""
    count = ceil_div(size, most)
    height, taller = divmod(size, count)
    for start in loop(0, taller * (height + 1), height + 1):
        yield start, height + 1
    for start in loop(taller * (height + 1), size, height):
        yield start, height


def _multiply(p: Plan, samples: Ref, cotangents: Ref, result: Ref, is_first: Value) -> None:
    tiling, tile = p.tiling, p.tile
    for point in loop(tiling.points):
        for frame in loop(tiling.depth.kernel):
            for panel in loop(tile.panels):
                for k, height in _even_rows(tile.inputs, tile.rows):
                    sums = products.Sums(tile, height)
                    rows = result[point, frame, panel, k:]
                    rows.prefetch(height * tile.span)
                    inputs = samples[point, frame * tiling.tiles :, k:]
                    factors = cotangents[point, :, tile.place(panel)[1]]
                    for row, j in unrolled(tiling.rows, 4):
                        sums.add_outer(
                            [inputs[row:][j, m] for m in range(height)], factors[row:][j]
                        )
                    sums.add_to([rows[m] for m in range(height)], is_first)


def _transform_back(p: Plan, sums: Ref, gradient: Ref) -> None:
    tile, down, across = p.tile, p.tiling.down, p.tiling.across
    taps, width = down.axis.kernel * across.axis.kernel, across.points
    matrices = down.transform.weight.T, across.transform.weight.T
    for frame in loop(p.tiling.depth.kernel):
        for k in loop(tile.inputs):
            for panel in loop(tile.panels):
                for at in loop(0, tile.span, tile.lanes):
                    points = sums[:, frame, panel, k, at]
                    square = [
                        [points[i * width + j].load(tile.lanes) for j in range(width)]
                        for i in range(down.points)
                    ]
                    channel = tile.place(panel)[1] + minimum(at, tile.width - tile.lanes)
                    lines = transforms.apply_both(*matrices, square)
                    for tap, value in enumerate(itertools.chain(*lines)):
                        gradient[frame * taps :, k, channel][tap].store(value)


class _Guard:
    """Sums a task's bounds: one for each tap, one for each frame's tiles, and the magnitude."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._window = tiling.depth.kernel, tiling.down.axis.kernel, tiling.across.axis.kernel
        self._taps = kernel.private(*self._window, tiling.down.outputs)
        self._tiles = kernel.private(tiling.depth.kernel + 1)
        copies.clear(self._taps)
        copies.clear(self._tiles)

    def add(self, samples: Ref, cotangents: Ref) -> None:
        tiling, (depth, height, width) = self._tiling, self._window
        down, across = tiling.down, tiling.across
        for row in loop(tiling.rows):
            g = [cotangents[row, j].load(down.outputs) for j in range(across.outputs)]
            g_total = values.totals([add_up(g)])
            for frame in loop(depth):
                x = samples[row + frame * tiling.tiles]
                columns = [x[j].load(down.points) for j in range(across.points)]
                x_total = values.totals([add_up(columns)])
                self._tiles[frame].add(x_total * g_total)
                self._tiles[depth].add(x_total + g_total)
                for i in loop(height):
                    shifted = [x[j, i].load(down.outputs) for j in range(across.points)]
                    for j in range(width):
                        total = self._taps[frame, i, j].load(down.outputs)
                        for a, b in zip(g, shifted[j:], strict=False):
                            total = fma(a, b, total)
                        self._taps[frame, i, j].store(total)

    def store(self, bounds: Ref) -> None:
        taps = self._taps.reshape(-1, self._tiling.down.outputs)
        for tap in loop(taps.shape[0]):
            bounds[tap].store(values.totals([taps[tap].load(taps.shape[1])]))
        for i in loop(self._tiles.size):
            bounds[taps.shape[0] + i].store(self._tiles[i].load())


def _is_unsafe(bounds: Ref, taps: int, depth: int) -> Value:
    parts, chunks, _ = bounds.shape
    failures = Variable(0)
    for chunk in loop(chunks):
        for tap in loop(taps):
            columns = tap, taps + tap // (taps // depth), taps + depth
            totals = [Variable(values.zeros(1)) for _ in columns]
            for part in loop(parts):
                for total, column in zip(totals, columns, strict=True):
                    total.value += bounds[part, chunk, column].load()
            own, tiled, magnitude = (total.value for total in totals)
            is_safe = (own * _GUARD_RATIO >= tiled) & (tiled < _LARGEST) & (magnitude < _LARGEST)
            with when(~is_safe):
                failures.value += 1
    return failures.value > 0
