"""One side of a product as it lies in memory, and its copy in the words that a dot reads."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp

from jaxkernels._src.native import copies, kernel, refs, shuffles, values
from jaxkernels._src.native.control import ceil_div, loop, overlapping, pieces
from jaxkernels._src.native.dot.instructions import depth_of
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.ir import F32
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Its *inner* axis is summed, and its *outer* axis stays. `line(i)` is a run of memory.

    That is outer row `i` if the lines run `along_inner`, and otherwise inner row `i`.
    """

    line: Callable[[Index], Ref]
    along_inner: bool

    @classmethod
    def of(cls, ref: Ref) -> "Matrix":
        """From an `(outer, inner)` view, of which one axis is a run of memory."""
        along_inner = ref.strides[1] == 1 and (ref.shape[1] > 1 or ref.strides[0] != 1)
        along_inner |= ref.strides[0] != 1 and ref.shape[1] == 1
        return cls((ref if along_inner else ref.transpose(1, 0)).__getitem__, along_inner)

    def starting(self, outer: Index, inner: Index) -> "Matrix":
        across, along = (outer, inner) if self.along_inner else (inner, outer)
        return Matrix(lambda i: self.line(across + i).shift(along), self.along_inner)


def as_words(ref: Ref) -> Ref:
    """A view whose last axis counts words. Its other strides must be whole words."""
    depth = depth_of(ref.dtype)
    shape = *ref.shape[:-1], ref.shape[-1] // depth
    strides = *(stride // depth for stride in ref.strides[:-1]), 1
    return ref.reinterpreted(jnp.float32).view(shape, strides)


def is_in_words(rows: Ref, dtype: str) -> bool:
    """Whether a dot that reads `dtype` can take contiguous `rows` as they are."""
    return rows.dtype == jnp.dtype(dtype) and rows.shape[-1] % depth_of(dtype) == 0


def _narrow(source: Ref, count: int, dtype: str) -> Value:
    """So many values, as memory of type `dtype` would hold them."""
    if source.dtype == jnp.dtype(dtype):
        return source.load_stored(count)
    return refs.as_stored(source.load(count), jnp.dtype(dtype))


def _words_along(source: Ref, count: int, dtype: str) -> Value:
    """The words of so many values of a line. Zeros fill up the last."""
    depth = depth_of(dtype)
    return _narrow(source, count, dtype).padded(ceil_div(count, depth) * depth).reinterpreted(F32)


def _words_across(
    matrix: Matrix, inner: Index, count: int, at: Index, lanes: int, dtype: str
) -> Value:
    """A word for each of so many `lanes`, from `count` lines. Zeros fill it up."""
    parts = [_narrow(matrix.line(inner + i).shift(at), lanes, dtype) for i in range(count)]
    parts += [values.constant(parts[0].element, 0, lanes)] * (depth_of(dtype) - count)
    return shuffles.interleave(parts).reinterpreted(F32)


def copy(destination: Ref, matrix: Matrix, inners: int, dtype: str) -> None:
    """Within a task, fills `(outer, words)` with so many values of `dtype` from each outer row.

    Either axis of `destination` may be its run of memory.
    """
    outers, depth, lanes = destination.shape[0], depth_of(dtype), kernel.target().lanes
    has_rows, width = destination.strides[1] == 1, min(outers, lanes)
    has_rows &= matrix.along_inner or destination.strides[0] != 1
    if matrix.along_inner and has_rows:
        for i in loop(outers):
            for k, count in pieces(inners, lanes * depth, unroll=4):
                words = _words_along(matrix.line(i).shift(k), count, dtype)
                destination[i, k // depth].store(words)
    elif matrix.along_inner:
        for first in overlapping(outers, width):
            lines = [matrix.line(first + i) for i in range(width)]
            for k, count in pieces(inners, min(lanes, 8) * depth):
                square = [_words_along(line.shift(k), count, dtype) for line in lines]
                for j, words in enumerate(_transposed(square)):
                    destination[first:, k // depth :][0, j].store(words)
    elif not has_rows:
        for k, count in pieces(inners, depth):
            for first in overlapping(outers, width, unroll=4):
                words = _words_across(matrix, k, count, first, width, dtype)
                destination[first, k // depth].store(words)
    else:
        columns = kernel.private(ceil_div(inners, depth), outers).transpose(1, 0)
        copy(columns, matrix, inners, dtype)
        copies.copy_block(destination, columns)


def copy_rows(destination: Ref, rows: Ref, first: Index, last: Index, dtype: str) -> None:
    """`copy`, for a range of `rows` that is known only when the kernel runs."""
    for i in loop(first, last):
        copy(destination[i:][:1], Matrix(rows[i:].__getitem__, True), rows.shape[1], dtype)


def _transposed(rows: list[Value]) -> list[Value]:
    """The columns. Squares of eight lie side by side, which takes the fewest shuffles."""
    size = rows[0].width
    if size < 8 or len(rows) % size:
        return shuffles.transpose(rows)
    return shuffles.transpose_runs([shuffles.concatenate(rows[i::size]) for i in range(size)])


def image_for(tile: Tile, x: Ref) -> Ref:
    """The row-major image that `tile` reads. Stages copy it, if need be.

    For a tile along the outputs, its channels count words, and each group starts a new one.
    """
    groups, dtype, depth = tile.groups, tile.dot.inputs, tile.dot.depth
    if depth == 1:
        return copies.contiguous(x, widen=tile.along is Lanes.OUTPUTS or x.dtype.itemsize == 1)
    x = copies.contiguous(x)
    rows = x.reshape(-1, x.shape[-1] // groups)
    if is_in_words(rows, dtype):
        return as_words(x)
    count, inputs = rows.shape
    words = kernel.shared(count, tile.dot.words(inputs))
    for first, last in kernel.parallel_ranges(count, copies.TASK_ELEMENTS // inputs):
        copy_rows(words, rows, first, last, dtype)
    return words.reshape(*x.shape[:-1], -1)
