"""The weights' gradient: for each tap and input, a sum over pixels of that input times a cotangent.

A task owns a chunk of the gradient for one part of the pixels, and keeps its sums in scratch. The
parts are fixed when the kernel is written and added in order, so every run gives the same bits.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import (
    Variable,
    ceil_div,
    even_pieces,
    even_size,
    loop,
    unrolled,
)
from jaxkernels._src.native.dot import matrices, tiles
from jaxkernels._src.native.dot.instructions import FLOAT32, Dot
from jaxkernels._src.native.dot.matrices import Matrix
from jaxkernels._src.native.dot.sums import SquareGroupSums, Sums
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, index, minimum, unravel

# A chunk spans about this many output channels, and as many inputs as keep its sums in L2.
_CHUNK_OUTPUTS, _CHUNK_SUMS = 256, 1 << 16
# Enough pixels to pay for adding a register tile to scratch, whose cotangents still fit L1.
_BLOCK_PIXELS = 96


@dataclasses.dataclass(frozen=True)
class Plan:
    tile: Tile
    taps: int
    parts: int
    # The size of a chunk.
    inputs: int
    panels: int
    pixels: int  # in a block, which is summed in registers

    @property
    def chunks(self) -> list[int]:
        return [ceil_div(self.tile.inputs, self.inputs), ceil_div(self.tile.panels, self.panels)]

    @property
    def channels(self) -> int:
        """The run of input channels that a chunk reads."""
        tile = self.tile
        if tile.spans_groups:
            return self.panels * tile.width // tile.outputs * tile.inputs
        later_groups = ceil_div(self.panels - 1, tile.group_panels) if tile.groups > 1 else 0
        return later_groups * tile.inputs + self.inputs

    @property
    def depth(self) -> int:
        """The inputs that one load covers."""
        return self.tile.inputs if self.tile.spans_groups else 1


def plan(
    shape: Sequence[int], pixels: int, target: Target, spare_bytes: int, dot: Dot = FLOAT32
) -> Plan:
    taps, inputs, groups, outputs = shape
    tile = tiles.choose_for_gradient(target, groups, inputs, outputs, taps)
    if groups == 1 and tile.along is Lanes.OUTPUTS and inputs >= target.lanes:
        # The words of this dot hold neighbouring pixels, so its inputs still count channels.
        tile = dataclasses.replace(tile, dot=dot)
    panels = even_size(tile.panels, max(_CHUNK_OUTPUTS // tile.width, 1))
    if tile.along is Lanes.OUTPUTS:
        inputs = even_size(inputs, max(_CHUNK_SUMS // (taps * panels * tile.span), 16))
    most_parts = min(pixels // (4 * _BLOCK_PIXELS), spare_bytes // (4 * math.prod(shape)))

    def chunks() -> int:
        return ceil_div(tile.inputs, inputs) * ceil_div(tile.panels, panels)

    while panels > 1 and chunks() * max(most_parts, 1) < 2 * target.threads:
        panels = even_size(tile.panels, panels // 2)
    parts = kernel.part_count(chunks(), most_parts, target)
    return Plan(tile, taps, parts, inputs, panels, _BLOCK_PIXELS * tile.dot.depth)


class Chunk:
    """The sums of one task. `first_input` counts within a group."""

    def __init__(self, plan: Plan, task: Index) -> None:
        tile = plan.tile
        self._plan = plan
        self.part, across, along = unravel(task, [plan.parts, *plan.chunks])
        self.first_input = minimum(across * plan.inputs, tile.inputs - plan.inputs)
        self.first_panel = minimum(along * plan.panels, tile.panels - plan.panels)
        # After the last tap come rows for what the spare rows of a register tile compute.
        self._sums = kernel.private(plan.panels, plan.taps * plan.inputs + plan.depth, tile.span)
        # For each tap and input: its offset from a pixel of `x`, and its row of `_sums`.
        entries = plan.taps * plan.inputs // plan.depth + tile.rows
        self._entries = kernel.private(entries, 2, dtype="int64")
        self._cotangents = kernel.private(plan.panels, plan.pixels + 1, tile.width)
        self._column = kernel.private(plan.pixels, self._height)
        copies.clear(self._sums)

    @property
    def _height(self) -> int:
        tile = self._plan.tile
        return max(tile.rows // tile.inputs, 1) if tile.along is Lanes.GROUPS else tile.rows

    def select_taps(self, count: Index, tap: Callable[[Index], tuple[Index, Index]]) -> None:
        """Sets the next blocks' taps. `tap(i)` is an offset from a pixel, and the tap's index."""
        plan, per_tap = self._plan, self._plan.inputs // self._plan.depth
        for i in loop(count):
            offset, number = tap(i)
            for k in loop(per_tap):
                self._entries[i * per_tap + k, 0].store(offset + k)
                self._entries[i * per_tap + k, 1].store(number * plan.inputs + k)
        self._count = count * per_tap
        for spare in range(self._height):
            self._entries[self._count + spare, 0].store(self._entries[0, 0].load())
            self._entries[self._count + spare, 1].store(plan.taps * plan.inputs)

    def add_block(
        self, count: Index, x: Ref, g: Ref, pitch: int, offsets: Callable[[Index], Sequence[Index]]
    ) -> None:
        """Adds `count` pixels. Pixel `i` lies at `offsets(i)` in `x` and in the cotangent `g`.

        `x` points to the chunk's first input in the first group. Most of its pixels are `pitch`
        elements apart.
        """
        plan, tile = self._plan, self._plan.tile
        if tile.dot.depth > 1 or (plan.taps == tile.groups == 1 and tile.along is Lanes.OUTPUTS):
            return self._add_matrix_products(count, x, g, pitch, offsets)
        # Pixels that lie a multiple of 512 bytes apart share a few cache sets. A copy of a register
        # tile's inputs pays then, if several panels read it.
        gathers = tile.groups == 1 and plan.panels >= 4 and pitch % 128 == 0
        # The products visit the pixels in an order that the processor's prefetcher cannot follow.
        last_tap = self._entries[self._count - plan.inputs // plan.depth, 0].load()
        upcoming = x.shift(tile.place(self.first_panel)[0] + last_tap)
        for i in loop(count):
            upcoming.shift(offsets(i)[0]).prefetch(min(plan.channels, _CHUNK_OUTPUTS), level=2)
            self._copy_cotangents(i, g.shift(offsets(i)[1]))
        for first in loop(0, self._count, self._height):
            entries = [self._entries[first:][m] for m in range(self._height)]
            if gathers:
                inputs = [x.shift(entry[0].load()) for entry in entries]
                for i in loop(count):
                    at = offsets(i)[0]
                    for m, source in enumerate(inputs):
                        self._column[i, m].store(source.shift(at).load())
            for panel in loop(plan.panels):
                group = x.shift(tile.place(self.first_panel + panel)[0])
                inputs = [group.shift(entry[0].load()) for entry in entries]
                is_square = tile.along is Lanes.GROUP_INPUTS
                sums = SquareGroupSums(tile) if is_square else Sums(tile, self._height * plan.depth)
                for i, j in unrolled(count, 4):
                    if gathers:
                        scalars = [self._column[i:][j, m] for m in range(self._height)]
                    else:
                        at = offsets(i + j)[0]
                        scalars = [source.shift(at) for source in inputs]
                    sums.add_outer(scalars, self._cotangents[panel, i:][j])
                rows = [self._sums[panel, entry[1].load() :] for entry in entries]
                sums.add_to([row[k] for row in rows for k in range(plan.depth)], is_first=False)

    def _copy_cotangents(self, pixel: Index, source: Ref) -> None:
        tile = self._plan.tile
        for panel in loop(self._plan.panels):
            channels = source.shift(tile.place(self.first_panel + panel)[1])
            for start in tile.starts:
                self._cotangents[panel, pixel, start].store(channels.shift(start).load(tile.lanes))

    def _add_matrix_products(
        self, count: Index, x: Ref, g: Ref, pitch: int, offsets: Callable[[Index], Sequence[Index]]
    ) -> None:
        """`add_block` a tap at a time, whose inputs can be copied as vectors and need no table."""
        plan, tile, dot = self._plan, self._plan.tile, self._plan.tile.dot
        words = (count + (dot.depth - 1)) // dot.depth
        samples = kernel.private(plan.pixels // dot.depth + 1, plan.inputs, staggered=True)

        def copy(destination: Ref, word: Index, array: Ref, side: int) -> None:
            zeros = kernel.table(np.zeros(destination.shape[1], array.dtype))

            def line(i: Index) -> Ref:
                pixel = word * dot.depth + i
                source = array.shift(offsets(minimum(pixel, count - 1) if i else pixel)[side])
                return source.otherwise(index(pixel) < count, zeros) if i else source

            column = destination[word:][:1].transpose(1, 0)
            matrices.copy(column, Matrix(line, along_inner=False), dot.depth, dot.inputs)

        for word in loop(words):
            for panel in loop(plan.panels):
                channels = g.shift(tile.place(self.first_panel + panel)[1])
                copy(self._cotangents[panel], word, channels, 1)
        # Each register tile fetches its share of the pixels that are likely to come next.
        last_x, last_g = offsets(count - 1)
        next_x = x.shift(last_x + self._entries[self._count - plan.inputs, 0].load())
        next_g = g.shift(last_g + tile.place(self.first_panel)[1])
        share = ceil_div(plan.pixels, plan.taps * plan.panels * ceil_div(plan.inputs, tile.rows))
        fetched = Variable(0)
        for entry in loop(0, self._count, plan.inputs):
            source, row = x.shift(self._entries[entry, 0].load()), self._entries[entry, 1].load()
            for word in loop(words):
                copy(samples, word, source, 0)
            for panel in loop(plan.panels):
                for k, height in even_pieces(plan.inputs, tile.rows):
                    for i in loop(fetched.value, minimum(fetched.value + share, plan.pixels)):
                        next_x.shift((i + 1) * pitch).prefetch(plan.inputs, level=2)
                        cotangents = next_g.shift((i + 1) * tile.outputs)
                        cotangents.prefetch(plan.panels * tile.width, level=2)
                    fetched.value += share
                    sums = Sums(tile, height)
                    for i, j in unrolled(words, 4):
                        scalars = [samples[i:, k:][j, m] for m in range(height)]
                        sums.add_outer(scalars, self._cotangents[panel, i:][j])
                    rows = self._sums[panel, row + k :]
                    sums.add_to([rows[m] for m in range(height)], is_first=False)

    def store(self, gradient: Ref) -> None:
        plan, tile = self._plan, self._plan.tile
        for tap in loop(plan.taps):
            for k in loop(plan.inputs):
                for panel in loop(plan.panels):
                    channel = tile.place(self.first_panel + panel)[1]
                    row = gradient[tap, self.first_input + k].shift(channel)
                    sums = self._sums[panel, tap * plan.inputs + k]
                    for v, start in enumerate(tile.starts):
                        row.shift(start).store(sums[v * tile.lanes].load(tile.lanes))


def chunks(plan: Plan, gradient: Ref) -> Iterator[Chunk]:
    """The stages that fill `gradient`, of `(taps, inputs, groups, outputs)` and any strides."""
    with copies.written_contiguously(gradient) as whole, copies.summed(whole, plan.parts) as parts:
        for task in kernel.parallel(plan.parts * math.prod(plan.chunks)):
            chunk = Chunk(plan, task)
            yield chunk
            chunk.store(parts[chunk.part])
