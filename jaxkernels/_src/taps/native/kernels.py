"""Applies a tap table to each spatial axis, one output row at a time.

The input rows of an output row are combined first, as flat vectors whatever the channels, into a
buffer that stays in the cache. The columns are combined from there. Where the channels are many and
the taps few, the buffer is not worth its while, and each output reads the image itself.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, pieces, portion
from jaxkernels._src.native.ir import F32, I32
from jaxkernels._src.native.kernel import number, strided
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, fma, minimum, unravel, where
from jaxkernels._src.taps.native import columns
from jaxkernels._src.taps.native.axes import Axis, Permutations, product
from jaxkernels._src.taps.native.columns import UNROLLED_TAPS, Finish, Input, Output
from jaxkernels._src.taps.native.reductions import Reduction, Sum, Target, Term, groups, varies
from jaxkernels._src.taps.table import Taps

# The input rows that one sweep combines, and the buffered values that stay in L1.
_SWEPT_ROWS, _BUFFERED_VALUES = 9, 2048
# A photo has up to so many channels, and is at least so wide before and after it is resized.
_PHOTO_CHANNELS, _PHOTO_WIDTH = 4, 16
# Sums down the rows that advance together, and share the loads of their taps.
_SUMS = 8


class _Rows:
    """The rows of a call's arrays. With channels first, each plane is an image of one channel."""

    def __init__(
        self,
        reduction: Reduction,
        tables: Sequence[Taps],
        channels: int,
        inputs: Sequence[Ref],
        results: Sequence[Ref],
        finish: Finish | None,
    ) -> None:
        self._finish = finish
        *leading, last = tables
        self.reduction, self.channels, self._last = reduction, channels, last
        self._axes = [Axis(taps, reduction.adds) for taps in leading]
        self.slots = math.prod(taps.slots for taps in leading)
        self.has_gaps = any(axis.has_gaps for axis in self._axes)
        self.size, self.out = last.size * channels, last.out * channels
        self._height = math.prod(taps.size for taps in leading)
        self._out_height = math.prod(taps.out for taps in leading)
        self.dtype = inputs[0].dtype
        self._inputs = [strided(array.reshape(-1, self._height, self.size), 2) for array in inputs]
        self._results = [strided(array.reshape(-1, self.out)) for array in results]
        self._rows_an_image = number(self._out_height)
        self._width, self._out_width = number(last.size), number(last.out)
        self.count = self._results[0].shape[0]

    def _places(self, row: Index) -> Iterator[tuple[Axis, Index]]:
        places = unravel(row % self._rows_an_image, [axis.out for axis in self._axes])
        return zip(self._axes, places, strict=False)

    def inputs(self, row: Index, slots: Sequence[Index]) -> list[Input]:
        """What output `row` reads in `slots`, which run over the taps of all leading axes."""
        found, places = [], list(self._places(row))
        for slot in slots:
            line: Index | None = None
            weight, choices = None, unravel(slot, [axis.slots for axis in self._axes])
            for (axis, place), choice in zip(places, choices, strict=False):
                cell, factor = axis.tap(place, choice)
                line = cell if line is None else line * axis.size + cell
                weight = product(weight, factor)
            line = 0 if line is None else line
            arrays = [array[row // self._rows_an_image, line] for array in self._inputs]
            found.append(Input(arrays, line * self._width, weight))
        return found

    def output(self, row: Index) -> Output:
        count = None
        for axis, place in self._places(row):
            count = product(count, axis.count(place))
        first = row % self._rows_an_image * self._out_width
        return Output([array[row] for array in self._results], first, count, self._finish)

    def combine(self, row: Index, zeros: Ref | None, buffers: Sequence[Ref]) -> None:
        """Combines the input rows of output `row` into `buffers`."""
        if varies(self.slots):
            self._add_any_number(row, buffers[0])
            return
        target = Target(self.output(row).first, self._last.out)
        width = self.reduction.vector_width(self.size, 2 if kernel.serves_any_size() else 1)

        def sweep(slots: Sequence[Index], is_first: bool) -> None:
            inputs = [line.unless_unused(zeros) for line in self.inputs(row, slots)]
            once = ((at, width) for at in overlapping(number(self.size), width, unroll=2))
            for at, size in once if is_first else pieces(self.size, width):
                column = (values.iota(size) + at) // self.channels
                terms = [line.term(self.reduction, at, size, column) for line in inputs]
                element = self.reduction.fold(terms, target)
                if not is_first:
                    earlier = Input(buffers).term(self.reduction, at, size).element
                    element = self.reduction.fold([Term(earlier), Term(element)], target)
                for buffer, value in zip(buffers, element, strict=True):
                    buffer[at].store(value)

        sweep(range(min(self.slots, _SWEPT_ROWS)), is_first=True)
        for slots in groups(self.slots, _SWEPT_ROWS):
            sweep(slots, is_first=False)

    def _add_any_number(self, row: Index, buffer: Ref) -> None:
        """`combine` for a sum, with a loop over the taps that the row uses."""
        image, width = self._inputs[0][row // self._rows_an_image], kernel.vector_width(self.size)
        starts, weights = kernel.private(self.slots, dtype=np.int64), kernel.private(self.slots)
        ((axis, place),), used = self._places(row), Variable(0)
        for slot in loop(number(self.slots)):
            line, weight = axis.tap(place, slot)
            weight = values.constant(F32, 1.0) if weight is None else weight
            starts[used.value].store(line * image.strides[0])
            weights[used.value].store(weight)
            used.value = where(weight.equals(0.0), used.value, used.value + 1)
        count, offsets = used.value, range(0, min(self.size // width, _SUMS) * width, width)
        for at in overlapping(number(self.size), len(offsets) * width):
            sums, source = [Variable(values.zeros(width)) for _ in offsets], image.shift(at)
            for tap in loop(count):
                pixels, weight = Input([source.shift(starts[tap].load())]), weights[tap].load()
                for total, offset in zip(sums, offsets, strict=True):
                    (value,) = pixels.term(self.reduction, offset, width).element
                    total.value = fma(value, weight, total.value)
            for total, offset in zip(sums, offsets, strict=True):
                buffer[at:][offset].store(total.value)


def _zeros(needed: bool, size: int, dtype: np.dtype) -> Ref | None:
    if not needed:
        return None
    lanes = kernel.target().lanes
    zeros = kernel.private(size + -size % lanes, dtype=dtype)
    zero = values.constant(I32, 0, lanes) if dtype.kind in "iu" else values.zeros(lanes)
    for at in loop(0, number(size), lanes):
        zeros[at].store(zero)
    return zeros


def _direct(rows: _Rows, taps: Taps) -> None:
    axis = Axis(taps, rows.reduction.adds)
    segments = min(ceil_div(kernel.enough_tasks(), rows.count), taps.out)
    least = copies.TASK_ELEMENTS * segments // (rows.out * rows.slots * taps.slots)
    for first, last in kernel.parallel_ranges(rows.count * segments, least):
        zeros = _zeros(rows.has_gaps or axis.has_gaps, rows.channels, rows.dtype)
        for step in loop(first, last):
            width, parts = number(taps.out), number(segments)
            row, segment = unravel(step, [rows.count, parts])
            part = portion(segment, parts, width)
            inputs, output = rows.inputs(row, range(rows.slots)), rows.output(row)
            columns.along_channels(rows.reduction, axis, rows.channels, inputs, zeros, output, part)


def _buffered(rows: _Rows, taps: Taps, plan: Permutations | None) -> None:
    reduction, height = rows.reduction, max(min(_BUFFERED_VALUES // rows.size, 32), 1)
    pitch = rows.size + (plan.span * plan.width if plan else 0)
    pitch += -pitch % kernel.target().lanes
    least = copies.TASK_ELEMENTS // (rows.size * rows.slots + rows.out * taps.slots)
    for first, last in kernel.parallel_ranges(rows.count, least):
        dtypes = [rows.dtype if reduction.keeps_bytes else np.dtype(np.float32)]
        dtypes += [np.dtype(np.int32)] * reduction.has_positions
        buffers = [strided(kernel.private(height, pitch, dtype=dtype)) for dtype in dtypes]
        zero_row = _zeros(rows.has_gaps and not varies(rows.slots), rows.size, rows.dtype)
        step = number(height)
        for start in loop(first, last, step):
            count = minimum(last - start, step)
            for i in loop(count):
                rows.combine(start + i, zero_row, [buffer[i] for buffer in buffers])
            if plan:
                block = start, count
                columns.by_permuting(reduction, plan, rows.channels, buffers, rows.output, block)
                continue
            axis = Axis(taps, reduction.adds)
            zeros = _zeros(axis.has_gaps, rows.channels, buffers[0].dtype)
            for i in loop(count):
                row, whole = Input([buffer[i] for buffer in buffers]), (0, number(taps.out))
                output = rows.output(start + i)
                columns.along_channels(reduction, axis, rows.channels, [row], zeros, output, whole)


def _cycles(rows: _Rows, taps: Taps, plan: Permutations | None) -> dict[str, float]:
    """For each form that can run, about the time that it takes for an output row."""

    def vectors(size: int) -> int:
        return ceil_div(size, rows.reduction.vector_width(size))

    def along_channels(slots: int) -> float:
        return taps.out * ((vectors(rows.channels) + 1) * slots + 2)

    sweeps = vectors(rows.size) * (rows.slots + 3)
    cycles = {"buffered": sweeps + along_channels(taps.slots)}
    if rows.slots == 1 or rows.slots * taps.slots <= UNROLLED_TAPS:
        cycles["direct"] = along_channels(rows.slots * taps.slots)
    if plan:
        cycles["permuted"] = sweeps + len(plan.starts) * (taps.slots * 1.5 * plan.span + 3)
    return cycles


def _fastest(cycles: dict[str, float]) -> str:
    return min(cycles, key=cycles.__getitem__)


def apply(
    reduction: Reduction,
    tables: Sequence[Taps],
    channels_first: bool,
    inputs: Sequence[Ref],
    results: Sequence[Ref],
    finish: Finish | None = None,
) -> None:
    """`inputs` and `results` are images, followed by their positions where those are stored.

    Given `finish`, that does the storing. With fewer channels than a vector has lanes, a vector may
    span pixels, and only its place in the row counts.
    """
    channels, taps = 1 if channels_first else inputs[0].shape[-1], tables[-1]
    is_wide = min(taps.size, taps.out) >= _PHOTO_WIDTH
    is_photo = len(tables) == 2 and not channels_first and channels <= _PHOTO_CHANNELS and is_wide
    if is_photo and isinstance(reduction, Sum) and all(t.divisor is None for t in tables):
        kernel.serve_any_size()
    rows = _Rows(reduction, tables, channels, inputs, results, finish)
    plan = None
    if channels < kernel.target().lanes:
        plan = Permutations.of(taps, reduction.adds, channels)
    form = _fastest(_cycles(rows, taps, plan))
    kernel.label(form)
    if form == "direct":
        _direct(rows, taps)
    else:
        _buffered(rows, taps, plan if form == "permuted" else None)
