"""The Winograd tiles of a convolution with stride 1, and the transform of a block of them.

Tiles cover height and width. Depth is direct, so a frame's result never depends on frames outside
its window. A block is a few tiles in each of a few frames, and its rows run frame by frame, so
that the next tap along depth is a fixed number of rows further on.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkernels._src.convolution.native import layouts
from jaxkernels._src.convolution.native.epilogue import Epilogue
from jaxkernels._src.convolution.native.tiles import Tile
from jaxkernels._src.native import kernel, values
from jaxkernels._src.native.control import Variable, ceil_div, loop, overlapping
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, minimum, unravel, within
from jaxkernels._src.ops.conv.native.winograd import transforms
from jaxkernels._src.ops.conv.native.winograd.transforms import Matrix
from jaxkernels._src.windows import Sliding


@dataclasses.dataclass(frozen=True)
class Side:
    """Height or width. With dilation, a tile takes every `dilation`th pixel."""

    axis: Sliding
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
    depth: Sliding
    down: Side
    across: Side
    # The size of a block.
    tiles: int = 1
    frames: int = 1

    @property
    def points(self) -> int:
        return self.down.points * self.across.points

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


def tilings(batch: int, axes: Sequence[Sliding]) -> Iterator[Tiling]:
    """Every size of tile that suits `axes`, in blocks of one."""
    depth, down, across = layouts.three_axes(axes)
    if any(axis.stride > 1 for axis in axes) or (depth.dilation > 1 and depth.kernel > 1):
        return
    for sizes in itertools.product(*(transforms.tile_sizes(a.kernel) for a in (down, across))):
        if max(sizes) > 1:
            yield Tiling(batch, depth, Side(down, sizes[0]), Side(across, sizes[1]))


def with_depth(image: Ref) -> Ref:
    return image.reshape(image.shape[0], -1, *image.shape[-3:])


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The channels of `y` that one task computes: `panels` panels from `first_panel`."""

    y: Ref
    tile: Tile
    first_panel: Index
    panels: int
    epilogue: Epilogue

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
    of a tile, the sum of its channels' absolute values.
    """

    def __init__(
        self, tiling: Tiling, down: Matrix, across: Matrix, rows: int, channels: int
    ) -> None:
        self._tiling, self._down, self._across, self._channels = tiling, down, across, channels
        self.values = kernel.private(tiling.points, rows, channels, staggered=True)
        self.magnitudes = kernel.private(rows, across.shape[1], down.shape[1])
        self._columns = kernel.private(len(down), across.shape[1], channels, staggered=True)

    def fill(self, row: Index, image: Ref, place: Place) -> None:
        """Transforms one tile. `image` points to the first of the channels."""
        channels, columns = self._channels, self._columns
        height, width = self._down.shape[1], self._across.shape[1]
        lanes = min(kernel.target().lanes, channels)
        padding = kernel.table(np.zeros(channels, image.dtype))
        for j in loop(width):
            found = [self._tiling.pixel(image, place, i, j) for i in range(height)]
            pixels = [pixel.otherwise(inside, padding) for pixel, inside in found]
            sizes = [Variable(values.zeros(lanes)) for _ in pixels]
            for c in overlapping(channels, lanes):
                column = [pixel.shift(c).load(lanes) for pixel in pixels]
                for size, value in zip(sizes, column, strict=True):
                    size.value += abs(value)
                for k, value in enumerate(transforms.apply(self._down, column)):
                    columns[k, j, c].store(value)
            self.magnitudes[row, j].store(values.totals([size.value for size in sizes]))
        for i in loop(len(self._down)):
            for c in overlapping(channels, lanes):
                line = [columns[i, j, c].load(lanes) for j in range(width)]
                points = self.values[i * len(self._across) :, row, c]
                for j, value in enumerate(transforms.apply(self._across, line)):
                    points[j].store(value)
