"""A sweep with matrix products among its steps and its results, such as attention.

For a block of rows it computes the products that are steps, then the expression, and then the
products that take its values. So nothing as large as the scores ever leaves the cache. The
expression is the program's own: nothing here knows what a softmax or a mask is.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxkernels._src.expr.expression import COLUMN_PRODUCT, PRODUCTS, ROW_PRODUCT, Operand, Step
from jaxkernels._src.expr.rows import RowBlock, Store, into, moved_down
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
            if output in (ELEMENTS, ROWS):
                size = pixels * columns if output == ELEMENTS else pixels
            else:
                size = step.detail * (pixels if step.operation == ROW_PRODUCT else columns)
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
        self._tile = tile
        self._words = min(even_size(tile.inputs, _PANEL_WORDS // tile.width, 4), tile.inputs)
        self._panels = kernel.private(tile.panels, tile.inputs, tile.width)

    def pack(self, right: Matrix) -> None:
        for panel in loop(self._tile.panels):
            own = right.starting(self._tile.place(panel)[1], 0)
            matrices.copy(self._panels[panel].transpose(1, 0), own, self._depth, self.dot.weights)

    def multiply(
        self, left: Ref, store: Store, is_first: Value | bool = True, is_last: Value | bool = True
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
                column, weights = tile.place(panel)[1] + skipped, self._panels[panel, k:, skipped:]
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
        self._scores: dict[int, Ref] = {}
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
                self._scores[i] = kernel.private(height, columns, dtype=step.dtype, staggered=True)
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

    def _copy_rows(self, words: Ref, step: Step, side: int, first: Index, dtype: str) -> None:
        """Fills `words` with the rows of one side of a product, from `first` on."""
        array, operand = self._operand(step, side)
        rows = Matrix(lambda i: operand.row(array, first + i), True)
        matrices.copy(words, rows, step.detail, dtype)

    def start_image(self, image: Index) -> None:
        _, pixels, columns = self._whole.shape
        for i, product in self._products.items():
            if (step := self._steps[i]).operation != COLUMN_PRODUCT:
                array, operand = self._operand(step, 1)
                right = operand.row(array, image * pixels)
                right = right.view([columns, step.detail], [operand.stride, operand.inner])
                is_turned = step.operation == ROW_PRODUCT
                product.pack(Matrix.of(right.transpose(1, 0) if is_turned else right))

    def run(self, image: Index, part: Index, parts: int) -> None:
        (_, pixels, columns), height = self._whole.shape, self._height
        # The last block moves back to end at the edge.
        top = minimum(part * height, pixels - height)
        first, repeated = image * pixels + top, part * height - top
        for i, scores in self._scores.items():
            step, product = self._steps[i], self._products[i]
            left = kernel.private(height, product.dot.words(step.detail))
            self._copy_rows(left, step, 0, first, product.dot.inputs)
            product.multiply(left, into(scores.__getitem__))
        self._evaluate(first)
        for i, place, result in self._results_of(ROW_PRODUCT):
            store = moved_down(into(functools.partial(place.row, result)), first)
            self._products[i].multiply(matrices.as_words(self._factor(i)), store)
        # These come last, since they clear rows of their factors.
        for i, place, result in self._results_of(COLUMN_PRODUCT):
            shape = columns, self._steps[i].detail
            matrix = place.row(result, image).view(shape, [place.stride, 1])
            ends = (index(part).equals(0), index(part).equals(parts - 1)) if parts > 1 else ()
            left = self._transposed(i, first, repeated if pixels % height else 0)
            self._products[i].multiply(left, into(matrix.__getitem__), *ends)

    def _results_of(self, operation: str) -> list[tuple[int, Any, Ref]]:
        """The step, the output and the array of each such product."""
        every = zip(self._whole.expression.results, self._whole.outputs, self._results, strict=True)
        return [own for own in every if self._steps[own[0]].operation == operation]

    def _evaluate(self, first: Index) -> None:
        images, pixels, _ = self._whole.shape
        stored = [self._results[n].reshape(images * pixels, -1)[first:] for n in self._own]
        stores = [into(matrix.__getitem__) for matrix in (*stored, *self._factors.values())]
        per_row = [i for i, n in enumerate(self._own) if self._whole.outputs[n] == ROWS]
        self._block.run(first, self._height, stores, per_row, self._scores)

    def _transposed(self, i: int, first: Index, repeated: Index) -> Ref:
        """Packs the rows that a column product takes, and returns its left side in words.

        The rows that the previous block has added already count as zeros, on both sides.
        """
        step, product, columns = self._steps[i], self._products[i], self._whole.shape[2]
        factor, dot = self._factor(i), product.dot
        rows = kernel.private(self._height, dot.words(step.detail) * dot.depth, dtype=dot.weights)
        self._copy_rows(matrices.as_words(rows), step, 1, first, dot.weights)
        for row in loop(repeated):
            copies.clear(rows[row])
            copies.clear(factor[row])
        product.pack(Matrix(rows.__getitem__, False))
        if dot.depth == 1:
            return factor.transpose(1, 0)
        words = kernel.private(dot.words(self._height), columns, staggered=True).transpose(1, 0)
        matrices.copy(words, Matrix(factor.__getitem__, False), self._height, dot.inputs)
        return words
