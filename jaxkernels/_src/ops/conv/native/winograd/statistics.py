"""Sums and maxima down the columns of a matrix, from which the guards judge an array."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, portion
from jaxkernels._src.native.ir import I1
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, maximum, minimum, unravel

# Takes a vector, and whether its row is marked, to the terms of the sums and to those of the
# maxima, which start at 0.
Measure = Callable[[Value, Value], tuple[Sequence[Value], Sequence[Value]]]
# So many rows are read side by side, which the processor's prefetcher can follow.
_BLOCK_ROWS = 16


@dataclasses.dataclass(frozen=True)
class Statistics:
    # `(matrices, parts, vectors, sums + maxima, lanes)`
    partial: Ref
    sums: int

    def vectors(self) -> Iterator[Index]:
        return loop(self.partial.shape[2])

    def read(self, vector: Index, matrix: Index = 0, count: int = 1) -> list[Value]:
        """The sums and then the maxima of a vector of columns, over `count` matrices."""
        _, parts, _, fields, lanes = self.partial.shape
        totals = [Variable(values.zeros(lanes)) for _ in range(fields)]
        for i in loop(count):
            for part in loop(parts):
                own = self.partial[matrix:][i, part, vector]
                _include(totals, [own[field].load(lanes) for field in range(fields)], self.sums)
        return [total.value for total in totals]


def _include(totals: Sequence[Variable], terms: Sequence[Value], sums: int) -> None:
    for field, (total, term) in enumerate(zip(totals, terms, strict=True)):
        total.value = total.value + term if field < sums else maximum(term, total.value)


def of_columns(
    matrices: Ref,
    measure: Measure,
    sums: int,
    maxima: int,
    is_marked: Callable[[Index], Value] = lambda _: values.constant(I1, 0),
) -> Statistics:
    """A stage that measures each column of `(matrices, rows, columns)`."""
    count, rows, columns = matrices.shape
    lanes = min(kernel.target().lanes, columns)
    vectors = ceil_div(columns, lanes)
    tasks = min(kernel.enough_tasks(), matrices.size // copies.TASK_ELEMENTS)
    parts = max(1, min(tasks // count, rows // _BLOCK_ROWS))
    partial = kernel.shared(count, parts, vectors, sums + maxima, lanes)
    for task in kernel.parallel(count * parts):
        matrix, part = unravel(task, [count, parts])
        copies.clear(partial[matrix, part])
        start, stop = portion(part, parts, rows)
        for first in loop(start, stop, _BLOCK_ROWS):
            marks = kernel.private(_BLOCK_ROWS, dtype=bool)
            for i in loop(_BLOCK_ROWS):
                marks[i].store(is_marked(first + i))
            for vector in loop(vectors):
                own = [partial[matrix, part, vector, field] for field in range(sums + maxima)]
                totals = [Variable(ref.load(lanes)) for ref in own]
                column = matrices[matrix, :, minimum(vector * lanes, columns - lanes)]
                for row in loop(first, minimum(stop, first + _BLOCK_ROWS)):
                    column[row + _BLOCK_ROWS].prefetch(level=2)
                    terms, candidates = measure(column[row].load(lanes), marks[row - first].load())
                    _include(totals, [*terms, *candidates], sums)
                for ref, total in zip(own, totals, strict=True):
                    ref.store(total.value)
    return Statistics(partial, sums)
