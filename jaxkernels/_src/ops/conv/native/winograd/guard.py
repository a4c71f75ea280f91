"""Keeps each output of a Winograd convolution to its own window.

The transforms mix a tile's inputs, so their rounding error is relative to the whole tile. An output
whose error might pass 1e-4 of its own window's size, or whose tile gave something that is not
finite, is computed again directly. So zeros stay exact, and an outlier or a NaN reaches no other
output. A window's size is its sum of |x| times the filter's mean |w|.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, either, loop, overlapping, when
from jaxkernels._src.native.dot.sums import Sums
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, add_up, minimum, unravel
from jaxkernels._src.ops.conv.native import packing
from jaxkernels._src.ops.conv.native.winograd.tiling import Outputs, Place, Tiling, Transformed

# An output's error is at most about this, times the size of the partial sums and the root of their
# number. Outliers in the worst place of a tile gave 8e-8.
_ROUNDING = 1e-7
_ALLOWED = 1e-4
# The square of a smaller value is 0 in float32.
_UNDERFLOW = 1.1e-19


class Repairs:
    """The outputs of one task that the guard has caught."""

    def __init__(self, tiling: Tiling, outputs: Outputs, weight_range: Ref) -> None:
        self._tiling, self._outputs, self._weight_range = tiling, outputs, weight_range
        most = tiling.rows * tiling.down.outputs * tiling.across.outputs
        self._places, self._count = kernel.private(most, 4, dtype="int64"), Variable(0)

    def _least_window(self, noise: Value, columns: Sequence[Value]) -> Value:
        """The sum of |x| below which a window of this tile is unsafe.

        `columns` has the magnitudes of the tile's pixels. Sizes here count in mean weights.
        """
        tiling = self._tiling
        terms = tiling.depth.kernel * self._outputs.tile.inputs
        down, across = (side.transform.noise**0.5 for side in (tiling.down, tiling.across))
        gains = kernel.table(np.outer(across, down).astype(np.float32))
        weighted = [column * gains[j].load(column.width) for j, column in enumerate(columns)]
        peak = shuffles.largest(functools.reduce(values.maximum, weighted))
        # Partial sums grow if a large input meets a large weight, or if terms share a sign.
        lost = minimum(peak, _UNDERFLOW * math.sqrt(terms) * down.max() * across.max())
        of_outliers = (noise.sqrt() + lost * math.sqrt(tiling.points)) * self._weight_range.load()
        relative = [column * (1.0 / values.maximum(peak, 1e-37)) for column in weighted]
        of_agreement = peak * shuffles.totals([add_up(r * r for r in relative)]).sqrt()
        # The transforms round about as much as sixteen more terms would.
        factor = _ROUNDING / _ALLOWED * math.sqrt(terms + 16)
        least: Value = values.maximum(of_agreement, of_outliers) * factor
        return least

    def check(self, inputs: Transformed, row: Index, finite: Value, place: Place) -> None:
        """Lists the unsafe outputs of the tile in `row` of the block."""
        tiling, down, across = self._tiling, self._tiling.down, self._tiling.across
        frames = range(0, tiling.depth.kernel * tiling.tiles, tiling.tiles)
        columns = [
            add_up(inputs.magnitudes[row:][frame, j].load(down.points) for frame in frames)
            for j in range(across.points)
        ]
        noise = add_up(inputs.noise[row:][frame].load() for frame in frames)
        least = self._least_window(noise, columns)
        least = values.where(finite, least, math.nan)
        strips = [add_up(columns[j : j + across.axis.kernel]) for j in range(across.outputs)]
        windows = [add_up(s[i : i + down.outputs] for i in range(down.axis.kernel)) for s in strips]
        with when(functools.reduce(operator.or_, (~(w >= least) for w in windows)).any()):
            stored = kernel.private(across.outputs, down.outputs)
            for column, window in enumerate(windows):
                stored[column].store(window)
            for i in loop(down.outputs):
                for j in loop(across.outputs):
                    pixel, inside = tiling.pixel(self._outputs.y, place, i, j)
                    with when(inside & ~(stored[j, i].load() >= least)):
                        for is_zero in either(stored[j, i].load().equals(0.0) & finite):
                            if is_zero:
                                self._clear(pixel)
                            else:
                                self._list(tiling.moved(place, i, j))

    def _clear(self, pixel: Ref) -> None:
        zeros = values.zeros(self._outputs.tile.lanes)
        for _, channel in self._outputs.vectors():
            self._outputs.output.store(zeros, pixel.shift(channel), channel)

    def _list(self, place: Place) -> None:
        for column, entry in enumerate((place.image, place.frame, place.top, place.left)):
            self._places[self._count.value, column].store(entry)
        self._count.value += 1

    def _listed(self, first: Index) -> Iterator[tuple[Index, Place]]:
        """Loops over one register tile's worth of the list."""
        for m in loop(minimum(self._count.value - first, self._outputs.tile.rows)):
            yield m, Place(*(self._places[first + m, column].load() for column in range(4)))

    def compute(self, x: Ref, weights: packing.Panels) -> None:
        """Computes the listed outputs directly, from copies of their windows."""
        tiling, outputs, tile = self._tiling, self._outputs, self._outputs.tile
        window = [tiling.depth.kernel, tiling.down.axis.kernel, tiling.across.axis.kernel]
        windows = kernel.private(tile.rows, math.prod(window), tile.inputs)
        results = kernel.private(tile.rows, outputs.panels * tile.span)
        padding = kernel.table(np.zeros(tile.inputs, x.dtype))
        lanes = min(kernel.target().lanes, tile.inputs)
        for first in loop(0, self._count.value, tile.rows):
            for m, place in self._listed(first):
                corner = tiling.input_place(place)
                for tap in loop(math.prod(window)):
                    frame, i, j = unravel(tap, window)
                    moved = dataclasses.replace(corner, frame=corner.frame + frame)
                    pixel, inside = tiling.input_pixel(x, moved, i, j)
                    source = pixel.otherwise(inside, padding)
                    for c in overlapping(tile.inputs, lanes):
                        windows[m, tap, c].store(source.shift(c).load(lanes))
            for panel in loop(outputs.panels):
                sums = Sums(tile)
                for tap in loop(math.prod(window)):
                    inputs = [windows[m, tap] for m in range(tile.rows)]
                    sums.add_tap(inputs, weights(outputs.first_panel + panel)[tap])
                rows = [results[m, panel * tile.span] for m in range(tile.rows)]
                sums.add_to(rows, is_first=True)
            for m, place in self._listed(first):
                pixel = tiling.pixel(outputs.y, place, 0, 0)[0]
                for at, channel in outputs.vectors():
                    total = results[m, at].load(tile.lanes)
                    outputs.output.store(total, pixel.shift(channel), channel)
