"""Depthwise convolution and its weights' gradient, a strip of an output row at a time.

Vectors run along the channels. Within a strip, each input is loaded once for all the taps of a
kernel row. Strips that touch the padding have code of their own; those between are a loop.
"""

import collections
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, even_size, loop, portion
from jaxkernels._src.native.dot.tiles import rows_at
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, Value, fma, minimum, unravel
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.native.regions import Axis
from jaxkernels._src.ops.conv.problem import Problem

# Beyond these, tables or code grow large, and the direct kernel is nearly as fast.
_MAX_EXTENT, _MAX_UNROLLED = 4096, 1200
# The taps whose weights are in registers together, and the outputs of a strip.
_MAX_TAPS, _MAX_OUTPUTS = 7, 14
# Fewer multiplications are not worth another thread's while.
_TASK_PRODUCTS = 1 << 16
_MAX_PREFETCHED = 512  # elements at a time


# Where an input row of an image lies, in rows from the start of its array.
Slot = Callable[[Index], Index]


class _Product(NamedTuple):
    """Positions count from the strip's first."""

    input: int
    tap: int
    output: int


@dataclasses.dataclass(frozen=True)
class _Strips:
    """Consecutive strips with the same products."""

    first: int
    count: int
    size: int
    products: tuple[_Product, ...]


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "depthwise"
    axes: tuple[Axis, ...]
    strips: tuple[_Strips, ...]
    taps: int  # whose weights are in registers together
    lanes: int  # channels of a strip


def plan(problem: Problem, target: Target) -> Plan | None:
    """`None` where the direct kernel suits better."""
    _, inputs, channels, outputs = problem.weight.shape
    if inputs * outputs > 1 or 2 * channels <= target.lanes:
        return None
    axes, outs = regions.of(problem), problem.output_shape[1:-1]
    last, width = axes[-1], outs[-1]
    if max(outs) > _MAX_EXTENT or width < 4 or last.kernel < 2 or last.output_step > 4:
        return None
    taps = even_size(last.kernel, _MAX_TAPS)
    lanes, most = target.lanes, min(target.registers - taps - 1, _MAX_OUTPUTS)
    if target.is_neon and taps <= 3:
        # So few taps leave NEON waiting for its loop, unless a strip is long or two vectors deep.
        lanes *= 2 if 2 * (width + taps + 1) <= target.registers else 1
        most = target.registers - taps - 2
    size = even_size(width, most, last.output_step)
    reads = last.reads(width).tolist()
    strips: list[_Strips] = []
    for first in range(0, width, size):
        origin = first // last.output_step * last.input_per_output
        products = sorted(
            _Product(last.source(source, i) - origin, tap + i * last.tap_step, output)
            for output, (tap, count, source) in enumerate(reads[first : first + size])
            for i in range(count)
        )
        strip = _Strips(first, 1, min(size, width - first), tuple(products))
        if strips and (strips[-1].size, strips[-1].products) == (strip.size, strip.products):
            strips[-1] = dataclasses.replace(strips[-1], count=strips[-1].count + 1)
        elif sum(len(s.products) for s in (*strips, strip)) > _MAX_UNROLLED:
            return None
        else:
            strips.append(strip)
    return Plan(axes, tuple(strips), taps, min(lanes, channels))


class _Rows:
    """The rows of the input, and of the kernel, that one output row reads."""

    def __init__(self, axes: Sequence[Axis], x: Ref, y: Ref, slot: Slot | None = None) -> None:
        self._axes, self._x, self._y, self._slot = axes[:-1], x, y, slot or (lambda row: row)
        self._reads = [
            kernel.table(a.reads(n)) for a, n in zip(self._axes, y.shape[1:], strict=False)
        ]
        self._table = kernel.private(math.prod(a.kernel for a in self._axes) + 1, 2, dtype="int64")
        self._count = Variable(0)

    def move_to(self, row: Index) -> None:
        image, *place = unravel(row, self._y.shape[:-2])
        self._count.value = values.index(0)
        self._table[0, 0].store(0)
        self._list(0, place, image * self._x.strides[0], 0)

    def _list(self, a: int, place: Sequence[Index], offset: Index, number: Index) -> None:
        if a == len(self._axes):
            self._table[self._count.value, 0].store(offset)
            self._table[self._count.value, 1].store(number)
            self._count.value += 1
            return
        axis = self._axes[a]
        tap, count, source = (self._reads[a][place[a], i].load() for i in range(3))
        for i in loop(count):
            reach = self._slot(axis.source(source, i)) * self._x.strides[1 + a]
            self._list(a + 1, place, offset + reach, number * axis.kernel + tap + i * axis.tap_step)

    def __iter__(self) -> Iterator[tuple[Ref, Index]]:
        """Loops over them: the input's row as `(width, channels)`, and the kernel row's index."""
        first_row = self._x.view(self._x.shape[-2:], self._x.strides[-2:])
        for i in loop(self._count.value):
            yield first_row.shift(self._table[i, 0].load()), self._table[i, 1].load()

    def upcoming(self) -> Ref:
        """What follows the last of them in memory, which the next output row is likely to need."""
        last = self._table[values.maximum(self._count.value - 1, 0), 0].load()
        return self._x.shift(last + self._x.strides[-3])


class _Step(NamedTuple):
    """One vector of channels of one strip."""

    strips: _Strips
    outputs: Ref  # `(size, channels)`, from `channel` on
    origin: Index  # the input that the products count from
    vector: Index
    channel: Index


def _steps(p: Plan, rows: _Rows, x: Ref, lines: Ref, line: Index, y: Ref | None) -> Iterator[_Step]:
    """Loops over an output row, and meanwhile prefetches the next one of `y` and its new inputs.

    A strip visits its memory a vector of channels at a time, which the processor's own prefetcher
    does not follow.
    """
    last, channels = p.axes[-1], lines.shape[-1]
    lanes, vectors = p.lanes, ceil_div(channels, p.lanes)
    steps, step = sum(strips.count for strips in p.strips) * vectors, Variable(0)
    rows.move_to(line)
    upcoming = []
    if y is not None:
        new_inputs = x.strides[-3] * p.axes[-2].input_per_output
        upcoming.append((rows.upcoming(), ceil_div(new_inputs, steps)))
        upcoming.append((y.reshape(*lines.shape)[line + 1], ceil_div(lines.strides[0], steps)))
    for strips in p.strips:
        for i in loop(strips.count):
            first = strips.first // last.output_step + i * ceil_div(strips.size, last.output_step)
            for vector in loop(vectors):
                for start, share in upcoming:
                    start.shift(step.value * share).prefetch(min(share, _MAX_PREFETCHED))
                step.value += 1
                channel = minimum(vector * lanes, channels - lanes)
                outputs = lines[line, first * last.output_step :, channel:]
                yield _Step(strips, outputs, first * last.input_per_output, vector, channel)


def _products(p: Plan, step: _Step, row: Ref, low: int) -> Iterator[tuple[Value, _Product]]:
    """The products of one kernel row's taps from `low`, each with its input, loaded once."""
    products = [product for product in step.strips.products if low <= product.tap < low + p.taps]
    for at, uses in itertools.groupby(products, lambda product: product.input):
        value = row[step.origin :, step.channel][at].load(p.lanes).to_float()
        yield from ((value, use) for use in uses)


def convolve(p: Plan, x: Ref, weight: Ref, output: Output) -> None:
    """`weight` is `(taps, 1, channels, 1)`, with contiguous channels."""
    x, (*lines, width, _) = copies.contiguous(x), output.places.shape
    least = _TASK_PRODUCTS // (width * weight.size)
    for first, last in kernel.parallel_ranges(math.prod(lines), least):
        convolve_lines(p, x, weight, output, first, last)


def convolve_lines(
    p: Plan,
    x: Ref,
    weight: Ref,
    output: Output,
    first: Index,
    last: Index,
    slot: Slot | None = None,
) -> None:
    """Within a task, a range of the output's rows, counted through all images.

    With a `slot`, `x` is scratch that holds only the rows that these need.
    """
    y, taps = output.places, p.axes[-1].kernel
    (width, channels), pitch = y.shape[-2:], weight.strides[0]
    weight = weight.view([weight.shape[0] // taps, taps, channels], [taps * pitch, pitch, 1])
    lanes, lines = p.lanes, y.reshape(-1, width, channels)
    rows = _Rows(p.axes, x, y, slot)
    for line in loop(first, last):
        for step in _steps(p, rows, x, lines, line, None if slot else output.results[0]):
            sums = [Variable(values.zeros(lanes)) for _ in range(step.strips.size)]
            for row, number in rows:
                for low in range(0, taps, p.taps):
                    factors = {
                        tap: weight[number, tap, step.channel].load(lanes)
                        for tap in range(low, min(low + p.taps, taps))
                    }
                    for value, use in _products(p, step, row, low):
                        total = sums[use.output]
                        total.value = fma(value, factors[use.tap], total.value)
            locate = rows_at(step.outputs, step.channel)
            output.store_tile([[total.value] for total in sums], [0], locate)


def weight_gradient(p: Plan, x: Ref, g: Ref, gradient: Ref) -> None:
    x, g = copies.contiguous(x), copies.contiguous(g)
    (width, channels), taps = g.shape[-2:], p.axes[-1].kernel
    lanes, lines = p.lanes, g.reshape(-1, width, channels)
    vectors, count = ceil_div(channels, lanes), lines.shape[0]
    affordable = kernel.memory_budget() // (4 * gradient.size)
    parts = max(1, min(kernel.enough_tasks(), count // 8, affordable))
    with copies.written_contiguously(gradient) as whole, copies.summed(whole, parts) as partial:
        for part in kernel.parallel(parts):
            rows = _Rows(p.axes, x, g)
            totals = kernel.private(gradient.shape[0] // taps, vectors, taps, lanes)
            copies.clear(totals)
            for line in loop(*portion(part, parts, count)):
                for step in _steps(p, rows, x, lines, line, g):
                    cotangents = [step.outputs[i].load(lanes) for i in range(step.strips.size)]
                    for row, number in rows:
                        for low in range(0, taps, p.taps):
                            sums = collections.defaultdict[int, Value](lambda: values.zeros(lanes))
                            for value, use in _products(p, step, row, low):
                                sums[use.tap] = fma(value, cotangents[use.output], sums[use.tap])
                            for tap, total in sums.items():
                                totals[number, step.vector, tap].add(total)
            result = partial[part].reshape(-1, taps, channels)
            for number in loop(result.shape[0]):
                for vector in loop(vectors):
                    channel = minimum(vector * lanes, channels - lanes)
                    for i in loop(taps):
                        result[number, i, channel].store(totals[number, vector, i].load(lanes))
