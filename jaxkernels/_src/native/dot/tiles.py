"""How the channels of a product are laid into vector registers.

A register tile holds the sums of a few rows (pixels) for one panel: a run of neighbouring output
channels. Where the channels do not fill the last vector or the last panel, it moves back to end at
the edge and computes some of them again, to the same bits.
"""

import dataclasses
import enum
from collections.abc import Callable

from jaxkernels._src.native.control import ceil_div, even_size
from jaxkernels._src.native.dot.instructions import EXACT_IN_FLOAT32, FLOAT32, Dot
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, minimum, unravel

# Each row takes a general register for its pointer, and x86-64 has 15.
_MAX_ROWS = 10
# Two FMA units with a latency of four cycles need this many independent sums.
_IN_FLIGHT = 8
# Up to this many input channels are written out without a loop.
UNROLLED_INPUTS = 8


class Lanes(enum.Enum):
    """What lies along a vector."""

    OUTPUTS = enum.auto()  # the outputs of one group; each input is broadcast
    GROUPS = enum.auto()  # the outputs of several narrow groups; inputs are shuffled to match
    INPUTS = enum.auto()  # the inputs, for very few outputs; lanes are added up at the end
    GROUP_INPUTS = enum.auto()  # the inputs of several narrow groups, also added up at the end


@dataclasses.dataclass(frozen=True)
class Tile:
    groups: int
    inputs: int  # words of one group
    outputs: int
    along: Lanes
    rows: int
    width: int  # outputs in a panel
    lanes: int  # outputs in a vector
    # Any but that of float32 needs the outputs along the lanes.
    dot: Dot = FLOAT32

    @property
    def starts(self) -> list[int]:
        """Where each vector starts in its panel."""
        return [min(s, self.width - self.lanes) for s in range(0, self.width, self.lanes)]

    @property
    def span(self) -> int:
        """The size of a row of sums in scratch, where vectors do not overlap."""
        return len(self.starts) * self.lanes

    @property
    def spans_groups(self) -> bool:
        return self.along in (Lanes.GROUPS, Lanes.GROUP_INPUTS)

    @property
    def has_narrow_groups(self) -> bool:
        """Whether a panel reads no more than about a cache line of each pixel."""
        return self.spans_groups or (self.groups > 1 and self.inputs <= 16)

    @property
    def input_lanes(self) -> int:
        """Where a vector spans groups, their inputs."""
        return self.lanes // self.outputs * self.inputs

    @property
    def group_panels(self) -> int:
        return ceil_div(self.outputs, self.width)

    @property
    def panels(self) -> int:
        if self.spans_groups:
            return ceil_div(self.groups * self.outputs, self.width)
        return self.groups * self.group_panels

    def chunk(self, most: int) -> int:
        """The size of even ranges of about `most` inputs, that `Sums.add_tap` can take."""
        if self.inputs <= UNROLLED_INPUTS:
            return self.inputs
        return min(even_size(self.inputs, most, 4), self.inputs)

    def place(self, panel: Index) -> tuple[Index, Index]:
        """The first input channel and the first output channel of a panel."""
        if self.spans_groups:
            count = self.width // self.outputs
            group = minimum(panel * count, self.groups - count)
            return group * self.inputs, group * self.outputs
        group, start = self.place_in_group(panel)
        return group * self.inputs, group * self.outputs + start

    def place_in_group(self, panel: Index) -> tuple[Index, Index]:
        """The group of a panel that spans only one, and its first output within that group."""
        counts = self.groups, self.group_panels
        group, part = unravel(panel, counts) if self.groups > 1 else (0, panel)
        return group, minimum(part * self.width, self.outputs - self.width)


def rows_at(corner: Ref, channel: Index) -> Callable[[Index], tuple[Ref, Index]]:
    """Gives the place and the channel of each row of a register tile that lies at `corner`."""
    return lambda row: (corner[row], channel)


def choose(
    target: Target, groups: int, inputs: int, outputs: int, taps: int, dot: Dot = FLOAT32
) -> Tile:
    """The tile for a product with the weights. It takes `dot` where that saves instructions,
    and where float32 could round a sum of integers.
    """
    tile = _in_float32(target, groups, inputs, outputs, taps)
    gains = tile.along is Lanes.OUTPUTS and dot.words(inputs) * dot.depth < dot.rate * inputs
    must = dot.sums == "int32" and taps * inputs > EXACT_IN_FLOAT32
    if must or (gains and outputs > 1):
        return along_outputs(target, groups, dot.words(inputs), outputs, dot)
    return tile


def _in_float32(target: Target, groups: int, inputs: int, outputs: int, taps: int) -> Tile:
    if tile := _along_group_inputs(target, groups, inputs, outputs):
        return tile
    if 2 * outputs > target.lanes or (groups > 1 and inputs < target.lanes):
        return _with_outputs_in_lanes(target, groups, inputs, outputs)
    # In half cycles for a pixel. Adding up the lanes costs about four for each output.
    if outputs * (taps * ceil_div(inputs, target.lanes) + 4) >= taps * inputs:
        return _with_outputs_in_lanes(target, groups, inputs, outputs)
    return along_inputs(target, groups, inputs, outputs)


def choose_for_gradient(target: Target, groups: int, inputs: int, outputs: int, taps: int) -> Tile:
    """The tile for the weights' gradient."""
    tile = _along_group_inputs(target, groups, inputs, outputs)
    if tile and inputs == outputs and taps > 1:
        return dataclasses.replace(tile, rows=even_size(taps, tile.rows))
    return _with_outputs_in_lanes(target, groups, inputs, outputs)


def _along_group_inputs(target: Target, groups: int, inputs: int, outputs: int) -> Tile | None:
    together = min(target.lanes // inputs, groups)
    if together < 2 or inputs < max(outputs, 2) or inputs.bit_count() > 1:
        return None
    rows, width = min((target.registers - 2) // (outputs + 1), _MAX_ROWS), together * outputs
    return Tile(groups, inputs, outputs, Lanes.GROUP_INPUTS, rows, width, width)


def _with_outputs_in_lanes(target: Target, groups: int, inputs: int, outputs: int) -> Tile:
    together = min(target.lanes // outputs, groups)
    if together < 2 or inputs >= target.lanes:
        return along_outputs(target, groups, inputs, outputs)
    # Wider groups keep a weight for each of their inputs in registers, too.
    vectors = min(2 if inputs == 1 else 1, ceil_div(groups, together))
    rows = min(_rows(target, vectors), max(_IN_FLIGHT, target.registers - inputs - 3))
    width = min(vectors * together, groups) * outputs
    return Tile(groups, inputs, outputs, Lanes.GROUPS, rows, width, together * outputs)


def along_inputs(target: Target, groups: int, inputs: int, outputs: int) -> Tile:
    width = even_size(outputs, 3 if target.registers == 16 else 4)
    return Tile(groups, inputs, outputs, Lanes.INPUTS, _rows(target, width), width, width)


def along_outputs(
    target: Target, groups: int, inputs: int, outputs: int, dot: Dot = FLOAT32
) -> Tile:
    lanes = min(target.lanes, outputs)
    needed = ceil_div(outputs, lanes)

    def cycles(vectors: int) -> float:
        # A load costs about a third of an FMA beside it: 6x2 ran a fifth faster than 10x1.
        rows = _rows(target, vectors)
        return ceil_div(needed, vectors) * (vectors + (rows + vectors) / rows / 3)

    vectors = min(range(1, min(needed, 3 if target.registers == 16 else 4) + 1), key=cycles)
    width = min(vectors * lanes, outputs)
    # With so few inputs a tap is unrolled whole, and LLVM then spills a taller tile.
    rows = min(_rows(target, vectors), _IN_FLIGHT if inputs <= UNROLLED_INPUTS else _MAX_ROWS)
    return Tile(groups, inputs, outputs, Lanes.OUTPUTS, rows, width, lanes, dot)


def for_matrices(target: Target, rows: int, inputs: int, outputs: int, dot: Dot) -> Tile:
    """The tile for so many `rows`, where the last panel may have a narrower tile of its own."""
    lanes = min(target.lanes, outputs)
    vectors = min(ceil_div(outputs, lanes), 4 if target.registers > 16 else 2)
    # Rows that lie evenly apart share one pointer.
    height = even_size(rows, _rows(target, vectors, 12))
    return Tile(
        1, inputs, outputs, Lanes.OUTPUTS, height, min(vectors * lanes, outputs), lanes, dot
    )


def _rows(target: Target, vectors: int, most: int = _MAX_ROWS) -> int:
    """Leaves registers for one row of weights and one input, and on Arm for each row's inputs."""
    per_row = vectors + target.is_neon
    return min((target.registers - vectors - 1) // per_row, most)
