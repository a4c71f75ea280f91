"""A sweep: a layer without a core. It computes an expression, and stores or reduces the results.

It does the work between two layers that neither can, such as a normalisation by statistics of the
batch. Its rows are the pixels of some images. Sums over pixels are taken in a fixed order, in three
levels, so that their error does not grow with the image.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxkernels._src.expr import operations, rows
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, pieces, when
from jaxkernels._src.native.ir import F32
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel

# What becomes of a result, unless a reduction's name says that it is reduced over each image.
ELEMENTS, ROWS = "elements", "rows"
# The pixels that are summed before they join the total of their task.
_PIXELS = 16


@dataclasses.dataclass(frozen=True)
class Sweep:
    name = "sweep"
    # The images, the pixels of each, and the columns.
    shape: tuple[int, int, int]
    expression: Expression
    # For each of its results: `ELEMENTS`, `ROWS` or a reduction, which is given in float32.
    outputs: tuple[str, ...]

    def describe(self) -> Description:
        reductions = (name for name in self.outputs if name in operations.REDUCERS)
        shape = "x".join(map(str, self.shape))
        return Description(shape, "sweep", after=(*self.expression.operations, *reductions))

    def results(self, *arrays: Shape) -> list[Shape]:
        images, _, columns = self.shape
        shapes = {ELEMENTS: self.shape, ROWS: self.shape[:2]}
        reduced = Shape((images, columns), jnp.float32)
        return [
            Shape(shapes[output], jnp.dtype(dtype)) if output in shapes else reduced
            for output, dtype in zip(self.outputs, self.expression.dtypes, strict=True)
        ]

    def write(self, *refs: Any) -> None:
        images, pixels, columns = self.shape
        arrays, results = refs[: -len(self.outputs)], refs[-len(self.outputs) :]
        reduced = {n: name for n, name in enumerate(self.outputs) if name in operations.REDUCERS}
        per_row = [n for n, output in enumerate(self.outputs) if output == ROWS]
        size = max(copies.TASK_ELEMENTS // columns, 1)
        if reduced:
            # The error is least if the parts are as many as the sums in each.
            size = max(size, _PIXELS * math.isqrt(images * pixels // _PIXELS))
        size += -size % _PIXELS if size > _PIXELS else 0
        parts = ceil_div(pixels, size)
        partial = {n: kernel.shared(images, parts, columns) for n in reduced}
        for first, last in kernel.parallel_ranges(images * parts, 1):
            block = rows.RowBlock(self.expression, arrays, columns)
            recent = {n: kernel.private(columns) for n in reduced}
            for task in loop(first, last):
                image, part = unravel(task, [images, parts])
                stop = minimum((part + 1) * size, pixels)
                for n, name in reduced.items():
                    _reset(name, partial[n][image, part])
                for start in loop(part * size, stop, _PIXELS):
                    for n, name in reduced.items():
                        _reset(name, recent[n])
                    stores = [
                        _including(reduced[n], recent[n])
                        if n in reduced
                        else rows.into(result[image, start:].__getitem__)
                        for n, result in enumerate(results)
                    ]
                    count = minimum(stop - start, _PIXELS)
                    block.run(image * pixels + start, count, stores, per_row)
                    for n, name in reduced.items():
                        include = _including(name, partial[n][image, part])
                        for column, width in pieces(columns, kernel.target().lanes):
                            include(0, column, recent[n][column].load(width))
        if reduced:
            _join_parts([(name, results[n], partial[n]) for n, name in reduced.items()])


def _reset(name: str, row: Ref) -> None:
    for column, width in pieces(row.size, kernel.target().lanes, unroll=4):
        row.shift(column).store(values.constant(F32, operations.REDUCERS[name][1], width))


def _including(name: str, totals: Ref) -> rows.Store:
    """Joins every row to `totals`."""

    def include(_: Index, column: Index, value: Value) -> None:
        total = totals[column]
        total.store(operations.REDUCERS[name][0](total.load(value.width), value))

    return include


def _join_parts(reductions: Sequence[tuple[str, Ref, Ref]]) -> None:
    """A stage that fills each result from its `(images, parts, columns)`."""
    for task in kernel.parallel(len(reductions)):
        for number, (name, result, partial) in enumerate(reductions):
            (images, parts, columns), join = partial.shape, operations.REDUCERS[name][0]
            width = kernel.vector_width(columns, 4)
            with when(index(task).equals(number)):
                for image in loop(images):
                    for column in overlapping(columns, width):
                        total = Variable(partial[image, 0, column].load(width))
                        for part in loop(1, parts):
                            term = partial[image, part, column].load(width)
                            total.value = join(total.value, term)
                        result[image, column].store(total.value)
