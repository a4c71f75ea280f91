"""The innermost loops of every product: sums of products that stay in registers."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, either, loop, pieces, when
from jaxkernels._src.native.dot.tiles import UNROLLED_INPUTS, Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma


def _steps(channels: int, start: Index, stop: Index) -> Iterator[tuple[Index, int]]:
    """Loops over a range of the input channels: the first of each step, and their count."""
    step = channels if channels <= UNROLLED_INPUTS else math.gcd(channels, 4)
    if channels > UNROLLED_INPUTS and step < 4:
        rest = stop - (stop - start) % 4
        yield from ((k, 4) for k in loop(start, rest, 4))
        start = rest
    yield from ((k, step) for k in loop(start, stop, step))


class Sums:
    """A register tile, each of whose rows starts at zero or at the vectors of `start`."""

    def __init__(self, tile: Tile, rows: int | None = None, start: Sequence[Value] = ()) -> None:
        self._tile = tile
        count, lanes = len(tile.starts), tile.lanes
        if tile.along is Lanes.INPUTS:
            count, lanes = tile.width, min(kernel.target().lanes, tile.inputs)
        elif tile.along is Lanes.GROUP_INPUTS:
            count, lanes = tile.outputs, tile.input_lanes
        start = start or [values.constant(tile.dot.sum_element, 0, lanes)] * count
        self._sums = [[*map(Variable, start)] for _ in range(rows or tile.rows)]

    def add_tap(
        self,
        inputs: Sequence[Ref],
        weights: Ref,
        start: Index = 0,
        stop: Index | None = None,
        *,
        step: int = 1,
        meanwhile: Callable[[Index, int], None] | None = None,
    ) -> None:
        """Adds each row's input channels times one tap's `(inputs, width)` weights.

        Only a tile along the outputs takes a `step` between channels, or a range of them, whose
        size comes from `Tile.chunk`. It calls `meanwhile` with the first and the count of the
        channels that it has just added.
        """
        tile = self._tile
        if tile.along is Lanes.INPUTS:
            self._add_dots(inputs, weights)
        elif tile.along is Lanes.GROUP_INPUTS:
            channels = [source.load(tile.input_lanes) for source in inputs]
            for o in range(tile.outputs):
                factor = weights[0, o].load(tile.input_lanes)
                for row, value in zip(self._sums, channels, strict=True):
                    row[o].value = fma(value, factor, row[o].value)
        elif tile.along is Lanes.GROUPS:
            for v, first in enumerate(tile.starts):
                factors = [weights[k, first].load(tile.lanes) for k in range(tile.inputs)]
                for row, source in zip(self._sums, inputs, strict=True):
                    for value, factor in zip(self._spread(source, first), factors, strict=True):
                        row[v].value = fma(value, factor, row[v].value)
        else:
            for k, count in _steps(tile.inputs, start, tile.inputs if stop is None else stop):
                self._add_channels([x.shift(k * step) for x in inputs], weights[k:], count, step)
                if meanwhile:
                    meanwhile(k, count)

    def _add_channels(self, inputs: Sequence[Ref], weights: Ref, count: int, step: int) -> None:
        tile, first = self._tile, 0
        if not kernel.target().is_neon or step != 1:
            for k in range(count):
                self.add_outer([source.shift(k * step) for source in inputs], weights[k])
            return
        while first < count:
            width = next(n for n in (4, 2, 1) if first + n <= count)
            channels = [source.shift(first).load(width) for source in inputs]
            for k in range(width):
                factors = [weights[first + k].shift(s).load(tile.lanes) for s in tile.starts]
                for row, vector in zip(self._sums, channels, strict=True):
                    word = vector[[k] * tile.lanes]
                    for total, factor in zip(row, factors, strict=True):
                        total.value = tile.dot.multiply_add(total.value, word, factor)
            first += width

    def add_outer(self, inputs: Sequence[Ref], panel: Ref) -> None:
        """Adds the outer product of `inputs` and one row of a panel.

        Along groups, an input stands for all the channels of a group, which fill as many rows.
        """
        tile = self._tile
        factors = [panel.shift(first).load(tile.lanes) for first in tile.starts]
        depth = tile.inputs if tile.along is Lanes.GROUPS else 1
        for i, source in enumerate(inputs):
            scalar = source.load().broadcast(tile.lanes) if tile.along is Lanes.OUTPUTS else None
            for v, first in enumerate(tile.starts):
                operands = self._spread(source, first) if scalar is None else [scalar]
                for row, value in zip(self._sums[i * depth :], operands, strict=False):
                    row[v].value = tile.dot.multiply_add(row[v].value, value, factors[v])

    def _spread(self, source: Ref, first: int) -> list[Value]:
        """For each input of a group, that input of the group that each lane belongs to."""
        tile = self._tile
        channels = source.shift(first // tile.outputs * tile.inputs).load(tile.input_lanes)
        firsts = [lane // tile.outputs * tile.inputs for lane in range(tile.lanes)]
        return [channels[[lane + k for lane in firsts]] for k in range(tile.inputs)]

    def _add_dots(self, inputs: Sequence[Ref], weights: Ref) -> None:
        lanes = min(kernel.target().lanes, self._tile.inputs)
        for k, width in pieces(self._tile.inputs, lanes, unroll=4):
            factors = [weights[k, o].load(width).padded(lanes) for o in range(self._tile.width)]
            for row, source in zip(self._sums, inputs, strict=True):
                channels = source.shift(k).load(width).padded(lanes)
                for total, factor in zip(row, factors, strict=True):
                    total.value = fma(channels, factor, total.value)

    def rows(self) -> list[list[Value]]:
        """For each row, the vectors that begin at the tile's `starts`."""
        sums = [[total.value for total in row] for row in self._sums]
        if self._tile.along is Lanes.GROUP_INPUTS:
            return [[shuffles.run_totals(row, self._tile.inputs)] for row in sums]
        if self._tile.along is not Lanes.INPUTS:
            return sums
        flat, width = shuffles.totals([total for row in sums for total in row]), self._tile.width
        return [[flat[i : i + width]] for i in range(0, flat.width, width)]

    def at(self, rows: Sequence[Ref]) -> Iterator[tuple[Ref, Value]]:
        """Each vector, with its place in `rows` of scratch that are the tile's `span` wide."""
        for row, vectors in zip(rows, self.rows(), strict=True):
            for v, vector in enumerate(vectors):
                yield row.shift(v * self._tile.lanes), vector

    def add_to(self, rows: Sequence[Ref], is_first: Value | bool) -> None:
        """Adds these sums to `rows` of scratch, or replaces what they hold if `is_first`."""
        for replaces in either(is_first):
            for ref, vector in self.at(rows):
                ref.store(vector if replaces else ref.load(vector.width) + vector)

    def carry(
        self, partial: Ref, is_first: Value | bool, is_last: Value | bool
    ) -> Iterator[list[list[Value]]]:
        """Adds these sums to those of earlier chunks. After the last, yields the totals' rows."""
        tile = self._tile
        if is_first is True:
            yield self.rows()
            return
        rows = [partial[m] for m in range(tile.rows)]
        self.add_to(rows, is_first)
        with when(is_last):
            yield [
                [row[s].load(tile.lanes) for s in range(0, tile.span, tile.lanes)] for row in rows
            ]


def correction(tile: Tile, add_taps: Callable[[Sums, Ref], None], taps: int = 1) -> list[Value]:
    """Where sums must start, if the dot shifts its inputs: at minus what it makes of zeros.

    `add_taps` adds to a tile of one row what each of the real rows is going to get. It may
    read the zeros of so many `taps` in one run.
    """
    if not tile.dot.is_shifted:
        return []
    sums = Sums(tile, 1)
    add_taps(sums, kernel.table(np.zeros(taps * tile.inputs, np.float32)))
    return [-vector for vector in sums.rows()[0]]


class SquareGroupSums(Sums):
    """The weights' gradient of narrow groups with as many inputs as outputs, for a few taps.

    The taps share the shuffles of a cotangent, so their inputs need none.
    """

    def add_outer(self, inputs: Sequence[Ref], panel: Ref) -> None:
        channels = [source.load(self._tile.lanes) for source in inputs]
        for o, factor in enumerate(self._spread(panel, 0)):
            for row, value in zip(self._sums, channels, strict=True):
                row[o].value = fma(value, factor, row[o].value)

    def rows(self) -> list[list[Value]]:
        """For each tap and input, a vector of the outputs."""
        sums = [[total.value for total in row] for row in self._sums]
        return [[vector] for row in sums for vector in shuffles.transpose_runs(row)]
