"""Chooses, from shapes alone, which axes use Winograd and how large a block is."""

import dataclasses
import itertools
import math

from jax import lax

from jaxkernels._src import blocks
from jaxkernels._src.conv import winograd
from jaxkernels._src.conv_spec import ConvSpec
from jaxkernels._src.windows import Sliding

# Blocks of 2^19 to 2^22 elements ran within 10% of each other, as long as a product had enough
# rows to pay for reading its weights.
_BLOCK_ELEMENTS = 1 << 20
_MIN_ROWS = 192
_MAX_BLOCK_ELEMENTS = 3 << 20
# Nanoseconds on two cores, fitted to 37 plans of six layers; most came within 25% of the fit.
_MULTIPLY_NS = 0.014
_TRANSFORM_NS = 0.8
_UNFOLD_NS = 0.5
# Groups with products this short multiply in a fused loop: 11 ms for 28 with 8 groups of 16.
MAX_UNROLLED_DEPTH = 16


@dataclasses.dataclass(frozen=True)
class Tiling:
    """One axis of a block: `tiles` tiles of `tile` outputs. A tile of 1 is direct convolution."""

    axis: Sliding
    tile: int
    tiles: int

    @property
    def points(self) -> int:
        """Independent matrix products along this axis."""
        return 1 if self.tile == 1 else self.tile + 2

    @property
    def taps(self) -> int:
        """Taps that this axis adds to each product's contraction."""
        return self.axis.kernel if self.tile == 1 else 1

    @property
    def out(self) -> int:
        return min(self.tile * self.tiles, self.axis.out)

    @property
    def span(self) -> int:
        """Inputs that a block reads."""
        return (self.tile * self.tiles - 1) * self.axis.stride + self.axis.span


Plan = tuple[Tiling, ...]


def choose(spec: ConvSpec, batch: int) -> Plan:
    def tile_sizes(axis: Sliding) -> tuple[int, ...]:
        suits = (axis.kernel, axis.stride, axis.dilation) == (3, 1, 1)
        return (1, *winograd.TILES) if suits and allows_winograd(spec) else (1,)

    plans = (blocked(spec, batch, tile) for tile in itertools.product(*map(tile_sizes, spec.axes)))
    return min(plans, key=lambda plan: cost(spec, batch, plan))


def allows_winograd(spec: ConvSpec) -> bool:
    """Not under `HIGHEST`, nor under a dot algorithm, which spells out the rounding it wants."""
    if isinstance(spec.precision, tuple):
        return lax.Precision.HIGHEST not in spec.precision
    return spec.precision in (None, lax.DotAlgorithmPreset.DEFAULT)


def blocked(spec: ConvSpec, batch: int, tile: tuple[int, ...]) -> Plan:
    """Fills a block from the last axis backwards."""
    single = [Tiling(axis, size, 1) for axis, size in zip(spec.axes, tile, strict=True)]
    if all(t.tile == 1 and t.axis.span <= t.axis.stride for t in single):
        # No input is read twice, so the whole is no larger than the image.
        return tuple(dataclasses.replace(t, tiles=t.axis.out) for t in single)
    width = max(math.prod(t.taps for t in single) * spec.in_channels, spec.out_channels)
    per_row = math.prod(t.points for t in single) * width
    elements = min(max(_BLOCK_ELEMENTS, _MIN_ROWS * per_row), _MAX_BLOCK_ELEMENTS)
    room = elements // (per_row * batch)
    plan = []
    for tiling in reversed(single):
        tiles = blocks.even_size(-(-tiling.axis.out // tiling.tile), room)
        plan.append(dataclasses.replace(tiling, tiles=tiles))
        room //= tiles
    return tuple(reversed(plan))


def cost(spec: ConvSpec, batch: int, plan: Plan) -> float:
    """The estimated time of a forward pass."""
    count = math.prod(-(-t.axis.out // t.out) for t in plan)
    points = math.prod(t.points for t in plan)
    rows = batch * math.prod(t.tiles for t in plan)
    depth = math.prod(t.taps for t in plan) * spec.in_channels // spec.groups
    weights = points * depth * spec.out_channels
    inputs, outputs = [t.span for t in plan], [t.out for t in plan]
    kernel = list(spec.kernel)
    transformed, transformed_weights = math.prod(inputs) * spec.in_channels, 0
    for i, t in enumerate(plan):
        if t.tile > 1:
            inputs[i] = outputs[i] = t.points * t.tiles
            kernel[i] = t.points
            transformed += math.prod(inputs) * spec.in_channels
            transformed += math.prod(outputs) * spec.out_channels
            transformed_weights += math.prod(kernel) * spec.in_channels * spec.out_channels
    unfolded = points * rows * depth * spec.groups if any(t.taps > 1 for t in plan) else 0
    block = (
        _MULTIPLY_NS * rows * weights
        + _TRANSFORM_NS * (batch * transformed + weights)
        + _UNFOLD_NS * unfolded
    )
    return count * block + _TRANSFORM_NS * transformed_weights / spec.groups
