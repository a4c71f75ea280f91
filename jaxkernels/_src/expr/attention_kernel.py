"""A sweep with matrix products among its steps and its results, such as attention.

For a block of rows it computes the products that are steps, then the expression, and then the
products that take its values. So nothing as large as the scores ever leaves the cache. The
expression is the program's own: nothing here knows what a softmax or a mask is.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxkernels._src.expr.expression import COLUMN_PRODUCT, PRODUCTS, ROW_PRODUCT, Operand, Step
from jaxkernels._src.expr.rows import RowBlock
from jaxkernels._src.expr.sweep_kernel import ELEMENTS, ROWS, Sweep
from jaxkernels._src.native import copies, kernel, target
from jaxkernels._src.native.control import ceil_div, even_size, loop, when
from jaxkernels._src.native.dot import blocks, instructions, matrices, tiles
from jaxkernels._src.native.dot.matrices import Matrix
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, index, minimum, unravel

# The values of a block's matrices that stay in L2, and the rows that it has at least and at most.
_BLOCK_VALUES, _LEAST_ROWS, _MOST_ROWS = 96 << 10, 24, 96
# The words of a panel that stay close at hand while a block's rows pass.
_PANEL_WORDS = 8 << 10
_TASK_SCORES = 1 << 13

_Store = Callable[[Index, Index, Value], None]


@dataclasses.dataclass(frozen=True)
class Attention(Sweep):
    """The pixels of an image share the right side of each product.

    The output for a result that is a product says where that lies in its array.
    """

    name = "attention"

    def describe(self) -> Description:
        steps = self.expression.steps
        products = [step for step in steps if step.operation in PRODUCTS]
        dot = instructions.choose(target.current(), *(steps[i].dtype for i in products[0].inputs))
        count = math.prod(self.shape) * sum(step.detail for step in products)
        return super().describe()._replace(algorithm="blocks", dtype=dot.inputs, products=count)

    def results(self, *arrays: Shape) -> list[Shape]:
        (images, pixels, columns), found = self.shape, []
        for output, i in zip(self.outputs, self.expression.results, strict=True):
            step = self.expression.steps[i]
            size = {ELEMENTS: pixels * columns, ROWS: pixels}.get(output) or step.detail * (
                pixels if step.operation == ROW_PRODUCT else columns
            )
            found.append(Shape((images * size,), jnp.dtype(step.dtype)))
        return found

    def write(self, *refs: Any) -> None:
        (images, pixels, columns), steps = self.shape, self.expression.steps
        names = [step.operation for step in steps]
        count = sum(name in PRODUCTS for name in names)
        most = min(max(_BLOCK_VALUES // (columns * count), _LEAST_ROWS), _MOST_ROWS)
        height = min(even_size(pixels, most, 6), pixels)
        parts = ceil_div(pixels, height)
        # A sum over the rows of an image belongs to one task.
        together = parts if COLUMN_PRODUCT in names else 1
        threads, units = kernel.target().threads, images * parts // together
        # Each task packs the right sides anew, so it takes whole images where there are enough.
        tasks = images if images % threads == 0 else max(images, 4 * threads)
        least = max(units // tasks, _TASK_SCORES // (together * height * columns))
        for first, last in kernel.parallel_ranges(units, least):
            task = _Task(self, refs[: -len(self.outputs)], refs[-len(self.outputs) :], height)
            for step in loop(first * together, last * together):
                image, part = unravel(step, [images, parts])
                with when(index(part).equals(0) | index(step).equals(first * together)):
                    task.start_image(image)
                task.run(image, part, parts)


class _Product:
    """Of some rows with a right side that is packed in scratch."""

    def __init__(self, dot: instructions.Dot, rows: int, depth: int, columns: int) -> None:
        self.dot, self._rows, self._depth = dot, rows, depth
        tile = tiles.for_matrices(kernel.target(), rows, dot.words(depth), columns, dot)
        self._tile, self._words = (
            tile,
            min(even_size(tile.inputs, _PANEL_WORDS // tile.width, 4), tile.inputs),
        )
        self.panels = kernel.private(tile.panels, tile.inputs, tile.width)

    def pack(self, right: Matrix) -> None:
        for panel in loop(self._tile.panels):
            own = right.starting(self._tile.place(panel)[1], 0)
            matrices.copy(self.panels[panel].transpose(1, 0), own, self._depth, self.dot.weights)

    def multiply(
        self, left: Ref, store: _Store, is_first: Value | bool = True, is_last: Value | bool = True
    ) -> None:
        """`left` is in words. Sums go on from the previous call, unless this one `is_first`."""
        tile, is_chunked = self._tile, self._words < self._tile.inputs
        shape = tile.panels, ceil_div(self._rows, tile.rows), tile.rows, tile.span
        partial = kernel.private(*shape if is_chunked or is_first is not True else (0, 0))
        for k in loop(0, tile.inputs, self._words):
            words = minimum(tile.inputs - k, self._words)
            starts = index(k).equals(0) & is_first if is_chunked else is_first
            ends = index(k + words).equals(tile.inputs) & is_last if is_chunked else is_last
            for panel, own, skipped in blocks.panels(tile, 0, tile.panels):
                column, weights = tile.place(panel)[1] + skipped, self.panels[panel, k:, skipped:]
                rows = blocks.Rows.of(left[:, k:])
                for number, row, sums in blocks.multiply(own, rows, self._rows, weights, words):
                    for totals in sums.carry(partial[panel, number], starts, ends):
                        for m, vectors in enumerate(totals):
                            for start, vector in zip(own.starts, vectors, strict=True):
                                store(row + m, column + start, vector)


class _Task:
    def __init__(
        self, whole: Attention, arrays: Sequence[Ref], results: Sequence[Ref], height: int
    ) -> None:
        self._whole, self._arrays, self._results, self._height = whole, arrays, results, height
        expression, columns = whole.expression, whole.shape[2]
        self._steps = steps = expression.steps
        self._products: dict[int, _Product] = {}
        # The block's scores, and its steps that are multiplied, in each type that a product takes.
        self._matrices: dict[int, Ref] = {}
        self._factors: dict[tuple[int, str], Ref] = {}
        for i, step in enumerate(steps):
            if step.operation not in PRODUCTS:
                continue
            dot = instructions.choose(kernel.target(), *(steps[j].dtype for j in step.inputs))
            sizes = {
                "dot_general": (height, step.detail, columns),
                ROW_PRODUCT: (height, columns, step.detail),
                COLUMN_PRODUCT: (columns, height, step.detail),
            }
            self._products[i] = _Product(dot, *sizes[step.operation])
            if step.operation == "dot_general":
                self._matrices[i] = kernel.private(
                    height, columns, dtype=step.dtype, staggered=True
                )
            elif (step.inputs[0], dot.inputs) not in self._factors:
                padded = dot.words(columns) * dot.depth
                factor = kernel.private(height, padded, dtype=dot.inputs, staggered=True)
                if padded > columns:
                    copies.clear(matrices.as_words(factor)[:, dot.words(columns) - 1 :])
                self._factors[step.inputs[0], dot.inputs] = factor
        self._own = [n for n, output in enumerate(whole.outputs) if output in (ELEMENTS, ROWS)]
        wanted = *(expression.results[n] for n in self._own), *(i for i, _ in self._factors)
        self._block = RowBlock(dataclasses.replace(expression, results=wanted), arrays, columns)

    def _factor(self, i: int) -> Ref:
        return self._factors[self._steps[i].inputs[0], self._products[i].dot.inputs]

    def _operand(self, step: Step, side: int) -> tuple[Ref, Operand]:
        number = self._steps[step.inputs[side]].detail
        return self._arrays[number], self._whole.expression.operands[number]

    def _rows_of(self, step: Step, side: int, first: Index, along_inner: bool) -> Matrix:
        array, operand = self._operand(step, side)
        return Matrix(lambda i: array.shift(operand.rows.at(first + i)), along_inner)

    def start_image(self, image: Index) -> None:
        _, pixels, columns = self._whole.shape
        for i, product in self._products.items():
            if (step := self._steps[i]).operation != COLUMN_PRODUCT:
                array, operand = self._operand(step, 1)
                right = array.shift(operand.rows.at(image * pixels))
                right = right.view([columns, step.detail], [operand.stride, operand.inner])
                product.pack(
                    Matrix.of(right.transpose(1, 0) if step.operation == ROW_PRODUCT else right)
                )

    def run(self, image: Index, part: Index, parts: int) -> None:
        (_, pixels, columns), height = self._whole.shape, self._height
        # The last block moves back to end at the edge.
        top = minimum(part * height, pixels - height)
        first, repeated = image * pixels + top, part * height - top
        for i, scores in self._matrices.items():
            step, product = self._steps[i], self._products[i]
            left = kernel.private(height, product.dot.words(step.detail))
            matrices.copy(
                left, self._rows_of(step, 0, first, True), step.detail, product.dot.inputs
            )
            product.multiply(left, functools.partial(_store, scores))
        self._evaluate(first)
        results = zip(
            self._whole.expression.results, self._whole.outputs, self._results, strict=True
        )
        products: list[Any] = [own for own in results if own[0] in self._products]
        for i, place, result in products:
            if (step := self._steps[i]).operation == ROW_PRODUCT:

                def store(
                    row: Index, column: Index, value: Value, at: Any = (result, place)
                ) -> None:
                    at[0].shift(at[1].rows.at(first + row)).shift(column).store(value)

                self._products[i].multiply(matrices.as_words(self._factor(i)), store)
        for i, place, result in products:
            if (step := self._steps[i]).operation == COLUMN_PRODUCT:
                matrix = result.shift(place.rows.at(image)).view(
                    [columns, step.detail], [place.stride, 1]
                )
                ends = (index(part).equals(0), index(part).equals(parts - 1)) if parts > 1 else ()
                left = self._transposed(i, first, repeated if pixels % height else 0)
                self._products[i].multiply(left, functools.partial(_store, matrix), *ends)

    def _evaluate(self, first: Index) -> None:
        block, columns, count = self._block, self._whole.shape[2], len(self._own)
        per_row = [i for i, n in enumerate(self._own) if self._whole.outputs[n] == ROWS]
        for start in loop(0, self._height, block.height):

            def emit(i: int, row: Index, column: Index, value: Value, start: Index = start) -> None:
                if i < count:
                    self._results[self._own[i]].reshape(-1, columns)[
                        first + start + row, column
                    ].store(value)
                else:
                    [*self._factors.values()][i - count][start + row, column].store(value)

            rows = minimum(self._height - start, block.height)
            given = {i: scores[start:] for i, scores in self._matrices.items()}
            block.run(first + start, rows, emit, per_row, given)
            for row in loop(rows) if per_row else ():
                for i in per_row:
                    self._results[self._own[i]][first + start + row].store(
                        block.value_of_row(i, row)
                    )

    def _transposed(self, i: int, first: Index, repeated: Index) -> Ref:
        """Packs the rows that a column product takes, and returns its left side in words.

        The rows that the previous block has added already count as zeros, on both sides.
        """
        step, product, columns = self._steps[i], self._products[i], self._whole.shape[2]
        factor, dot = self._factor(i), product.dot
        rows = kernel.private(self._height, dot.words(step.detail) * dot.depth, dtype=dot.weights)
        matrices.copy(
            matrices.as_words(rows), self._rows_of(step, 1, first, True), step.detail, dot.weights
        )
        for row in loop(repeated):
            copies.clear(rows[row])
            copies.clear(factor[row])
        product.pack(Matrix(rows.__getitem__, False))
        if dot.depth == 1:
            return factor.transpose(1, 0)
        words = kernel.private(dot.words(self._height), columns, staggered=True).transpose(1, 0)
        matrices.copy(words, Matrix(factor.__getitem__, False), self._height, dot.inputs)
        return words


def _store(matrix: Ref, row: Index, column: Index, value: Value) -> None:
    matrix[row].shift(column).store(value)
