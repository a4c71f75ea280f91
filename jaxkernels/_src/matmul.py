"""The kernel of a matrix product, of any batch and strides.

A task takes a block of rows and some panels of columns. It copies what it needs of either side into
its own cache as it goes, so that no array is first rearranged as a whole.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax.numpy as jnp

from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.output import Output
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, either, even_size, loop, when
from jaxkernels._src.native.dot import blocks, matrices, tiles
from jaxkernels._src.native.dot.instructions import Dot
from jaxkernels._src.native.dot.matrices import Matrix
from jaxkernels._src.native.dot.tiles import Tile
from jaxkernels._src.native.refs import CACHE_LINE, Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, index, minimum, unravel, where

# The words of a chunk of a panel, and those of a block of rows or of its sums, that stay in L2.
_PANEL_WORDS, _BLOCK_WORDS = 24 << 10, 80 << 10
_BLOCK_ROWS = 256
# Beside the products with so many columns, computing a row costs little.
_AMPLE_COLUMNS = 512
# Fewer multiplications are not worth another thread's while.
_TASK_PRODUCTS = 1 << 18
# Panels of fewer words in all stay in the cache, and need no prefetching.
_FEW_WEIGHTS = 1 << 15


class Side(NamedTuple):
    """Where the elements of an operand lie. The `outer` or the `inner` ones are a run of memory."""

    batch: View
    outer: View
    inner: View

    @classmethod
    def of_rows(cls, rows: int, columns: int) -> "Side":
        return cls(View((), ()), View.along([(rows, columns)]).merged, View.whole([columns]).merged)

    @property
    def along_inner(self) -> bool:
        return self.inner.is_whole and (self.inner.size > 1 or not self.outer.is_whole)

    @property
    def whole(self) -> View:
        return View.along([axis for part in self for axis in part.axes], self.batch.offset)

    @property
    def has_runs(self) -> bool:
        return self.inner.is_whole or (self.outer.is_whole and self.outer.size > 1)

    @property
    def is_flat(self) -> bool:
        """Whether two strides describe the first matrix, as packing needs."""
        return len(self.lines.shape) < 2 and not self.batch.offset

    @property
    def lines(self) -> View:
        return self.outer if self.along_inner else self.inner

    def matrix(self, array: Ref, batch: Index) -> Matrix:
        first = array.shift(self.batch.at(batch))
        return Matrix(lambda i: first.shift(self.lines.at(i)), self.along_inner)


@dataclasses.dataclass(frozen=True)
class Plan:
    name = "matrix product"
    left: Side
    right: Side
    tile: Tile
    # A task's rows and panels, and the words that it sums at one go.
    rows: int
    panels: int
    words: int

    @property
    def tasks(self) -> list[int]:
        blocks = ceil_div(self.left.outer.size, self.rows)
        return [self.left.batch.size, blocks, ceil_div(self.tile.panels, self.panels)]


@functools.lru_cache(maxsize=256)
def plan(left: Side, right: Side, dot: Dot, target: Target, is_packed: bool) -> Plan:
    batch, count, depth, columns = (view.size for view in (*left, right.outer))
    tile = tiles.for_matrices(target, count, dot.words(depth), columns, dot)
    words = min(even_size(tile.inputs, _PANEL_WORDS // tile.width, 16), tile.inputs)
    most_rows = min(_BLOCK_WORDS // words, _BLOCK_ROWS)
    if is_packed:
        # Then more rows gain little, and these leave room for an input's whole rows.
        whole_rows = 2 * _BLOCK_WORDS // tile.inputs - tile.rows
        most_rows = min(most_rows, max(whole_rows, _BLOCK_ROWS // 3))
    wanted = min(kernel.enough_tasks(target), batch * count * depth * columns // _TASK_PRODUCTS)

    def options() -> Iterator[Plan]:
        fewest = ceil_div(count, most_rows)
        doubled = (fewest << i for i in range(6))
        for parts in sorted({*range(fewest, fewest + target.threads + 1), *doubled}):
            rows = min(even_size(count, ceil_div(count, parts), tile.rows), count)
            most = tile.panels if words == tile.inputs else _BLOCK_WORDS // (rows * tile.span)
            most = max(most, 1)
            for splits in range(1, min(tile.panels, 2 * wanted + 1 + tile.panels // most) + 1):
                if (panels := ceil_div(tile.panels, splits)) <= most:
                    yield Plan(left, right, tile, rows, panels, words)

    def cycles(p: Plan) -> float:
        """For each word: a task's products, and its reading of both sides from beyond its cache."""
        vectors, tasks = p.panels * len(tile.starts), math.prod(p.tasks)
        height = ceil_div(p.rows, tile.rows) * tile.rows
        task = vectors * (height / 2 + 2) + 3 * p.rows / target.lanes
        rounds = ceil_div(tasks, target.threads) + kernel.STRAGGLING * (wanted > 1)
        return (task + 300 / tile.inputs) * rounds

    return min(options(), key=cycles)


def gains_from_staging(p: Plan) -> bool:
    """Whether a block's whole rows stay in the cache, and few tasks compute the same ones."""
    fits = p.rows * p.tile.inputs <= 2 * _BLOCK_WORDS
    return fits and (p.tasks[2] == 1 or p.panels * p.tile.width >= _AMPLE_COLUMNS)


def _copy_chunk(p: Plan, destination: Ref, matrix: Matrix, first: Index, dtype: str) -> None:
    """Fills `(outer, words)` with the chunk from the word `first` on. The last may be shorter."""
    depth, size = p.tile.dot.depth, p.left.inner.size
    whole, rest = divmod(size, p.words * depth)
    for is_whole in either(index(first) < whole * p.words if whole and rest else not rest):
        count = p.words * depth if is_whole else rest
        own = destination[:, : ceil_div(count, depth)]
        matrices.copy(own, matrix.starting(0, first * depth), count, dtype)


def _left(p: Plan, x: Input, batch: Index, first: Index) -> Callable[[Index], blocks.Rows]:
    """For a task's block, a function that gives its rows from some word on."""
    side, dot, size = p.left, p.tile.dot, p.left.inner.size
    if x.expression:
        staged = kernel.private(p.rows, p.tile.inputs * dot.depth, dtype=dot.inputs, staggered=True)
        if size % dot.depth:
            copies.clear(matrices.as_words(staged)[:, p.tile.inputs - 1 :])
        x.stager(size)(batch * side.outer.size + first, p.rows, staged.__getitem__)
        return lambda k: blocks.Rows.of(matrices.as_words(staged)[:, k:])
    matrix = side.matrix(x.array, batch).starting(first, 0)
    steps = [*side.batch.strides, *side.outer.strides, side.batch.offset, size]
    is_in_words = not any(step % dot.depth for step in steps)
    if side.along_inner and is_in_words and x.array.dtype == jnp.dtype(dot.inputs):
        pitch = sum(side.outer.strides) // dot.depth if len(side.outer.shape) < 2 else None
        return lambda k: blocks.Rows(
            lambda m: matrix.line(m).reinterpreted(jnp.float32).shift(k), 1, pitch
        )
    if side.along_inner:
        block = kernel.private(p.rows, p.words, staggered=True)
    else:
        block = kernel.private(p.words, p.rows, staggered=True).transpose(1, 0)

    def copied(k: Index) -> blocks.Rows:
        _copy_chunk(p, block, matrix, k, dot.inputs)
        return blocks.Rows.of(block)

    return copied


def write(p: Plan, x: Input, weight: Ref, is_packed: bool, output: Output) -> None:
    """Packed weights are `(panels, words, width)`. The results are `(batch, rows, columns)`."""
    tile, count = p.tile, p.left.outer.size
    y, row_tiles = output.places.reshape(-1, count, tile.outputs), ceil_div(p.rows, tile.rows)
    shape = tile.panels, tile.inputs, tile.width
    packed = weight.view(shape, [tile.inputs * tile.width, tile.width, 1])
    for task in kernel.parallel(math.prod(p.tasks)):
        batch, block, split = unravel(task, p.tasks)
        top = minimum(block * p.rows, count - p.rows)
        first, last = split * p.panels, minimum((split + 1) * p.panels, tile.panels)
        rows_from, right = _left(p, x, batch, top), p.right.matrix(weight, batch)
        is_chunked = p.words < tile.inputs
        partial = kernel.private(
            p.panels * is_chunked, row_tiles, tile.rows, tile.span, dtype=tile.dot.sums
        )
        copy = kernel.private(0 if is_packed else p.words, tile.width)
        for k in loop(0, tile.inputs, p.words):
            rows = rows_from(k)
            words = minimum(tile.inputs - k, p.words) if tile.inputs % p.words else p.words
            is_first = not is_chunked or index(k).equals(0)
            is_last = not is_chunked or index(k + words).equals(tile.inputs)
            for panel, own, skipped in blocks.panels(tile, first, last):
                column = tile.place(panel)[1] + skipped
                if is_packed:
                    weights = packed[panel, k:, skipped:]
                else:
                    weights = copy[:, : own.width]
                    columns = right.starting(column, 0)
                    _copy_chunk(p, weights.transpose(1, 0), columns, k, tile.dot.weights)
                upcoming = _next_chunk(p, panel, k, words, first, last)
                fetch = _prefetcher(p, packed if is_packed else right, weight, *upcoming)
                for number, row, sums in blocks.multiply(own, rows, p.rows, weights, words, fetch):
                    locate = tiles.rows_at(y[batch, top + row :, column], column)
                    if output.tensors:
                        with when(is_last):
                            for m in range(tile.rows):
                                output.prefetch_tensors(locate(m + tile.rows)[0], own.width)
                    for totals in sums.carry(partial[panel - first, number], is_first, is_last):
                        output.store_tile(totals, own.starts, locate)


def _next_chunk(
    p: Plan, panel: Index, word: Index, words: Index, first: Index, last: Index
) -> tuple[Index, Index]:
    """The panel and the word that a task with the panels `first` to `last`, or the next, needs."""
    if p.words >= p.tile.inputs:
        return panel + 1, 0
    ends_panels = index(panel + 1).equals(last)
    starts_over = ends_panels & ~index(word + words).equals(p.tile.inputs)
    next_word = where(starts_over, word + words, where(ends_panels, 0, word))
    return where(starts_over, first, panel + 1), next_word


def _prefetcher(
    p: Plan, right: Ref | Matrix, weight: Ref, panel: Index, word: Index
) -> Callable[[Index, Index, int], None] | None:
    """Lets the register tiles of one chunk share out the fetching of that of `panel` and `word`."""
    tile, line = p.tile, CACHE_LINE // weight.dtype.itemsize
    if p.right.outer.size * tile.inputs <= _FEW_WEIGHTS and p.left.batch.size == 1:
        return None
    if isinstance(right, Ref):
        runs, length = 1, p.words * tile.width
        source = Matrix(lambda _: right[panel, word], True)
    else:
        source = right.starting(panel * tile.width, word * tile.dot.depth)
        runs, length = (tile.width, p.words * tile.dot.depth)[:: 1 if right.along_inner else -1]
    lines, row_tiles = ceil_div(length, line), ceil_div(p.rows, tile.rows)

    def fetch(number: Index, k: Index, step: int) -> None:
        share = ceil_div(runs * lines * step, row_tiles * p.words)
        share = 1 << (share - 1).bit_length()
        at = minimum((number * p.words + k) // step * share, max(runs * lines - share, 0))
        together = math.gcd(share, lines) if runs > 1 else share
        for i in range(0, share, together):
            run, place = unravel(at + i, [runs, lines]) if runs > 1 else (0, at)
            source.line(run).shift(place * line).prefetch(together * line, level=2)

    return fetch
