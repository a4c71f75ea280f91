"""Splits the output into boxes whose pixels all use the same taps.

Padding, cropping, dilation and the phases of a transposed stride then need no code of their own,
and no product with zero padding is ever computed. A register tile takes any pixels of a region,
across rows and images, so small images fill it too.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, ceil_div, loop, repeat_while, when
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, index, maximum, minimum, unravel
from jaxkernels._src.ops.conv.problem import Problem, Window


class Run(NamedTuple):
    """Evenly spaced outputs of one axis, which use the same evenly spaced taps."""

    output: int
    outputs: int
    tap: int
    taps: int
    input: int  # what the first tap reads for the first output


@dataclasses.dataclass(frozen=True)
class Axis:
    window: Window
    output_step: int
    input_per_output: int
    tap_step: int
    input_per_tap: int
    runs: tuple[Run, ...] = ()

    @property
    def kernel(self) -> int:
        return self.window.kernel

    def runs_of(self, phase: Run) -> Iterator[Run]:
        """Splits `phase` where its taps cross an edge of the input."""
        size, step = self.window.size, self.input_per_tap
        reads = [phase.input + tap * step for tap in range(phase.taps)]
        crossings = {ceil_div(edge - r, self.input_per_output) for r in reads for edge in (0, size)}
        edges = sorted({0, phase.outputs} | {i for i in crossings if 0 < i < phase.outputs})
        for first, last in itertools.pairwise(edges):
            start = phase.input + first * self.input_per_output
            low = max(ceil_div(-start, step), 0)
            high = min(ceil_div(size - start, step), phase.taps)
            if self.window.boundary != "zeros" and high - low < phase.taps:
                # Each of these outputs reads the boundary in a pattern of its own.
                for i in range(first, last):
                    yield Run(i, 1, 0, phase.taps, phase.input + i * self.input_per_output)
            elif low < high:
                output = phase.output + first * self.output_step
                tap = phase.tap + low * self.tap_step
                yield Run(output, last - first, tap, high - low, start + low * step)

    def source(self, start: Index, tap: Index) -> Any:
        """The input that a run's `tap`th tap reads, if its first reads position `start`."""
        return folded(self.window, start + tap * self.input_per_tap)

    def reads(self, outputs: int) -> npt.NDArray[np.int64]:
        """For each output: its first tap, its number of taps, and the first tap's input."""
        table = np.zeros((outputs, 3), np.int64)
        for run in self.runs:
            rows = table[run.output :: self.output_step][: run.outputs]
            rows[:] = run.tap, run.taps, run.input
            rows[:, 2] += np.arange(run.outputs) * self.input_per_output
        return table

    @property
    def covered(self) -> int:
        """The outputs that have a tap at all."""
        return sum(run.outputs for run in self.runs)

    @property
    def most_taps(self) -> int:
        return max((run.taps for run in self.runs), default=1)

    @property
    def products(self) -> int:
        return sum(run.outputs * run.taps for run in self.runs)


def folded(window: Window, position: Any) -> Any:
    """The input that `position` reads, by the window's boundary. With zeros it may lie outside."""
    if window.boundary == "zeros":
        return position
    if window.boundary == "border":
        return maximum(minimum(position, window.size - 1), 0)
    period = window.size if window.boundary == "wrap" else max(2 * window.size - 2, 1)
    # A kernel's remainder takes no negative number.
    position = (position + ceil_div(abs(window.low), period) * period) % period
    return position if window.boundary == "wrap" else minimum(position, period - position)


@functools.lru_cache(maxsize=256)
def along(window: Window) -> Axis:
    """Between inputs that are spread out, only some taps meet one. Such outputs form a phase."""
    spread = window.spread
    with_stride, with_dilation = math.gcd(spread, window.stride), math.gcd(spread, window.dilation)
    axis = Axis(
        window,
        output_step=spread // with_stride,
        input_per_output=window.stride // with_stride,
        tap_step=spread // with_dilation,
        input_per_tap=window.dilation // with_dilation,
    )
    runs: list[Run] = []
    for tap in range(min(window.kernel, axis.tap_step)):
        offset = tap * window.dilation - window.low
        if offset % with_stride == 0:
            inverse = pow(axis.input_per_output, -1, axis.output_step)
            first = -offset // with_stride * inverse % axis.output_step
            outputs = len(range(first, window.out, axis.output_step))
            taps = len(range(tap, window.kernel, axis.tap_step))
            source = (first * window.stride + offset) // spread
            runs += axis.runs_of(Run(first, outputs, tap, taps, source))
    return dataclasses.replace(axis, runs=tuple(runs))


def of(problem: Problem) -> tuple[Axis, ...]:
    return tuple(map(along, problem.windows))


def pairs(problem: Problem) -> int:
    """How many times a tap meets a pixel."""
    return problem.batch * math.prod(axis.products for axis in of(problem))


def _dot(a: Sequence[Index], b: Sequence[Index]) -> Index:
    return sum((i * j for i, j in zip(a, b, strict=True)), start=0)


class Region:
    """One box, while a kernel runs. Offsets count elements of `x` and of `y`."""

    def __init__(self, axes: Sequence[Axis], runs: Sequence[Ref], x: Ref, y: Ref) -> None:
        def field(number: int) -> list[Index]:
            """That field of each axis's run: a constant where all the runs agree on it."""
            return [
                run[number].load() if len({r[number] for r in a.runs}) > 1 else a.runs[0][number]
                for a, run in zip(axes, runs, strict=True)
            ]

        fields = map(field, range(len(Run._fields)))
        output, outputs, self._first_tap, self._taps, self._starts = fields
        self._axes, self._x_strides = axes, x.strides[1:-1]
        self._sizes = [x.shape[0], *outputs]
        self._firsts = _dot(self._starts, x.strides[1:-1]), _dot(output, y.strides[1:-1])
        self._steps = (
            np.multiply(x.strides[:-1], [1, *(axis.input_per_output for axis in axes)]).tolist(),
            np.multiply(y.strides[:-1], [1, *(axis.output_step for axis in axes)]).tolist(),
        )
        self.pixels: Index = math.prod(self._sizes)
        self.taps: Index = math.prod(self._taps)
        self.taps_across = self._taps[-1]

    def tap(self, i: Index) -> tuple[Index, Index]:
        """The offset of the region's `i`th tap from a listed pixel, and its index in the weight."""
        offset: Index = 0
        number: Index = 0
        places = unravel(i, self._taps)
        for axis, place, first, start, stride in zip(
            self._axes, places, self._first_tap, self._starts, self._x_strides, strict=True
        ):
            offset += (axis.source(start, place) - start) * stride
            number = number * axis.kernel + first + place * axis.tap_step
        return offset, number

    def list_pixels(self, table: Ref, first: Index, count: Index) -> None:
        """Fills rows of `table` with the offsets of `count` pixels in `x` and in `y`."""
        filled = Variable(0)
        for _ in repeat_while(lambda: filled.value < count):
            place = unravel(first + filled.value, self._sizes)
            length = minimum(self._sizes[-1] - place[-1], count - filled.value)
            starts = [
                f + _dot(place, steps) for f, steps in zip(self._firsts, self._steps, strict=True)
            ]
            for i in loop(length):
                for column, (start, steps) in enumerate(zip(starts, self._steps, strict=True)):
                    table[filled.value + i, column].store(start + i * steps[-1])
            filled.value += length


def shares(
    axes: Sequence[Axis], x: Ref, y: Ref, part: Index, parts: int, granule: int
) -> Iterator[tuple[Region, Index, Index]]:
    """Loops over the regions, each with the range of its pixels that belongs to `part`."""
    counts = [len(axis.runs) for axis in axes]
    if not all(counts):
        return
    tables = [kernel.table(np.array(axis.runs, np.int64)) for axis in axes]
    for number in loop(math.prod(counts)):
        runs = [table[i] for table, i in zip(tables, unravel(number, counts), strict=True)]
        region = Region(axes, runs, x, y)
        granules = (region.pixels + (granule - 1)) // granule
        # A region is split in multiples of `granule` pixels. Rounding by an arbitrary amount that
        # differs between regions gives those that are too small to split to different parts.
        first, last = (
            minimum((i * granules + number * 7 % parts) // parts * granule, region.pixels)
            for i in (part, part + 1)
        )
        with when(index(first) < last):
            yield region, first, last
