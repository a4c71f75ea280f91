"""The product of a block of rows with one panel, a register tile at a time."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

from jaxkernels._src.native.control import ceil_div, loop
from jaxkernels._src.native.dot.sums import Sums, correction
from jaxkernels._src.native.dot.tiles import Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, minimum


@dataclasses.dataclass(frozen=True)
class Rows:
    """The left side, in words. `start(m)` is where row `m` begins."""

    start: Callable[[Index], Ref]
    # From one word of a row to the next.
    step: int = 1
    # From one row to the next, if that is always the same.
    pitch: int | None = None

    @classmethod
    def of(cls, ref: Ref) -> "Rows":
        return cls(ref.__getitem__, ref.strides[1], ref.strides[0])

    def of_tile(self, first: Index, count: int) -> list[Ref]:
        if self.pitch is None:
            return [self.start(first + m) for m in range(count)]
        return [self.start(first).shift(m * self.pitch) for m in range(count)]


def multiply(
    tile: Tile,
    rows: Rows,
    count: Index,
    panel: Ref,
    words: Index,
    meanwhile: Callable[[Index, Index, int], None] | None = None,
) -> Iterator[tuple[Index, Index, Sums]]:
    """Loops over the register tiles of `count` rows: the number of each, its first row, its sums.

    The last one moves back to end at the edge. `meanwhile` gets a tile's number, and the first and
    the count of the words of each step.
    """
    start = correction(tile, lambda sums, zeros: sums.add_tap([zeros], panel, 0, words))
    for number in loop((count + (tile.rows - 1)) // tile.rows):
        first, sums = minimum(number * tile.rows, count - tile.rows), Sums(tile, start=start)
        inputs = rows.of_tile(first, tile.rows)
        hook = functools.partial(meanwhile, number) if meanwhile else None
        sums.add_tap(inputs, panel, 0, words, step=rows.step, meanwhile=hook)
        yield number, first, sums


def panels(tile: Tile, first: Index, last: Index) -> Iterator[tuple[Index, Tile, int]]:
    """Loops over a range of panels, each with its tile and the columns that this skips.

    The last panel of a row repeats some columns, and gets a narrower tile if that saves a vector.
    """
    rest = tile.outputs - (tile.panels - 1) * tile.width
    width = min(ceil_div(rest, tile.lanes) * tile.lanes, tile.width)
    whole = tile.panels - (width < tile.width)
    for panel in loop(first, minimum(last, whole)):
        yield panel, tile, 0
    if whole < tile.panels:
        for _ in loop(whole, last):
            yield whole, dataclasses.replace(tile, width=width), tile.width - width
