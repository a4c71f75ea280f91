"""RoI align's average on native kernels, from one image or from a pyramid.

A bin's samples form a grid, so its weights are a product of one list of taps for each axis.
Neighbouring samples share their taps, and a bin reads each of its pixels once.

The arguments are each level's images, the boxes, and each box's source: its level times the batch
size plus its image, or else `PADDING` or `INVALID`.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkernels._src.native import copies, kernel, values
from jaxkernels._src.native.control import Variable, loop, overlapping, pieces, when
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma, maximum, minimum, where, within
from jaxkernels._src.ops.roi_align.spec import HUGE, INVALID, SPARE_SAMPLES, RoiSpec
from jaxkernels._src.sampler.native import kernels, owners

# About the pixels that a bin reads, and the most that adaptive bins share with their neighbours.
_TAPS_OF_A_BIN, _SHARED_TAPS = 12, 16


class _Axis:
    """For each bin of one box, the cells that it reads along one axis, and their weights."""

    def __init__(self, spec: RoiSpec, axis: int, box: Ref, valid: Value) -> None:
        self._spec, self._size, bins = spec, spec.sizes[axis], spec.outs[axis]
        ratio = spec.sampling_ratio
        self._capacity = 2 * ratio * bins if ratio else self._size + _SHARED_TAPS * bins
        # Two unused entries come first, so that every tap has two before it to compare with.
        self._cells = kernel.private(self._capacity + 2, dtype=np.int32)
        self._weights = kernel.private(self._capacity + 2)
        self._starts = kernel.private(bins + 1, dtype=np.int32)
        self._end = Variable(2)

        # Rounding decides whether a sample on the cut-off counts, so each step is torchvision's.
        low, high = (
            where(valid, box[i].load() * spec.spatial_scale, 0.0) - 0.5 * spec.aligned
            for i in (1 - axis, 3 - axis)
        )
        length = high - low if spec.aligned else maximum(high - low, 1.0)
        count = ratio or (maximum(length.ceil().to_int(), 0) + (bins - 1)) // bins
        count, extent = where(valid, count, 0), length / float(bins)
        self._starts[0].store(self._end.value)
        for number in loop(bins):
            start = low + values.index(number).to_float() * extent
            self._add_bin(start, extent, count, self._end.value)
            self._starts[number + 1].store(self._end.value)

    def _add_bin(self, start: Value, extent: Value, count: Value, first_tap: Value) -> None:
        total, skipped, visited = count.to_float(), values.zeros(1), count
        if self._spec.sampling_ratio is None:
            # Many samples lie about a pixel apart, so few of them can fall within the image.
            visited = minimum(count, self._size + SPARE_SAMPLES)
            before = ((-1.0 - start) * total / maximum(extent, 1.0)).floor() - 1.0
            skipped = minimum(maximum(before, 0.0), total - visited.to_float())
        for i in loop(visited):
            position = start + (values.index(i).to_float() + skipped + 0.5) * extent / total
            with when((position >= -1.0) & (position <= float(self._size))):
                position = minimum(maximum(position, 0.0), self._size - 1.0)
                cell, fraction = position.floor().to_int(), position - position.floor()
                self._add_tap(cell, (1.0 - fraction) / total, first_tap)
                self._add_tap(minimum(cell + 1, self._size - 1), fraction / total, first_tap)

    def _add_tap(self, cell: Value, weight: Value, first_tap: Value) -> None:
        end = self._end.value
        place = minimum(end, self._capacity + 1)
        for earlier in (end - 1, end - 2):
            same = (earlier >= first_tap) & self._cells[earlier].load().equals(cell)
            place = where(same, earlier, place)
        self._cells[place].store(cell)
        self._weights[place].store(where(place < end, self._weights[place].load(), 0.0) + weight)
        self._end.value = maximum(end, place + 1)

    def taps(self, number: Index) -> Iterator[tuple[Value, Value]]:
        for tap in loop(self._starts[number].load(), self._starts[number + 1].load()):
            yield self._cells[tap].load(), self._weights[tap].load()


class _Box:
    def __init__(self, spec: RoiSpec, box: Ref) -> None:
        valid = (abs(box.load(4) * spec.spatial_scale) < HUGE).all()
        self._spec, self._axes = spec, [_Axis(spec, axis, box, valid) for axis in range(2)]

    def taps(self, number: Index) -> Iterator[tuple[Value, Value]]:
        """The pixels that bin `number` reads, and their weights."""
        down, across = values.unravel(number, self._spec.outs)
        for row, row_weight in self._axes[0].taps(down):
            for column, weight in self._axes[1].taps(across):
                yield row * self._spec.sizes[1] + column, row_weight * weight


def forward(levels: Sequence[RoiSpec], *refs: Ref) -> None:
    *features, boxes, sources, y = refs
    channels_first, batch = levels[0].channels_first, features[0].shape[0]
    y = kernels.as_images(y, channels_first)[:, 0]
    count, bins, channels = y.shape
    images = [kernels.as_images(x, channels_first)[:, 0] for x in features]
    # Moving the channels last takes time that grows with the images.
    if count * bins * _TAPS_OF_A_BIN > batch * sum(math.prod(level.sizes) for level in levels):
        images = [copies.contiguous(x) for x in images]
    least = copies.TASK_ELEMENTS // (bins * _TAPS_OF_A_BIN * channels)
    for first, last in kernel.parallel_ranges(count, least):
        for k in loop(first, last):
            source = sources[k].load()
            with copies.written_in_rows(y[k]) as rows:
                with when(~within(source, len(levels) * batch)):
                    _fill(rows, where(source.equals(INVALID), values.zeros(1) + math.nan, 0.0))
                for i, (level, x) in enumerate(zip(levels, images, strict=True)):
                    with when(within(source - i * batch, batch)):
                        _pool(_Box(level, boxes[k]), x[source - i * batch], rows)


def _fill(rows: Ref, value: Value) -> None:
    bins, channels = rows.shape
    width = min(kernel.target().lanes, channels)
    for number in loop(bins):
        for c in overlapping(channels, width):
            rows[number, c].store(value.broadcast(width))


def _pool(box: _Box, image: Ref, rows: Ref) -> None:
    bins, channels = rows.shape
    width = kernel.vector_width(channels, registers=8) if copies.has_rows(image) else 1
    for c in overlapping(channels, width):
        for number in loop(bins):
            total = Variable(values.zeros(width))
            for pixel, weight in box.taps(number):
                total.value = fma(image[pixel, c].load(width), weight, total.value)
            rows[number, c].store(total.value)


def transposed(levels: Sequence[RoiSpec], *refs: Ref) -> None:
    boxes, sources, g, *gradients = refs
    channels_first, batch = levels[0].channels_first, gradients[0].shape[0]
    g = kernels.as_images(g, channels_first)[:, 0]
    count, bins, _ = g.shape
    reads = count * bins * _TAPS_OF_A_BIN // (batch * len(levels))
    for i, (level, gradient) in enumerate(zip(levels, gradients, strict=True)):
        for share in owners.shares(kernels.as_images(gradient, channels_first), count, reads):
            for k in loop(share.start, share.stop):
                with when(sources[k].load().equals(i * batch + share.image)):
                    rows = g[k, :, share.first_channel :][:, : share.sums.shape[1]]
                    _spread(_Box(level, boxes[k]), copies.in_rows(rows), share.sums)


def _spread(box: _Box, rows: Ref, sums: Ref) -> None:
    bins, channels = rows.shape
    for c, width in pieces(channels, 8 * kernel.target().lanes):
        for number in loop(bins):
            part = rows[number, c].load(width)
            for pixel, weight in box.taps(number):
                sums[pixel, c].store(fma(part, weight, sums[pixel, c].load(width)))
