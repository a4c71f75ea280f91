"""Lays a weight out in the order in which a kernel reads it, a panel of outputs at a time."""

import dataclasses
import enum
from collections.abc import Callable

import numpy as np

from jaxkernels._src.native import copies, kernel
from jaxkernels._src.native.control import ceil_div, loop
from jaxkernels._src.native.dot import matrices
from jaxkernels._src.native.dot.matrices import Matrix
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.refs import CACHE_LINE, Ref
from jaxkernels._src.native.values import Index, unravel
from jaxkernels._src.ops.conv.problem import WeightLayout

# Gives a panel's weights, as `(taps, inputs, width)`.
Panels = Callable[[Index], Ref]
_LINE = CACHE_LINE // 4


class Weights(enum.Enum):
    """How a kernel gets its weights."""

    STORED = enum.auto()  # as the caller has them, so any packing is part of each call
    PACKED = enum.auto()  # packed beforehand, in their own size
    EXPANDED = enum.auto()  # the same, with room for Winograd's transform of them


@dataclasses.dataclass(frozen=True)
class Packing:
    """A flat array of words: the panels, the range of the weights, and their Winograd transform."""

    layout: WeightLayout
    tile: Tile
    has_range: bool = False
    # If it has a transform: the side of the window, and the height and width of a tile's outputs.
    transform: tuple[int, int, int] | None = None

    @classmethod
    def of(cls, layout: WeightLayout, tile: Tile) -> "Packing":
        """The height of a register tile follows the image, and does not matter to the weights."""
        return cls(layout, dataclasses.replace(tile, rows=0))

    @property
    def _pitch(self) -> int:
        """Of rows that hold the inputs of all groups. Being odd lines, they share no cache set."""
        return (ceil_div(self.tile.groups * self.tile.inputs, _LINE) | 1) * _LINE

    @property
    def _panels_size(self) -> int:
        tile, (taps, _, _, outputs) = self.tile, self.layout.shape
        if tile.along is Lanes.GROUP_INPUTS:
            return taps * outputs * self._pitch
        size = tile.panels * taps * tile.inputs * tile.width
        return ceil_div(size if tile.along is Lanes.OUTPUTS else self.layout.size, _LINE) * _LINE

    @property
    def _transformed_shape(self) -> tuple[int, int, int]:
        side, height, width = self.transform or (1, 0, 0)
        points, depth = (height + side - 1) * (width + side - 1), self.layout.shape[0] // side**2
        return self.tile.panels, points, depth * self.tile.inputs * self.tile.width

    @property
    def size(self) -> int:
        panels, points, matrix = self._transformed_shape
        return self._panels_size + _LINE * self.has_range + panels * points * matrix

    def range(self, packed: Ref) -> Ref:
        return packed[self._panels_size]

    def transformed(self, packed: Ref) -> Ref:
        """`(panels, points, matrix)`."""
        return packed[self._panels_size + _LINE :].reshape(*self._transformed_shape)

    def _copies(self, weight: Ref, packed: Ref) -> list[tuple[Ref, Ref]]:
        """The parts of `packed`, each with the part of `weight` that fills it."""
        tile, (taps, inputs, _, outputs) = self.tile, weight.shape
        if tile.along is not Lanes.OUTPUTS:
            strides = {
                Lanes.INPUTS: [inputs, 1, outputs * taps * inputs, taps * inputs],
                Lanes.GROUP_INPUTS: [outputs * self._pitch, 1, inputs, self._pitch],
                Lanes.GROUPS: packed.reshape(*weight.shape).strides,
            }
            return [(packed.view(weight.shape, strides[tile.along]), weight)]
        panels = packed.reshape(tile.groups, tile.group_panels, taps, inputs, tile.width)
        tap, row, group, column = weight.strides
        strides_of_source = [group, tile.width * column, tap, row, column]
        whole, rest = divmod(outputs, tile.width)
        # The last panel moves back to end at the edge.
        parts = [(panels[:, :whole], 0), (panels[:, whole:], outputs - tile.width)]
        return [
            (part, weight[:, :, :, start:].view(part.shape, strides_of_source))
            for part, start in parts[: 2 if rest else 1]
        ]

    def write_panels(self, stored: Ref, packed: Ref) -> None:
        """Stages that copy the weight into its panels."""
        weight, tile = view(self.layout, stored), self.tile
        if tile.dot.depth == 1:
            for destination, source in self._copies(weight, packed):
                copies.copy(destination, source)
            return
        weight = weight if 1 in weight.strides[1::2] else copies.contiguous(weight)
        (taps, inputs, _, _), of_panel = weight.shape, in_place(tile, weight)
        panels = packed.reshape(tile.panels, taps, tile.inputs, tile.width)
        least = copies.TASK_ELEMENTS // (inputs * tile.width)
        for first, last in kernel.parallel_ranges(tile.panels * taps, least):
            for step in loop(first, last):
                panel, tap = unravel(step, [tile.panels, taps])
                matrix = Matrix.of(of_panel(panel)[tap].transpose(1, 0))
                matrices.copy(panels[panel, tap].transpose(1, 0), matrix, inputs, tile.dot.weights)

    def panels(self, packed: Ref) -> Panels:
        tile, (taps, inputs, groups, outputs) = self.tile, self.layout.shape
        shape = taps, tile.inputs, tile.width

        def panel(index: Index) -> Ref:
            source, channel = tile.place(index)
            if tile.along is Lanes.OUTPUTS:
                return packed.reshape(tile.panels, *shape)[index]
            if tile.along is Lanes.INPUTS:
                return packed.shift(channel * (taps * inputs)).view(
                    shape, [inputs, 1, taps * inputs]
                )
            if tile.along is Lanes.GROUPS:
                return packed.shift(channel).view(
                    shape, [inputs * groups * outputs, groups * outputs, 1]
                )
            pitch = self._pitch
            return packed.shift(source).view([taps, inputs, outputs], [outputs * pitch, 1, pitch])

        return lambda index: in_order(self.layout, panel(index))

    def on_the_fly(self, stored: Ref) -> Panels:
        """Stages that pack into scratch, unless the weight is laid out that way already."""
        if stored.dtype == np.float32 and self.tile.dot.depth == 1:
            (destination, source), *others = self._copies(view(self.layout, stored), stored)
            axes = zip(source.shape, source.strides, destination.strides, strict=True)
            if not others and all(n == 1 or a == b for n, a, b in axes):
                return self.panels(stored)
        packed = kernel.shared(self._panels_size)
        self.write_panels(stored, packed)
        return self.panels(packed)


@dataclasses.dataclass(frozen=True)
class Source:
    """A kernel's weight argument: as its layout says, or packed for the kernel's plan."""

    layout: WeightLayout
    array: Ref
    is_packed: bool = False

    def panels(self, tile: Tile) -> Panels:
        packing = Packing(self.layout, tile)
        return packing.panels(self.array) if self.is_packed else packing.on_the_fly(self.array)

    def row_major(self, *, widen: bool = False) -> Ref:
        """`(taps, inputs, groups, outputs)`, whose last three axes are contiguous."""
        return in_order(self.layout, copies.contiguous(view(self.layout, self.array), widen=widen))


def view(layout: WeightLayout, stored: Ref) -> Ref:
    """`(taps, inputs, groups, outputs)`, with the taps as they are stored."""
    return stored.view(layout.shape, layout.strides)


def in_order(layout: WeightLayout, weight: Ref) -> Ref:
    """Makes the first axis of a view of the weight run through the taps in the window's order."""
    return flipped(weight) if layout.flipped else weight


def flipped(weight: Ref) -> Ref:
    step, *strides = weight.strides
    return weight[weight.shape[0] - 1].view(weight.shape, [-step, *strides])


def in_place(tile: Tile, weight: Ref) -> Panels:
    """The panels of a `(taps, inputs, groups, outputs)` view, of a tile along the outputs."""
    shape, (tap, row, group, column) = [*weight.shape[:2], tile.width], weight.strides

    def panel(index: Index) -> Ref:
        number, start = tile.place_in_group(index)
        return weight.shift(number * group + start * column).view(shape, [tap, row, column])

    return panel
