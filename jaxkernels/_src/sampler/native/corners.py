"""Samples that are located a vector at a time, and then read one by one along their channels.

A corner outside the image reads a row of zeros, and its gradient goes to a row that nobody reads.
So no position, NaN included, leads outside an array, and no pixel is ever read with weight 0 in a
corner's place.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, pieces
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma, where
from jaxkernels._src.sampler.native.stencils import Stencil, weighted_sum


class Sample(NamedTuple):
    """The pixel at each corner, as a row of channels, and its weight."""

    rows: Sequence[Ref]
    weights: Sequence[Value]

    def read(self, channel: Index, width: int) -> Value:
        return weighted_sum([row.shift(channel).load(width) for row in self.rows], self.weights)

    def add(self, cotangent: Ref, channels: int) -> None:
        """The transpose of `read`."""
        for channel, width in pieces(channels, kernel.target().lanes, unroll=2):
            part = cotangent.shift(channel).load(width)
            for row, weight in zip(self.rows, self.weights, strict=True):
                row.shift(channel).store(fma(part, weight, row.shift(channel).load(width)))

    def dots(self, cotangent: Ref, channels: int) -> Value:
        """The gradient of each corner's weight."""
        lanes = min(kernel.target().lanes, channels)
        sums = [Variable(values.zeros(lanes)) for _ in self.rows]
        for channel, width in pieces(channels, lanes, unroll=2):
            part = cotangent.shift(channel).load(width).padded(lanes)
            for total, row in zip(sums, self.rows, strict=True):
                total.value = fma(row.shift(channel).load(width).padded(lanes), part, total.value)
        return shuffles.totals([total.value for total in sums])


class Table:
    """A task's private list of `count` samples, in images whose pixels are `pitch` apart."""

    def __init__(self, count: int, corners: int, pitch: int) -> None:
        self._corners, self._pitch = range(corners), pitch
        # Where a corner lies in its image, or -1.
        self._offsets = kernel.private(corners, count, dtype=np.int32, staggered=True)
        self._weights = kernel.private(corners, count, staggered=True)
        self._dots = kernel.private(corners, count, staggered=True)

    def store(self, first: Index, stencil: Stencil) -> None:
        for j, corner in enumerate(stencil.corners()):
            self._offsets[j, first].store(where(corner.inside, corner.offset * self._pitch, -1))
            self._weights[j, first].store(values.zeros(stencil.width) + corner.weight)

    def sample(self, i: Index, image: Ref, outside: Ref) -> Sample:
        """Sample `i` of `image`. Its corners that lie outside are the row `outside`."""
        offsets = [self._offsets[j, i].load() for j in self._corners]
        rows = [image.shift(offset).otherwise(offset >= 0, outside) for offset in offsets]
        return Sample(rows, [self._weights[j, i].load() for j in self._corners])

    def keep_dots(self, i: Index, dots: Value) -> None:
        for j in self._corners:
            self._dots[j, i].store(dots[j])

    def dots(self, first: Index, width: int) -> list[Value]:
        """What `keep_dots` was given, as a vector of samples for each corner."""
        return [self._dots[j, first].load(width) for j in self._corners]


def zero_row(image: Ref) -> Ref:
    return kernel.table(np.zeros(image.shape[-1], image.dtype))
