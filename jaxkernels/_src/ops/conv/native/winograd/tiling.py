"""The Winograd tiles of a convolution with stride 1, and the transform of a block of them.

Tiles cover height and width. Depth is direct, so a frame's result never depends on frames outside
its window. A block is a few tiles in each of a few frames, and its rows run frame by frame, so
that the next tap along depth is a fixed number of rows further on.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jaxkernels._src.expr.output import Output
from jaxkernels._src.native import kernel, shuffles, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping
from jaxkernels._src.native.dot.tiles import Tile
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma, minimum, unravel, within
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.native.winograd import transforms
from jaxkernels._src.ops.conv.problem import Problem, Window


@dataclasses.dataclass(frozen=True)
class Side:
    """Height or width. With dilation, a tile takes every `dilation`th pixel."""

    axis: Window
    outputs: int  # of a tile

    @property
    def points(self) -> int:
        return self.outputs + self.axis.kernel - 1

    @property
    def transform(self) -> transforms.Transform:
        return transforms.transform(self.outputs, self.axis.kernel)

    @property
    def tiles(self) -> int:
        whole, rest = divmod(self.axis.out, self.outputs * self.axis.dilation)
        return whole * self.axis.dilation + min(rest, self.axis.dilation)

    def origin(self, tile: Index) -> Index:
        step = self.axis.dilation
        if step == 1:
            return tile * self.outputs
        return tile // step * (self.outputs * step) + tile % step


@dataclasses.dataclass(frozen=True)
class Place:
    """A tile's first output. A block's last tiles may lie past the batch."""

    image: Index
    frame: Index
    top: Index
    left: Index


@dataclasses.dataclass(frozen=True)
class Tiling:
    batch: int
    depth: Window
    down: Side
    across: Side
    # The size of a block.
    tiles: int = 1
    frames: int = 1

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

    @property
    def form(self) -> tuple[int, int, int]:
        """The side of the window, and the height and width of a tile's outputs."""
        return self.down.axis.kernel, self.down.outputs, self.across.outputs

    @property
    def frame_tiles(self) -> int:
        """The tiles in one frame of every image."""
        return self.batch * self.down.tiles * self.across.tiles

    @property
    def rows(self) -> int:
        return self.tiles * self.frames

    @property
    def input_frames(self) -> int:
        return self.frames + self.depth.kernel - 1

    @property
    def blocks(self) -> list[int]:
        return [ceil_div(self.frame_tiles, self.tiles), ceil_div(self.depth.out, self.frames)]

    def places(self, block: Index, frames: int) -> Iterator[tuple[Index, Place]]:
        """Loops over the rows of a block's first `frames` frames."""
        first_tile, first_frame = unravel(block, self.blocks)
        for frame in loop(frames):
            for tile in loop(self.tiles):
                counts = [self.batch, self.down.tiles, self.across.tiles]
                image, i, j = unravel(first_tile * self.tiles + tile, counts)
                corner = self.down.origin(i), self.across.origin(j)
                place = Place(image, first_frame * self.frames + frame, *corner)
                yield frame * self.tiles + tile, place

    def input_place(self, place: Place) -> Place:
        lows = self.depth.low, self.down.axis.low, self.across.axis.low
        return Place(place.image, place.frame - lows[0], place.top - lows[1], place.left - lows[2])

    def moved(self, place: Place, i: Index, j: Index) -> Place:
        """Row `i` and column `j` of the tile at `place`."""
        top = place.top + i * self.down.axis.dilation
        return Place(place.image, place.frame, top, place.left + j * self.across.axis.dilation)

    def pixel(self, image: Ref, place: Place, i: Index, j: Index) -> tuple[Ref, Value]:
        """That pixel of an `(N, D, H, W, C)` image, and whether it lies inside."""
        at = self.moved(place, i, j)
        inside = within(at.image, image.shape[0]) & within(at.frame, image.shape[1])
        inside &= within(at.top, image.shape[2]) & within(at.left, image.shape[3])
        corner = image[place.image, place.frame, place.top :, place.left :]
        return corner[:, j * self.across.axis.dilation][i * self.down.axis.dilation], inside

    def input_pixel(self, image: Ref, place: Place, i: Index, j: Index) -> tuple[Ref, Value]:
        """`pixel` of an input, or the one that the boundary reads in its place."""
        windows = self.depth, self.down.axis, self.across.axis
        if all(window.boundary == "zeros" for window in windows):
            return self.pixel(image, place, i, j)
        at = self.moved(place, i, j)
        folded = map(regions.folded, windows, (at.frame, at.top, at.left))
        return self.pixel(image, Place(at.image, *folded), 0, 0)


def tilings(problem: Problem) -> Iterator[Tiling]:
    """Every size of tile that suits `problem`, in blocks of one."""
    depth, down, across = windows = problem.three_windows
    is_odd_square = down.kernel == across.kernel > 1 and down.kernel % 2
    is_symmetric = all(window.is_plain and window.low == window.overhang for window in windows)
    if not (is_odd_square and is_symmetric) or 1 in (down.size, across.size):
        return
    if depth.dilation == 1 or depth.kernel == 1:
        for height, width in itertools.product(transforms.tile_sizes(down.kernel), repeat=2):
            yield Tiling(problem.batch, depth, Side(down, height), Side(across, width))


def may_be_causal(problem: Problem) -> bool:
    """A tile's outputs take their last bits from all its inputs, later ones too.

    Only a window that is centred on its output is sure to be no causal layer. One without padding
    may follow an uneven pad, and one with more may be cropped. The transpose of the first is safe.
    """
    return not all(
        2 * window.low == window.span - 1
        or (problem.weight.flipped and window.low == window.span - 1)
        for window in problem.windows[-2:]
    )


def with_depth(image: Ref) -> Ref:
    return image.reshape(image.shape[0], -1, *image.shape[-3:])


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The channels that one task computes: `panels` panels from `first_panel`."""

    output: Output
    tile: Tile
    first_panel: Index
    panels: int

    @property
    def y(self) -> Ref:
        return with_depth(self.output.places)

    def vectors(self) -> Iterator[tuple[Index, Index]]:
        """Loops over their vectors: each one's place in a row of sums, and its first channel."""
        tile = self.tile
        for panel in loop(self.panels):
            channel = tile.place(self.first_panel + panel)[1]
            for at in loop(0, tile.span, tile.lanes):
                yield panel * tile.span + at, channel + minimum(at, tile.width - tile.lanes)


class Transformed:
    """Scratch for a block of an image in Winograd's domain.

    `values` is `(points, rows, channels)`. `magnitudes` is `(rows, width, height)`: for each pixel
    of a tile, the sum of its channels' absolute values. `noise` has, for each row, the tile's sum
    of squares, with each pixel weighted by how much it adds to the rounding error.
    """

    def __init__(self, tiling: Tiling, rows: int, channels: int, *, is_input: bool = True) -> None:
        down, across = tiling.down.transform, tiling.across.transform
        self._tiling, self._channels, self._is_input = tiling, channels, is_input
        self._down, self._across = (t.input if is_input else t.output.T for t in (down, across))
        height, width = self._down.shape[1], self._across.shape[1]
        self.values = kernel.private(tiling.points, rows, channels, staggered=True)
        self.magnitudes, self.noise = kernel.private(rows, width, height), kernel.private(rows)
        self._columns = kernel.private(len(self._down), width, channels, staggered=True)

    def fill(self, row: Index, image: Ref, place: Place, *, with_noise: bool = False) -> None:
        """Transforms one tile. `image` points to the first of the channels."""
        tiling, channels, columns = self._tiling, self._channels, self._columns
        height, width = self._down.shape[1], self._across.shape[1]
        lanes = min(kernel.target().lanes, channels)
        padding = kernel.table(np.zeros(channels, image.dtype))
        locate = tiling.input_pixel if self._is_input else tiling.pixel
        noise = Variable(values.zeros(lanes))
        for j in loop(width):
            found = [locate(image, place, i, j) for i in range(height)]
            pixels = [pixel.otherwise(inside, padding) for pixel, inside in found]
            sizes, squares = ([Variable(values.zeros(lanes)) for _ in pixels] for _ in range(2))
            for c in overlapping(channels, lanes):
                column = [pixel.shift(c).load(lanes) for pixel in pixels]
                for size, square, value in zip(sizes, squares, column, strict=True):
                    size.value += abs(value)
                    if with_noise:
                        square.value = fma(value, value, square.value)
                for k, value in enumerate(transforms.apply(self._down, column)):
                    columns[k, j, c].store(value)
            self.magnitudes[row, j].store(shuffles.totals([size.value for size in sizes]))
            if with_noise:
                down, across = tiling.down.transform.noise, tiling.across.transform.noise
                total = transforms.apply(down[None], [square.value for square in squares])[0]
                noise.value = fma(
                    total, kernel.table(across.astype(np.float32))[j].load(), noise.value
                )
        if with_noise:
            self.noise[row].store(shuffles.totals([noise.value]))
        for i in loop(len(self._down)):
            for c in overlapping(channels, lanes):
                line = [columns[i, j, c].load(lanes) for j in range(width)]
                points = self.values[i * len(self._across) :, row, c]
                for j, value in enumerate(transforms.apply(self._across, line)):
                    points[j].store(value)
