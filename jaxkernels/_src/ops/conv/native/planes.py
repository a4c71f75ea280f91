"""Depthwise convolution with vectors along the width, and its weights' gradient.

It serves channels-first arrays as they are, and images whose few channels would not fill a vector.
A step copies a band of one channel's rows with their padding, so its loops have no edges. Within a
column of vectors, each input is loaded once for several kernel rows.
"""

import dataclasses
import math
from collections.abc import Iterator

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel, shuffles, values
from jaxkernels._src.native.control import (
    Variable,
    ceil_div,
    either,
    even_size,
    loop,
    overlapping,
    pieces,
    portion,
)
from jaxkernels._src.native.dot.tiles import rows_at
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, Value, fma, minimum, unravel, within
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.problem import Problem, Window

# Elements of a band's copy: what L1 holds, and what is too much.
_BAND, _MAX_BAND = 1 << 12, 1 << 19
# The kernel rows whose weights are in registers together, and the rows of a register tile.
_MAX_TAPS, _MAX_ROWS = 7, 14
# Fewer multiplications are not worth another thread's while.
_TASK_PRODUCTS = 1 << 17


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "planes"
    depth: Window
    down: Window
    across: Window
    rows: int  # of a register tile
    band: int  # output rows
    taps: int  # kernel rows whose weights are in registers together

    @property
    def band_shape(self) -> tuple[int, int, int]:
        """A strided load runs past the last input that it keeps."""
        height = (self.band - 1) * self.down.stride + self.down.span
        width = self.across.reach + self.across.stride - 1
        return self.depth.kernel, height, ceil_div(width, 16) * 16

    @property
    def bands(self) -> list[int]:
        return [self.depth.out, ceil_div(self.down.out, self.band)]


def plan(problem: Problem, target: Target) -> Plan | None:
    """`None` where vectors along the channels suit better."""
    (_, inputs, channels, outputs), windows = problem.weight.shape, problem.windows
    depth, down, across = problem.three_windows
    has_planes = problem.channels_first and len(windows) == 2
    if inputs * outputs > 1 or (2 * channels > target.lanes and not has_planes):
        return None
    reads_image = -across.size < across.low < across.reach
    if any(window.spread > 1 for window in windows) or not reads_image:
        return None
    # This kernel multiplies the padding, too.
    useful = regions.pairs(problem) / (problem.pixels * problem.weight.shape[0])
    if 2 * across.out <= target.lanes or across.stride > 4 or down.out < 4 or useful < 0.25:
        return None
    taps = even_size(down.kernel, _MAX_TAPS)
    rows = even_size(down.out, min(target.registers - taps - 1, _MAX_ROWS))
    band = even_size(down.out, max(_BAND // (across.reach * down.stride), 2 * down.span), rows)
    p = Plan(depth, down, across, rows, min(band, down.out), taps)
    return p if math.prod(p.band_shape) <= _MAX_BAND else None


def _as_planes(image: Ref) -> Ref:
    """`(N, C, *spatial)`, from a channels-last view."""
    return image.transpose(0, len(image.shape) - 1, *range(1, len(image.shape) - 1))


def _with_depth(planes: Ref) -> Ref:
    return planes.reshape(*planes.shape[:2], -1, *planes.shape[-2:])


class _Band:
    """The inputs of a band of output rows, with their padding, in float32."""

    def __init__(self, p: Plan) -> None:
        self._p, self._rows = p, kernel.private(*p.band_shape)
        copies.clear(self._rows)

    def fill(self, volume: Ref, frame: Index, first_row: Index) -> None:
        depth, down, across = self._p.depth, self._p.down, self._p.across
        start, stop = max(-across.low, 0), min(across.size, across.reach - across.low)
        lanes = min(kernel.target().lanes, stop - start)
        margins = [(0, start + across.low), (stop + across.low, across.reach)]
        if across.boundary == "zeros":
            margins = []
        for k in loop(depth.kernel):
            z = regions.folded(depth, frame * depth.stride + k * depth.dilation - depth.low)
            for i in loop(self._rows.shape[1]):
                y = regions.folded(down, first_row * down.stride + i - down.low)
                source, row = volume[z, y, start], self._rows[k, i, start + across.low]
                for inside in either(within(z, depth.size) & within(y, down.size)):
                    for j in overlapping(stop - start, lanes, unroll=8):
                        value = source.shift(j).load(lanes) if inside else values.zeros(lanes)
                        row.shift(j).store(value)
                    for margin in margins:
                        for j in loop(*margin):
                            at = regions.folded(across, j - across.low)
                            value = volume[z, y, at].load() if inside else values.zeros(1)
                            self._rows[k, i, j].store(value)

    def columns(
        self, row: Index, rows: int, column: Index, lanes: int
    ) -> Iterator[tuple[Index, int, Iterator[tuple[Value, int, int]]]]:
        """Loops over short columns of taps, for `rows` vectors of outputs.

        Yields a column's first tap, its length, and its products: an input, a tap and an output.
        """
        p = self._p

        def products(corner: Ref, taps: int) -> Iterator[tuple[Value, int, int]]:
            uses: dict[int, list[tuple[int, int]]] = {}
            for output in range(rows):
                for tap in range(taps):
                    i = output * p.down.stride + tap * p.down.dilation
                    uses.setdefault(i, []).append((tap, output))
            for i in sorted(uses):
                value = corner[i].load(lanes * p.across.stride)[:: p.across.stride]
                yield from ((value, *use) for use in uses[i])

        for k in loop(p.depth.kernel):
            for i, taps in pieces(p.down.kernel, p.taps):
                for j in loop(p.across.kernel):
                    top = row * p.down.stride + i * p.down.dilation
                    corner = self._rows[k, top:, column * p.across.stride + j * p.across.dilation]
                    tap = (k * p.down.kernel + i) * p.across.kernel + j
                    yield tap, taps, products(corner, taps)


def convolve(p: Plan, x: Ref, weight: Ref, output: Output) -> None:
    x = _with_depth(copies.contiguous(_as_planes(x)))
    lanes, steps = min(kernel.target().lanes, p.across.out), [*x.shape[:2], *p.bands]
    with output.viewed(_as_planes).row_major() as result:
        y = _with_depth(result.places)
        least = _TASK_PRODUCTS // (p.band * p.across.out * weight.shape[0])
        for first, last in kernel.parallel_ranges(math.prod(steps), least):
            band = _Band(p)
            for step in loop(first, last):
                image, channel, frame, number = unravel(step, steps)
                top = minimum(number * p.band, p.down.out - p.band)
                band.fill(x[image, channel], frame, top)
                for row in overlapping(p.band, p.rows):
                    for column in overlapping(p.across.out, lanes):
                        sums = [Variable(values.zeros(lanes)) for _ in range(p.rows)]
                        for tap, taps, products in band.columns(row, p.rows, column, lanes):
                            below = weight[tap:, 0, channel, 0]
                            factors = [below[i * p.across.kernel].load() for i in range(taps)]
                            for value, i, m in products:
                                sums[m].value = fma(value, factors[i], sums[m].value)
                        corner = y[image, channel, frame, top + row :, column]
                        rows = [[total.value] for total in sums]
                        result.store_tile(rows, [0], rows_at(corner, channel), one_channel=True)


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref) -> None:
    x, g = (_with_depth(copies.contiguous(_as_planes(image))) for image in (x, g))
    (taps, _, channels, _), steps = gradient.shape, [x.shape[0], *p.bands]
    lanes, count = min(kernel.target().lanes, p.across.out), math.prod(steps)
    parts = min(count, ceil_div(kernel.enough_tasks(), channels))
    with copies.written_contiguously(gradient) as whole, copies.summed(whole, parts) as partial:
        for first, last in kernel.parallel_ranges(parts * channels, 1):
            band, totals = _Band(p), kernel.private(taps, lanes)
            for task in loop(first, last):
                part, channel = unravel(task, [parts, channels])
                copies.clear(totals)
                for step in loop(*portion(part, parts, count)):
                    image, frame, number = unravel(step, steps)
                    top = number * p.band
                    band.fill(x[image, channel], frame, top)
                    height = minimum(p.down.out - top, p.band)
                    whole_tiles = height - height % p.rows
                    for start, stop, rows in (0, whole_tiles, p.rows), (whole_tiles, height, 1):
                        for row in loop(start, stop, rows):
                            cotangents = g[image, channel, frame, top + row :]
                            _add_rows(p, band, row, rows, cotangents, totals)
                for tap in loop(taps):
                    partial[part, tap, 0, channel].store(shuffles.totals([totals[tap].load(lanes)]))


def _add_rows(p: Plan, band: _Band, row: Index, rows: int, g: Ref, totals: Ref) -> None:
    for column, lanes in pieces(p.across.out, totals.shape[1]):
        cotangents = [g[i, column].load(lanes) for i in range(rows)]
        for tap, taps, products in band.columns(row, rows, column, lanes):
            sums = [values.zeros(lanes)] * taps
            for value, i, output in products:
                sums[i] = fma(value, cotangents[output], sums[i])
            for i, total in enumerate(sums):
                totals[tap + i * p.across.kernel].add(total.padded(totals.shape[1]))
