"""Copies, conversions, transposes and sums: of whole arrays as stages, and of blocks in a task."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping, pieces
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, minimum

# A task that moves fewer elements is not worth another thread's while.
TASK_ELEMENTS = 1 << 14
# The length of a run that one step copies, and the side of a box that it transposes.
_RUN, _BOX = 512, 128


class _Axis(NamedTuple):
    size: int
    source: int  # strides
    destination: int


def _merged_axes(destination: Ref, source: Ref) -> list[_Axis]:
    """In the source's memory order, with neighbours joined where both arrays allow it."""
    axes = map(_Axis, source.shape, source.strides, destination.strides)
    merged: list[_Axis] = []
    for axis in sorted((a for a in axes if a.size > 1), key=lambda a: -a.source):
        if merged and merged[-1][1:] == (axis.size * axis.source, axis.size * axis.destination):
            axis = axis._replace(size=merged.pop().size * axis.size)
        merged.append(axis)
    return merged


class _Copy:
    """A copy between two views of one shape, in steps: a run of memory, or a box to transpose."""

    def __init__(self, destination: Ref, source: Ref) -> None:
        assert destination.shape == source.shape
        axes, single = _merged_axes(destination, source), _Axis(1, 1, 1)
        self._destination, self._source, self._axes = destination, source, axes or [single]
        self._written = next((axis for axis in axes if axis.destination == 1), single)
        self._read = next((axis for axis in axes if axis.source == 1), single)
        run = _RUN if self._read == self._written else _BOX
        self._box = {axis: min(axis.size, run) for axis in (self._read, self._written)}
        self._counts = [ceil_div(axis.size, self._box.get(axis, 1)) for axis in self._axes]
        self.steps, self.step_size = math.prod(self._counts), math.prod(self._box.values())

    def take(self, step: Index) -> None:
        to, origin, box = self._destination, self._source, self._box
        read, written = self._read, self._written
        for axis, place in zip(self._axes, values.unravel(step, self._counts), strict=True):
            start = minimum(place * box[axis], axis.size - box[axis]) if axis in box else place
            to, origin = to.shift(start * axis.destination), origin.shift(start * axis.source)
        if read == written:
            lanes = min(kernel.target().lanes, box[read])
            for i in overlapping(box[read], lanes, unroll=4):
                to.shift(i).store(origin.shift(i).load(lanes))
        else:
            _transpose(
                to.view([box[read], box[written]], [read.destination, 1]),
                origin.view([box[written], box[read]], [written.source, 1]),
            )


def copy(destination: Ref, source: Ref) -> None:
    """A stage that copies between two views of one shape, of any strides and float types."""
    whole = _Copy(destination, source)
    for first, last in kernel.parallel_ranges(whole.steps, TASK_ELEMENTS // whole.step_size):
        for step in loop(first, last):
            whole.take(step)


def copy_in_task(destination: Ref, source: Ref) -> None:
    """As `copy`, by the running task alone."""
    whole = _Copy(destination, source)
    for step in loop(whole.steps):
        whole.take(step)


def _transpose(destination: Ref, source: Ref) -> None:
    height, width = (min(size, kernel.target().lanes, 8) for size in source.shape)

    def square(i: Index, j: Index) -> None:
        rows = [source[i:, j][k].load(width) for k in range(height)]
        for k, column in enumerate(shuffles.transpose(rows)):
            destination[j:, i][k].store(column)
            # So many rows at once are more than the processor's own prefetcher follows.
            destination[j:, i][k].shift(4 * height).prefetch()

    # Rows that lie far apart may share a cache set, so each is followed to its end at once.
    if source.strides[0] > destination.strides[0]:
        for i in overlapping(source.shape[0], height):
            for j in overlapping(source.shape[1], width):
                square(i, j)
    else:
        for j in overlapping(source.shape[1], width):
            for i in overlapping(source.shape[0], height):
                square(i, j)


def contiguous(source: Ref, *, widen: bool = False) -> Ref:
    """`source` in row-major order, and with `widen` in float32. It is copied only if need be."""
    if source.is_contiguous and not (widen and source.dtype != np.float32):
        return source.reshape(*source.shape)
    result = kernel.shared(*source.shape, dtype=np.float32 if widen else source.dtype)
    copy(result, source)
    return result


@contextlib.contextmanager
def written_contiguously(destination: Ref) -> Iterator[Ref]:
    """A row-major array for the stages inside to fill, which then becomes `destination`."""
    if destination.is_contiguous:
        yield destination.reshape(*destination.shape)
    else:
        staged = kernel.shared(*destination.shape, dtype=destination.dtype)
        yield staged
        copy(destination, staged)


@contextlib.contextmanager
def summed(destination: Ref, parts: int, *, widen: bool = False) -> Iterator[Ref]:
    """`parts` arrays for the stages inside to fill, which are then added, always in one order."""
    if parts == 1 and not (widen and destination.dtype != np.float32):
        yield destination.view([1, *destination.shape], [destination.size, *destination.strides])
        return
    partial = kernel.shared(parts, *destination.shape)
    yield partial
    with written_contiguously(destination) as total:
        _add_up(total, partial.reshape(parts, -1))


def _add_up(destination: Ref, terms: Ref) -> None:
    parts, size = terms.shape
    width = min(size, 4 * kernel.target().lanes)
    for first, last in kernel.parallel_ranges(ceil_div(size, width), TASK_ELEMENTS // width):
        for step in loop(first, last):
            at = minimum(step * width, size - width)
            total = Variable(terms[0, at].load(width))
            for part in loop(1, parts):
                total.value += terms[part, at].load(width)
            destination.shift(at).store(total.value)


def has_rows(ref: Ref) -> bool:
    """Whether the last axis is a run of memory."""
    return ref.shape[-1] == 1 or ref.strides[-1] == 1


def _rows(*refs: Ref) -> Iterator[list[Ref]]:
    """Corresponding runs of memory of contiguous views, or of matrices that have rows."""
    if all(ref.is_contiguous for ref in refs):
        yield [ref.reshape(-1) for ref in refs]
    else:
        for i in loop(refs[0].shape[0]):
            yield [ref[i] for ref in refs]


def clear(ref: Ref) -> None:
    """Within a task, sets a contiguous view, or a matrix that has rows, to zero."""
    for (row,) in _rows(ref):
        for start, width in pieces(row.size, kernel.target().lanes, unroll=4):
            row.shift(start).store(values.zeros(width))


def clear_in_stage(ref: Ref) -> None:
    """A stage that sets a vector of any length to zero."""
    width = kernel.vector_width(ref.size)
    for first, last in kernel.parallel_ranges(ref.size // width, TASK_ELEMENTS // width):
        for i in loop(first, last):
            ref[i * width].store(values.zeros(width))
    for _ in kernel.parallel(1) if ref.size % width else ():
        clear(ref[ref.size - width :])


def copy_block(destination: Ref, source: Ref) -> None:
    """Within a task, copies between two matrices, of which at least one has rows."""
    if not has_rows(destination):
        _transpose(destination.transpose(1, 0), source)
    elif not has_rows(source):
        _transpose(destination, source.transpose(1, 0))
    else:
        for to, origin in _rows(destination, source):
            width = kernel.vector_width(to.size)
            for i in overlapping(to.size, width, unroll=4):
                to.shift(i).store(origin.shift(i).load(width))


def in_rows(source: Ref) -> Ref:
    """Within a task, the matrix `source`, or a private copy if it has no rows."""
    if has_rows(source):
        return source
    rows = kernel.private(*source.shape)
    copy_block(rows, source)
    return rows


@contextlib.contextmanager
def written_in_rows(destination: Ref) -> Iterator[Ref]:
    """Within a task, a matrix with rows to fill, which then becomes `destination`."""
    if has_rows(destination):
        yield destination
    else:
        rows = kernel.private(*destination.shape)
        yield rows
        copy_block(destination, rows)
