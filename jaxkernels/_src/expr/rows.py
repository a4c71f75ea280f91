"""Computes an expression for a block of rows, with vectors along the columns.

A reduction ends a pass over the block, whose rows then still lie in the cache for the next pass.
What has one value for each row is computed between the passes, for all rows in one vector.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax.numpy as jnp

from jaxkernels._src.expr import expression, operations
from jaxkernels._src.expr.evaluation import Evaluation
from jaxkernels._src.expr.expression import REDUCTIONS, Expression
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import kernel, refs, shuffles, values
from jaxkernels._src.native.control import Variable, loop, overlapping, pieces
from jaxkernels._src.native.ir import I32, I64
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, minimum

# The elements of a block that stays in L1 from pass to pass.
_BLOCK_ELEMENTS = 1 << 12
# A longer row is summed in parts of so many vectors, so that the error does not grow with it.
_PART = 32
# What takes more steps than this is kept for a later pass, and not computed again.
_CHEAP_STEPS = 3

# Takes a row, a column, and the values from that column on.
Store = Callable[[Index, Index, Value], None]


def load(ref: Ref, width: int) -> Value:
    """As a step's value, in which even a single integer has 32 bits."""
    value = ref.load(width)
    return value.cast("trunc", I32) if value.element == I64 else value


def into(place_of_row: Callable[[Index], Ref]) -> Store:
    return lambda row, column, value: place_of_row(row).shift(column).store(value)


def moved_down(store: Store, first: Index) -> Store:
    return lambda row, column, value: store(first + row, column, value)


def _is_costly(steps: Sequence[expression.Step], numbers: Sequence[int]) -> bool:
    names = [steps[i].operation for i in numbers if steps[i].inputs]
    return len(names) > _CHEAP_STEPS or not operations.COSTLY.keys().isdisjoint(names)


def _spread(destination: Ref, source: Ref, view: View) -> None:
    """Fills a row with that `view` of `source`, whose two axes include one of stride 0."""
    (count, outer), (size, inner) = view.axes
    width = kernel.vector_width(size) if inner <= 1 else 1
    for column in overlapping(size, width, unroll=4):
        for i in loop(count):
            value = load(source.shift(i * outer + column * inner), width if inner else 1)
            destination.shift(i * size + column).store(value.broadcast(width))


class RowBlock:
    """Allocate it inside a task."""

    def __init__(self, whole: Expression, arrays: Sequence[Ref], columns: int) -> None:
        self._whole, self._arrays, self._columns = whole, arrays, columns
        steps, lanes = whole.steps, kernel.target().lanes
        # How many reductions in turn each step waits for.
        self._depths: list[int] = []
        for step in steps:
            deepest = max((self._depths[i] for i in step.inputs), default=0)
            self._depths.append(deepest + (step.operation in REDUCTIONS))
        per_row = [i for i, step in enumerate(steps) if step.inputs and whole.is_per_row[i]]
        in_cache = max(_BLOCK_ELEMENTS // columns, 1) if per_row else lanes
        self._height = min(lanes, 1 << in_cache.bit_length() - 1)
        self._per_row = {i: self._scratch(i) for i in per_row}

    def _scratch(self, i: int, *columns: int) -> Ref:
        """For a step's values in the rows of a block."""
        dtype = self._whole.steps[i].dtype
        stored = "float32" if dtype in operations.FLOATS else dtype
        return kernel.private(self._height, *columns, dtype=stored)

    def run(
        self,
        first: Index,
        count: Index,
        stores: Sequence[Store],
        per_row: Sequence[int] = (),
        given: Mapping[int, Ref] | None = None,
    ) -> None:
        """Computes `count` rows from `first` on. The stores of the results count them from 0.

        The results numbered in `per_row` have one column. The `given` steps are read from those
        matrices, and not computed.
        """
        for start in loop(0, count, self._height):
            height = minimum(count - start, self._height)
            moved = (moved_down(store, start) for store in stores)
            results = [*zip(self._whole.results, moved, strict=True)]
            wide = [result for n, result in enumerate(results) if n not in per_row]
            kept = {i: matrix[start:] for i, matrix in (given or {}).items()}
            self._block(first + start, height, wide, kept)
            for row in loop(height) if per_row else ():
                for i, store in (results[n] for n in per_row):
                    store(row, 0, load(self._per_row[i][row], 1))

    def _block(
        self, first: Index, count: Index, results: Sequence[tuple[int, Store]], kept: dict[int, Ref]
    ) -> None:
        """`kept` has the steps that lie in scratch, and gains those that later passes read."""
        steps, depths = self._whole.steps, self._depths
        passes = range(max(depths) + 1)
        reductions = [
            [i for i in self._per_row if steps[i].operation in REDUCTIONS and depths[i] == p + 1]
            for p in passes
        ]
        wanted = [
            [*(steps[i].inputs[0] for i in own), *(i for i, _ in results if depths[i] == p)]
            for p, own in enumerate(reductions)
        ]
        for i, step in enumerate(steps):
            if step.operation == "operand" and (view := self._whole.operands[step.detail].spread):
                kept[i] = self._scratch(i, self._columns)
                for row in loop(count):
                    _spread(kept[i][row], self._row(step.detail, first + row), view)
        for p in passes:
            self._between_passes(first, count, p)
            if wanted[p]:
                costly = self._worth_keeping(p, wanted, kept)
                keeps = {i: self._scratch(i, self._columns) for i in costly}
                own = [(i, store) for i, store in results if depths[i] == p]
                self._pass(first, count, reductions[p], own, kept, keeps)
                kept |= keeps

    def _worth_keeping(
        self, p: int, wanted: Sequence[Sequence[int]], kept: Mapping[int, object]
    ) -> Iterator[int]:
        """The costly steps of pass `p` at which the later passes would stop computing."""
        steps, known = self._whole.steps, [*kept, *self._per_row]
        now = set(expression.needed(steps, wanted[p], known))
        targets = [*itertools.chain(*wanted[p + 1 :])]
        later = expression.needed(steps, targets, [*known, *now])
        read = [*targets, *(j for step in later for j in steps[step].inputs)]
        # What lies in one part of a concatenation has no value in the other columns.
        parts = (i for step in steps if step.operation == "concatenate" for i in step.inputs)
        for i in sorted(now.intersection(read).difference(expression.needed(steps, parts, known))):
            if _is_costly(steps, expression.needed(steps, [i], known)):
                yield i

    def _row(self, number: int, row: Index) -> Ref:
        return self._whole.operands[number].row(self._arrays[number], row)

    def _between_passes(self, first: Index, count: Index, p: int) -> None:
        steps, height = self._whole.steps, self._height
        computed = (i for i in self._per_row if steps[i].operation not in REDUCTIONS)
        own = [i for i in computed if self._depths[i] == p]

        def given(i: int) -> Value | None:
            if i in self._per_row and i not in own:
                return load(self._per_row[i], height)
            if steps[i].operation != "operand":
                return None
            if self._whole.operands[steps[i].detail].is_same_for_all_rows:
                return load(self._row(steps[i].detail, 0), 1).broadcast(height)
            rows = (first + minimum(row, count - 1) for row in range(height))
            gathered = self._scratch(i)
            for place, row in enumerate(rows):
                gathered[place].store(load(self._row(steps[i].detail, row), 1))
            return load(gathered, height)

        evaluation = Evaluation(steps, height, given)
        for i in own:
            self._per_row[i].store(evaluation.value(i))

    def _pass(
        self,
        first: Index,
        count: Index,
        reductions: Sequence[int],
        results: Sequence[tuple[int, Store]],
        kept: Mapping[int, Ref],
        keeps: Mapping[int, Ref],
    ) -> None:
        steps, lanes = self._whole.steps, min(kernel.target().lanes, self._columns)
        # Several vectors at once, so that none waits for its previous instruction.
        width = kernel.target().lanes * kernel.target().registers // 8
        reducers = [operations.REDUCERS[steps[i].operation] for i in reductions]
        by_lane = kernel.private(len(reductions), self._height, lanes)
        for row in loop(count):
            rows = [self._row(number, first + row) for number in range(len(self._arrays))]
            totals = [_Total(*reducer, min(width, self._columns)) for reducer in reducers]
            for segment, column, size in self._vectors(width, totals):
                given = functools.partial(self._load, rows, kept, (row, column), size)
                evaluation = Evaluation(steps, size, given, segment)
                for total, i in zip(totals, reductions, strict=True):
                    total.include(evaluation.value(steps[i].inputs[0]))
                for i, scratch in keeps.items():
                    scratch[row].shift(column).store(evaluation.value(i))
                for i, store in results:
                    store(row, column, evaluation.value(i))
            for n, total in enumerate(totals):
                by_lane[n, row].store(total.by_lane(lanes))
        for n, (i, reducer) in enumerate(zip(reductions, reducers, strict=True)):
            vectors = [by_lane[n, row].load(lanes) for row in range(self._height)]
            whole = shuffles.totals(vectors, *reducer)
            self._per_row[i].store(refs.rounded(whole, jnp.dtype(steps[i].dtype)))

    def _load(
        self, rows: Sequence[Ref], kept: Mapping[int, Ref], at: Sequence[Index], size: int, i: int
    ) -> Value | None:
        step, (row, column) = self._whole.steps[i], at
        if i in kept:
            return load(kept[i][row].shift(column), size)
        if i in self._per_row:
            return load(self._per_row[i][row], 1).broadcast(size)
        if step.operation != "operand":
            return None
        if self._whole.is_per_row[i]:
            return load(rows[step.detail], 1).broadcast(size)
        return load(rows[step.detail].shift(column), size)

    def _vectors(self, width: int, totals: Sequence["_Total"]) -> Iterator[tuple[int, Index, int]]:
        """Loops over a row: the first column of a concatenation's part, a column and a size."""
        steps = self._whole.steps
        starts = {s for step in steps if step.operation == "concatenate" for s in step.detail}
        for start, stop in itertools.pairwise(sorted({0, *starts, self._columns})):
            for part, length in pieces(stop - start, _PART * width if totals else stop - start):
                for column, size in pieces(length, width):
                    yield start, start + part + column, size
                for total in totals if stop - start > _PART * width else ():
                    total.end_part()


class _Total:
    """A row's reduction so far, lane by lane."""

    def __init__(self, join: Callable[[Value, Value], Value], neutral: float, width: int) -> None:
        self._join, self._neutral, self._width = join, neutral, width
        self._empty = values.constant("float", neutral, width)
        self._part, self._all, self._has_parts = Variable(self._empty), Variable(self._empty), False

    def include(self, value: Value) -> None:
        self._part.value = self._join(self._part.value, value.padded(self._width, self._neutral))

    def end_part(self) -> None:
        self._all.value, self._has_parts = self._join(self._all.value, self._part.value), True
        self._part.value = self._empty

    def by_lane(self, lanes: int) -> Value:
        total = self._part.value
        if self._has_parts:
            total = self._join(total, self._all.value)
        starts = range(0, total.width, lanes)
        parts = [total[i : i + lanes].padded(lanes, self._neutral) for i in starts]
        while len(parts) > 1:
            parts = [*parts[2:], self._join(*parts[:2])]
        return parts[0]
