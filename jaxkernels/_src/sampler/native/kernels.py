"""Weighted sums of samples, and their gradients.

Images are `(N, groups, pixels, C)` and results `(N, groups, queries, C)`, with any strides. Many
channels are read as vectors, one sample at a time. Few are gathered, a vector of samples at a time.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, even_size, loop, overlapping
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma, minimum, unravel
from jaxkernels._src.sampler.native import corners, gather, owners
from jaxkernels._src.sampler.native.stencils import Stencil, weighted_sum

# The corners of a block of queries, and the values of its results, stay in L1.
_BLOCK_CORNERS, _BLOCK_VALUES = 1024, 4096
# Up to this many planes are gathered from, however many samples there are.
_FEW_PLANES = 4

# Takes the gradients of a stencil's positions and of its scale, and stores those of the arguments.
StoreGradients = Callable[[Sequence[Value], Value], None]


@dataclasses.dataclass(frozen=True)
class Points:
    """Where an operator samples. Each query is the sum of `samples` samples.

    `locate(image, group, query, sample, width)` describes `width` samples of one query from there,
    or, if a query has one sample and an image one group, `width` queries.
    """

    samples: int
    corners: int
    locate: Callable[[Index, Index, Index, Index, int], tuple[Stencil, StoreGradients]]


@dataclasses.dataclass(frozen=True)
class _Block:
    """`size` consecutive queries of one group of one image."""

    points: Points
    groups: int
    image: Index
    group: Index
    first: Index
    size: int

    def stencils(self) -> Iterator[tuple[Index, Stencil, StoreGradients]]:
        """Vectors of samples, each with the number of its first within the block."""
        samples, lanes = self.points.samples, kernel.target().lanes
        along_queries = samples == self.groups == 1
        width = min(lanes, self.size if along_queries else samples)
        for query in overlapping(self.size, width if along_queries else 1):
            for sample in overlapping(samples, min(width, samples)):
                at = self.image, self.group, self.first + query, sample
                yield query * samples + sample, *self.points.locate(*at, width)

    def table(self, pitch: int) -> corners.Table:
        table = corners.Table(self.size * self.points.samples, self.points.corners, pitch)
        for first, stencil, _ in self.stencils():
            table.store(first, stencil)
        return table

    def rows(self, array: Ref) -> Ref:
        """This block's `(size, C)` of a result."""
        return array[self.image, self.group, self.first :][: self.size]


def _block_size(points: Points, queries: int, channels: int) -> int:
    lanes = kernel.target().lanes if points.samples == 1 else 1
    most = min(_BLOCK_CORNERS // (points.samples * points.corners), _BLOCK_VALUES // channels)
    return min(even_size(queries, most, lanes), queries)


def _blocks(points: Points, result: Ref) -> Iterator[_Block]:
    """A stage over all queries. An image's last block overlaps the one before it."""
    batch, groups, queries, channels = result.shape
    size = _block_size(points, queries, channels)
    counts = [batch, ceil_div(queries, size), groups]
    least = copies.TASK_ELEMENTS // (size * points.samples * points.corners * channels)
    for first, last in kernel.parallel_ranges(math.prod(counts), least):
        for step in loop(first, last):
            image, number, group = unravel(step, counts)
            yield _Block(points, groups, image, group, minimum(number * size, queries - size), size)


def _gathers(points: Points, x: Ref, result: Ref) -> bool:
    _, groups, pixels, channels = x.shape
    if points.samples > 1 or groups > 1 or (channels > 1 and result.strides[2] > 1):
        return False
    # Moving the channels last takes time that grows with the image.
    return channels <= _FEW_PLANES or result.shape[2] * points.corners < pixels


def sample(points: Points, x: Ref, y: Ref) -> None:
    channels, samples = x.shape[-1], points.samples
    if _gathers(points, x, y):
        for block in _blocks(points, y):
            for i, stencil, _ in block.stencils():
                weights = [corner.weight for corner in stencil.corners()]
                for c in loop(channels):
                    pixels = gather.corners(x[block.image, 0, :, c], stencil)
                    block.rows(y)[i, c].store(weighted_sum(pixels, weights))
        return
    x, zeros = x if copies.has_rows(x) else copies.contiguous(x), corners.zero_row(x)
    width = kernel.vector_width(channels, registers=4 if samples > 1 else 1)
    for block in _blocks(points, y):
        table, image = block.table(x.strides[2]), x[block.image, block.group]
        with copies.written_in_rows(block.rows(y)) as rows:
            for i in loop(block.size):
                first = table.sample(i * samples, image, zeros)
                for c in overlapping(channels, width, unroll=4 if points.corners <= 8 else 1):
                    total = Variable(first.read(c, width))
                    for s in loop(1, samples):
                        total.value += table.sample(i * samples + s, image, zeros).read(c, width)
                    rows[i, c].store(total.value)


def image_gradient(points: Points, g: Ref, gradient: Ref) -> None:
    _, groups, queries, _ = g.shape
    for share in owners.shares(gradient, queries, queries * points.samples * points.corners):
        channels = share.sums.shape[1]
        size, unread = _block_size(points, queries, channels), kernel.private(channels)
        copies.clear(unread)
        for start in loop(share.start, share.stop, size):
            first = minimum(start, queries - size)
            block = _Block(points, groups, share.image, share.group, first, size)
            table = block.table(share.sums.strides[0])
            rows = copies.in_rows(block.rows(g)[:, share.first_channel :][:, :channels])
            for i in loop(start - first, minimum(share.stop - first, size)):
                for s in loop(points.samples):
                    table.sample(i * points.samples + s, share.sums, unread).add(rows[i], channels)


def point_gradients(points: Points, x: Ref, g: Ref) -> None:
    channels, samples = x.shape[-1], points.samples
    if _gathers(points, x, g):
        for block in _blocks(points, g):
            for i, stencil, store in block.stencils():
                dots = [Variable(values.zeros(stencil.width)) for _ in range(points.corners)]
                for c in loop(channels):
                    part = block.rows(g)[i, c].load(stencil.width)
                    pixels = gather.corners(x[block.image, 0, :, c], stencil)
                    for dot, pixel in zip(dots, pixels, strict=True):
                        dot.value = fma(pixel, part, dot.value)
                store(*stencil.gradients([dot.value for dot in dots]))
        return
    x, zeros = x if copies.has_rows(x) else copies.contiguous(x), corners.zero_row(x)
    for block in _blocks(points, g):
        table, image = block.table(x.strides[2]), x[block.image, block.group]
        rows = copies.in_rows(block.rows(g))
        for i in loop(block.size):
            for s in loop(samples):
                at = i * samples + s
                table.keep_dots(at, table.sample(at, image, zeros).dots(rows[i], channels))
        for first, stencil, store in block.stencils():
            store(*stencil.gradients(table.dots(first, stencil.width)))


def as_images(array: Ref, channels_first: bool) -> Ref:
    """`(N, 1, pixels, C)`, of an array in either data format."""
    if channels_first:
        return array.reshape(array.shape[0], 1, array.shape[1], -1).transpose(0, 1, 3, 2)
    return array.reshape(array.shape[0], 1, -1, array.shape[-1])
