"""The ways to tile and block a Winograd convolution, and an estimate of what each costs.

Costs are cycles of one core, summed over the cores. The constants were fitted to measurements.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import ceil_div, even_size
from jaxkernels._src.native.dot import tiles
from jaxkernels._src.native.dot.tiles import Lanes, Tile
from jaxkernels._src.native.target import Target
from jaxkernels._src.ops.conv.native import direct, regions, stationary
from jaxkernels._src.ops.conv.native.packing import Packing, Weights
from jaxkernels._src.ops.conv.native.winograd.tiling import Tiling, may_be_causal, tilings
from jaxkernels._src.ops.conv.problem import Problem

# Cycles for one vector: in a matrix product, through the transform of an image, and through that
# of the weights.
_PRODUCT, _TRANSFORM, _WEIGHT_TRANSFORM = 0.55, 4, 3
# Cycles to read a vector that is not in L2.
_MISS = 1.5
# Cycles to fetch a vector of packed weights, which in a whole network come from main memory.
_COLD = 12
# Cycles for each point of a tile, whatever its channels: addresses and the guard.
_POINT = 6
# The bytes that stay in L2, and the most that a task's block or the shared weights may take.
_L2, _MAX_BLOCK, _MAX_SHARED = 400_000, 6 << 20, 16 << 20
# A task that transforms its own weights takes this many for each point at a time.
_OWN_WEIGHTS = 4096
# The outputs whose sums are kept at a time, and the cycles to add a chunk to a vector of them.
_TOGETHER, _CARRY = 64, 2


def direct_cycles(problem: Problem, target: Target, weights: Weights) -> float:
    """The cost of a direct sum."""
    taps, inputs, groups, outputs = problem.weight.shape
    vectors = inputs * groups * ceil_div(outputs, target.lanes)
    products = _PRODUCT * regions.pairs(problem)
    return (
        products + 2 * taps if weights is Weights.STORED else max(products, _COLD * taps)
    ) * vectors


def _tilings(problem: Problem, target: Target) -> Iterator[Tiling]:
    _, inputs, _, outputs = problem.weight.shape
    if not problem.is_exact and 2 * min(inputs, outputs) > target.lanes:
        yield from tilings(problem)


def _input_cycles(tiling: Tiling, tile: Tile, target: Target) -> float:
    """To transform the inputs of a block."""
    vectors = ceil_div(tile.inputs, target.lanes)
    return tiling.points * tiling.input_frames * tiling.tiles * (_TRANSFORM * vectors + _POINT)


def _all_threads(tasks: int, target: Target) -> float:
    """The time of `tasks`, in tasks, with that of the threads that wait for the last."""
    return max(ceil_div(tasks, target.threads) * target.threads, tasks + 0.5)


@dataclasses.dataclass(frozen=True)
class Forward:
    tiling: Tiling
    tile: Tile
    panels: int  # of one task, all in one group
    # Whether the weights are transformed once for all tasks. Otherwise each task transforms its
    # own, `inputs` at a time, so that they never leave the cache.
    shares_weights: bool
    inputs: int
    # What runs instead, for weights that do not suit the algorithm. It has the same panels.
    fallback: direct.Plan | stationary.Plan
    target: Target
    weights: Weights

    @property
    def name(self) -> str:
        return _name(self.tiling)

    def packing(self, panels: Packing) -> Packing:
        is_stored = self.shares_weights and self.weights is Weights.EXPANDED
        transform = self.tiling.form if is_stored else None
        return dataclasses.replace(panels, has_range=True, transform=transform)

    @property
    def chunk_shape(self) -> tuple[int, int]:
        """Of the transformed weights of a panel's `inputs`."""
        return self.tiling.points, self.tiling.depth.kernel * self.inputs * self.tile.width

    @property
    def tasks(self) -> list[int]:
        splits = ceil_div(self.tile.group_panels, self.panels)
        return [math.prod(self.tiling.blocks), self.tile.groups, splits]

    @property
    def together(self) -> int:
        """The panels that are finished together."""
        most = ceil_div(_TOGETHER, self.tile.width)
        return max(n for n in range(1, most + 1) if self.panels % n == 0)

    @property
    def rows(self) -> int:
        """Those of a block, filled up to whole register tiles."""
        return ceil_div(self.tiling.rows, self.tile.rows) * self.tile.rows

    @functools.cached_property
    def cycles(self) -> float:
        tiling, tile = self.tiling, self.tile
        vectors = self.panels * len(tile.starts)
        weights = tiling.points * tiling.depth.kernel * tile.inputs * vectors
        task = _input_cycles(tiling, tile, self.target) + weights * self.rows * _PRODUCT
        task += tiling.points * tiling.rows * vectors * _TRANSFORM
        task += (
            tiling.points * self.rows * vectors * (ceil_div(tile.inputs, self.inputs) - 1) * _CARRY
        )
        if 4 * tiling.points * self.rows * (tile.inputs + self.together * tile.span) > _L2:
            task *= 1.1
        tasks, splits = _all_threads(math.prod(self.tasks), self.target), math.prod(self.tasks[1:])
        if not self.shares_weights:
            return (task + weights * _WEIGHT_TRANSFORM) * tasks
        if 4 * weights * tile.lanes > _L2:
            task += weights * _MISS
        if self.weights is Weights.EXPANDED:
            return task * tasks + weights * splits * max(_COLD - self.rows * _PRODUCT, 0)
        return task * tasks + weights * splits * (_WEIGHT_TRANSFORM + 2 * _MISS)


def _name(tiling: Tiling) -> str:
    return f"winograd {tiling.down.outputs}x{tiling.across.outputs}"


@functools.lru_cache(maxsize=64)
def forward(
    problem: Problem, target: Target, weights: Weights, fallback: direct.Plan | stationary.Plan
) -> list[Forward]:
    """Remembered, since a layer is planned several times and has hundreds of options."""
    return list(_forward(problem, target, weights, fallback))


def _forward(
    problem: Problem, target: Target, weights: Weights, fallback: direct.Plan | stationary.Plan
) -> Iterator[Forward]:
    _, inputs, groups, outputs = problem.weight.shape
    if fallback.tile.along is not Lanes.OUTPUTS or may_be_causal(problem):
        return
    tile = tiles.along_outputs(target, groups, inputs, outputs)
    widths = {tile.group_panels, *(max(n // tile.width, 1) for n in (64, 128, 256))}
    common = fallback, target, weights
    for single in _tilings(problem, target):
        transformed = 4 * single.points * single.depth.kernel * inputs * tile.panels * tile.width
        chunk = tile.chunk(_OWN_WEIGHTS // (tile.width * single.depth.kernel))
        for tiling in _blockings(single, tile.rows, (12, 24, 48, 96, 192)):
            if 4 * tiling.points * tiling.input_frames * tiling.tiles * inputs > _MAX_BLOCK:
                continue
            # A block of few tiles does better with shorter register tiles than with spare rows.
            own = dataclasses.replace(tile, rows=even_size(tiling.rows, tile.rows))
            for panels in sorted({even_size(tile.group_panels, most) for most in widths}):
                if transformed <= _MAX_SHARED or weights is Weights.EXPANDED:
                    yield Forward(tiling, own, panels, True, inputs, *common)
                yield Forward(tiling, own, panels, False, chunk, *common)


@dataclasses.dataclass(frozen=True)
class Gradient:
    tiling: Tiling
    tile: Tile  # of one task's inputs and outputs
    chunks: tuple[int, int, int]  # groups, and the splits of a group's inputs and outputs
    parts: int
    target: Target

    @property
    def name(self) -> str:
        return _name(self.tiling)

    @property
    def cycles(self) -> float:
        tiling, tile = self.tiling, self.tile
        vectors = tile.panels * len(tile.starts)
        sums = tiling.points * tiling.depth.kernel * tile.inputs * vectors
        block = _input_cycles(tiling, tile, self.target) + sums * (tiling.rows * _PRODUCT + _MISS)
        block += tiling.points * tiling.rows * (_TRANSFORM * vectors + _POINT) * 0.75
        back = _TRANSFORM + (_MISS if 4 * sums * tile.lanes > _L2 else 0)
        task = ceil_div(math.prod(tiling.blocks), self.parts) * block + sums * back
        return task * _all_threads(self.parts * math.prod(self.chunks), self.target)


def gradient(problem: Problem, target: Target) -> Iterator[Gradient]:
    _, inputs, groups, outputs = problem.weight.shape
    # The guard needs some pixels that every tap reads.
    if any(window.out < window.span for window in problem.windows):
        return
    affordable = problem.spare_bytes // (4 * problem.weight.size)
    for most_inputs, most_outputs in ((32, 64), (64, 64), (64, 128)):
        own_inputs = min(even_size(inputs, most_inputs, target.lanes), inputs)
        own_outputs = min(even_size(outputs, most_outputs, target.lanes), outputs)
        tile = tiles.along_outputs(target, 1, own_inputs, own_outputs)
        chunks = groups, ceil_div(inputs, own_inputs), ceil_div(outputs, own_outputs)
        for single in _tilings(problem, target):
            if 4 * single.points * single.depth.kernel * own_inputs * own_outputs > _MAX_BLOCK:
                continue
            for tiling in _blockings(single, 1, (64,)):
                most_parts = min(math.prod(tiling.blocks), affordable)
                for parts in sorted({1, kernel.part_count(math.prod(chunks), most_parts, target)}):
                    yield Gradient(tiling, tile, chunks, parts, target)


def _blockings(single: Tiling, multiple: int, sizes: Sequence[int]) -> list[Tiling]:
    """Blocks of about each of `sizes` rows. More frames share more transforms of the input."""
    found = []
    for rows in sizes:
        is_flat = single.depth.kernel == 1 and single.frame_tiles >= rows
        for most_frames in (1,) if is_flat else (2, 4, 8, 16):
            frames = even_size(single.depth.out, most_frames)
            step = multiple // math.gcd(multiple, frames)
            count = even_size(single.frame_tiles, max(rows // frames, 2), step)
            count = min(count, single.frame_tiles)
            found.append(dataclasses.replace(single, tiles=count, frames=frames))
    return list(dict.fromkeys(found))
