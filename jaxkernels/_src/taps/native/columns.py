"""The pass along a row: by vectors of channels, or by permuting the lanes of a flat row."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxkernels._src.native import kernel, values
from jaxkernels._src.native.control import loop, overlapping
from jaxkernels._src.native.ir import F32
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Operand, Value, where
from jaxkernels._src.taps.native.axes import Axis, Permutations, product
from jaxkernels._src.taps.native.reductions import (
    Element,
    Reduction,
    Target,
    Term,
    fold_slots,
    group_size,
    groups,
)

# The taps that are written out without a loop.
UNROLLED_TAPS = 16

# Stores a vector at a place, given how far that is into its row and into its pixel.
Finish: TypeAlias = Callable[[Value, Ref, Index, Index], None]


class Input(NamedTuple):
    """A flat row of values, and of their positions if those are stored."""

    arrays: Sequence[Ref]
    # The position of its first pixel.
    first: Index = 0
    weight: Value | None = None

    def shift(self, elements: Index) -> "Input":
        return self._replace(arrays=[array.shift(elements) for array in self.arrays])

    def unless_unused(self, zeros: Ref | None) -> "Input":
        """A weight of 0 must keep even NaN out of a sum, so such a tap reads `zeros`."""
        if zeros is None or self.weight is None:
            return self
        used = self.arrays[0].otherwise(~self.weight.equals(0.0), zeros)
        return self._replace(arrays=[used, *self.arrays[1:]])

    def term(self, reduction: Reduction, at: Index, width: int, column: Index = 0) -> Term:
        row, *positions = (array.shift(at) for array in self.arrays)
        element = [reduction.load(row, width), *(array.load(width) for array in positions)]
        if reduction.has_positions and len(element) == 1:
            element.append(values.index(self.first + column).broadcast(width))
        return Term(element, self.weight)


class Output(NamedTuple):
    """A flat row of each result, the position of its first pixel, and its part of the divisors."""

    arrays: Sequence[Ref]
    first: Index
    divisor: Operand | None
    finish: Finish | None

    def store(
        self,
        reduction: Reduction,
        element: Element,
        count: Operand | None,
        at: Index,
        channel: Index,
    ) -> None:
        places = [array.shift(at) for array in self.arrays]
        if self.finish:
            assert count is None, "a layer has no divisors and no empty windows"
            self.finish(element[0], places[0], at, channel)
        else:
            reduction.store(element, count, places)


def along_channels(
    reduction: Reduction,
    axis: Axis,
    channels: int,
    rows: Sequence[Input],
    zeros: Ref | None,
    output: Output,
    columns: tuple[Index, Index],
) -> None:
    """Combines the taps of all `rows` for a range of output `columns`."""
    width = reduction.vector_width(channels)
    unrolled = group_size(axis.slots, max(UNROLLED_TAPS // len(rows), 1))

    def pixels(column: Index, slots: Sequence[Index]) -> list[Input]:
        taps = [axis.tap(column, slot) for slot in slots]
        return [
            Input(row.arrays, row.first + cell, product(row.weight, weight))
            .shift(cell * channels)
            .unless_unused(zeros)
            for row in rows
            for cell, weight in taps
        ]

    def terms(column: Index, c: Index, slots: Sequence[Index]) -> list[Term]:
        return [pixel.term(reduction, c, width) for pixel in pixels(column, slots)]

    for column in loop(*columns):
        first = pixels(column, range(min(axis.slots, unrolled)))
        count = product(output.divisor, axis.count(column))
        target = Target(output.first + column, 1, ordered=len(rows[0].arrays) == 1)
        for c in overlapping(channels, width, unroll=4 if len(first) <= 4 else 1):
            known = [pixel.term(reduction, c, width) for pixel in first]
            later = (terms(column, c, slots) for slots in groups(axis.slots, unrolled))
            element = fold_slots(reduction, known, later, target)
            output.store(reduction, element, count, column * channels + c, c)


def _picked(row: Ref, lanes: Value, span: int) -> Value:
    width = lanes.width
    picked = row.load(width).permute(lanes & (width - 1))
    for start in range(width, span * width, width):
        later = row.shift(start).load(width).permute(lanes & (width - 1))
        picked = where(lanes >= start, later, picked)
    return picked


def by_permuting(
    reduction: Reduction,
    plan: Permutations,
    channels: int,
    buffers: Sequence[Ref],
    output: Callable[[Index], Output],
    block: tuple[Index, Index],
) -> None:
    """`buffers` have room to be read past their end. `block` is their first row and the count."""
    first_row, count = block
    slots, width, size = plan.lanes.shape[1], plan.width, output(first_row).arrays[0].size
    # Few tables, and no stride that depends on `slots`, leave the inner loop enough registers.
    places = np.minimum(np.arange(len(plan.starts)) * width, size - width)
    vectors = kernel.table(
        np.stack([plan.starts, plan.patterns * slots, places], 1, dtype=np.int32)
    )
    parts = [plan.lanes] if plan.weights is None else [plan.lanes, plan.weights.view(np.int32)]
    taps = kernel.table(np.stack(parts, 2).reshape(-1, len(parts), width))
    shifts = None if plan.shifts is None else kernel.table(plan.shifts.ravel())
    counts = None if plan.counts is None else kernel.table(plan.counts)
    unrolled = group_size(slots, max(UNROLLED_TAPS // (2 * plan.span), 1))

    def term(sources: Sequence[Ref], first_tap: Index, slot: Index) -> Term:
        shift = shifts[first_tap:][slot].load() if shifts else 0
        tap = taps[first_tap:][slot]
        picks = tap[0].load(width)
        element = [_picked(source.shift(shift), picks, plan.span) for source in sources]
        weight = tap[1].load(width).cast("bitcast", F32) if len(parts) > 1 else None
        if weight is not None and plan.has_gaps:
            element[0] = where(weight.equals(0.0), 0.0, element[0])
        return Term(element, weight)

    for i in loop(count):
        row, buffered = output(first_row + i), [buffer[i] for buffer in buffers]
        for vector in loop(kernel.number(len(plan.starts))):
            start, first_tap, at = (vectors[vector, field].load() for field in range(3))
            sources = [buffer.shift(start) for buffer in buffered]
            target = Target((values.iota(width) + at) // channels + row.first, 1, ordered=False)
            first = [term(sources, first_tap, slot) for slot in range(min(slots, unrolled))]
            later = ([term(sources, first_tap, s) for s in own] for own in groups(slots, unrolled))
            element = fold_slots(reduction, first, later, target)
            divisor = counts[first_tap // slots].load(width) if counts else None
            row.store(reduction, element, product(row.divisor, divisor), at, 0)
