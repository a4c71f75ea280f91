"""Splits the output into boxes whose pixels all use the same taps.

Padding, cropping, dilation and the phases of a transposed stride then need no code of their own,
and no product with padding is ever computed. A register tile takes any pixels of a region, across
rows and images, so small images fill it too.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, ceil_div, loop, repeat_while, when
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, index, minimum, unravel
from jaxkernels._src.windows import Sliding


class Run(NamedTuple):
    """Evenly spaced outputs of one axis, which use the same evenly spaced taps."""

    output: int
    outputs: int
    tap: int
    taps: int
    input: int  # what the first tap reads for the first output


@dataclasses.dataclass(frozen=True)
class Axis:
    kernel: int
    output_step: int
    input_per_output: int
    tap_step: int
    input_per_tap: int
    runs: tuple[Run, ...] = ()

    def with_phase(self, phase: Run, size: int) -> "Axis":
        """Adds the runs of `phase` that are left when taps outside `size` inputs are dropped."""
        reads = [phase.input + tap * self.input_per_tap for tap in range(phase.taps)]
        crossings = {ceil_div(edge - r, self.input_per_output) for r in reads for edge in (0, size)}
        edges = sorted({0, phase.outputs} | {i for i in crossings if 0 < i < phase.outputs})
        runs = []
        for first, last in itertools.pairwise(edges):
            start = phase.input + first * self.input_per_output
            # Seen from the far end, taps that step backwards step forwards.
            near = start if self.input_per_tap > 0 else size - 1 - start
            low = max(ceil_div(-near, abs(self.input_per_tap)), 0)
            high = min(ceil_div(size - near, abs(self.input_per_tap)), phase.taps)
            if low < high:
                output = phase.output + first * self.output_step
                tap, source = phase.tap + low * self.tap_step, start + low * self.input_per_tap
                runs.append(Run(output, last - first, tap, high - low, source))
        return dataclasses.replace(self, runs=(*self.runs, *runs))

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


def forward(axis: Sliding) -> Axis:
    phase = Run(0, axis.out, 0, axis.kernel, -axis.low)
    return Axis(axis.kernel, 1, axis.stride, 1, axis.dilation).with_phase(phase, axis.size)


def transposed(axis: Sliding) -> Axis:
    """From the convolution's outputs back to its inputs, in a phase for each step of the stride."""
    common = math.gcd(axis.stride, axis.dilation)
    result = Axis(axis.kernel, axis.stride, 1, axis.stride // common, -axis.dilation // common)
    for tap in range(min(axis.kernel, result.tap_step)):
        shift, first = divmod(tap * axis.dilation - axis.low, axis.stride)
        outputs = range(first, axis.size, axis.stride)
        taps = range(tap, axis.kernel, result.tap_step)
        result = result.with_phase(Run(first, len(outputs), tap, len(taps), -shift), axis.out)
    return result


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

        output, outputs, self._first_tap, self._taps, start = map(field, range(len(Run._fields)))
        self._axes, self._x_strides = axes, x.strides[1:-1]
        self._sizes = [x.shape[0], *outputs]
        self._firsts = _dot(start, x.strides[1:-1]), _dot(output, y.strides[1:-1])
        self._steps = (
            np.multiply(x.strides[:-1], [1, *(axis.input_per_output for axis in axes)]).tolist(),
            np.multiply(y.strides[:-1], [1, *(axis.output_step for axis in axes)]).tolist(),
        )
        self.pixels: Index = math.prod(self._sizes)
        self.taps: Index = math.prod(self._taps)

    def tap(self, i: Index) -> tuple[Index, Index]:
        """The offset of the region's `i`th tap from its first, and its index in the weight."""
        offset: Index = 0
        number: Index = 0
        places = unravel(i, self._taps)
        for axis, place, first, stride in zip(
            self._axes, places, self._first_tap, self._x_strides, strict=True
        ):
            offset += place * (axis.input_per_tap * stride)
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
        # Rounding differently in each region spreads those of one granule over the parts.
        first, last = (
            minimum((i * granules + number * 7 % parts) // parts * granule, region.pixels)
            for i in (part, part + 1)
        )
        with when(index(first) < last):
            yield region, first, last
