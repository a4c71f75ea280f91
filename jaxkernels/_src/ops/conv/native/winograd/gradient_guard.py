"""Decides whether Winograd's algorithm may give the weights' gradient.

Its rounding error grows with the magnitude of each input tile times that of its cotangents. A
direct sum's grows only with the pairs that meet at a tap. The first can be far larger, as beside an
outlier that the loss ignores. One check looks at each channel over all its pixels, and the other at
each tile over all its channels.
"""

import functools
import math
import operator

from jaxkernels._src.native import copies, kernel, shuffles, values
from jaxkernels._src.native.control import Variable, loop, when
from jaxkernels._src.native.ir import F32
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, add_up, fma, maximum, unravel, where, within
from jaxkernels._src.ops.conv.native.winograd import statistics
from jaxkernels._src.ops.conv.native.winograd.tiling import Tiling

# How far the tiles' bound on the error may exceed a tap's own. On even data that ratio is 36, the
# pixels of a tile, and sixteen times that is allowed.
_GUARD_RATIO = 576.0
# Below this total magnitude, no transform overflows.
_LARGEST = 1e30
# The error is at most about this, times the 4-norms of an input's and of a cotangent's channel.
_ROUNDING = 4e-6
# The error that is allowed, over the sum of |x| under a tap times the cotangent's mean size.
_ALLOWED = 1e-4


def check_channels(tiling: Tiling, x: Ref, g: Ref, unsafe: Ref) -> None:
    """Stages that store 1 if some pair of channels needs a direct sum, and else 0.

    A pair needs one if its error could be too large. It also does if both channels have one sign,
    or both hold only whole numbers, since a direct sum keeps those properties.
    """
    windows = tiling.depth, tiling.down.axis, tiling.across.axis

    def is_inner(row: Index) -> Value:
        """Whether every tap reads a pixel. Only those count towards the size of a tap's window."""
        _, *place = unravel(row, x.shape[:-1])
        return functools.reduce(
            operator.and_,
            (
                within(i + (w.low - w.span + 1), max(w.out - w.span + 1, 0))
                for i, w in zip(place, windows, strict=True)
            ),
        )

    def measure(value: Value, _: Value) -> tuple[list[Value], list[Value]]:
        return [abs(value)], [value, -value, abs(value - value.round())]

    def measure_input(value: Value, inside: Value) -> tuple[list[Value], list[Value]]:
        (size,), maxima = measure(value, inside)
        return [size, where(inside, size, 0.0)], maxima

    of_x = statistics.of_columns(x.reshape(1, -1, x.shape[-1]), measure_input, 2, 3, is_inner)
    of_g = statistics.of_columns(g.reshape(1, -1, g.shape[-1]), measure, 1, 3)
    for _ in kernel.parallel(1):
        (x_peak, *x_kinds), (g_peak, *g_kinds) = _worst(of_x), _worst(of_g)
        is_safe = x_peak * g_peak * float(g.size // g.shape[-1]) <= _ALLOWED / _ROUNDING
        for of_input, of_cotangent in zip(x_kinds, g_kinds, strict=True):
            is_safe &= (of_input * of_cotangent).equals(0.0)
        unsafe.store(where(is_safe, 0, 1))


def _worst(channels: statistics.Statistics) -> list[Value]:
    """Over the channels: the greatest 4-norm over sum, and whether any is one-signed or whole."""
    lanes = channels.partial.shape[-1]
    worst = [Variable(values.zeros(lanes)) for _ in range(3)]
    for vector in channels.vectors():
        *sizes, highest, lowest, fraction = channels.read(vector)
        largest = maximum(highest, lowest)
        # An input's outlier may meet a cotangent of 0, so it does not count towards its window.
        size = maximum(sizes[1] - largest, 0.0) if len(sizes) > 1 else sizes[0]
        peak = (sizes[0] / largest).sqrt().sqrt() * (largest / size)
        kinds = (highest.equals(0.0) | lowest.equals(0.0), fraction.equals(0.0))
        found = [where(peak < math.inf, peak, math.inf), *(k.cast("uitofp", F32) for k in kinds)]
        for total, value in zip(worst, found, strict=True):
            total.value = where(sizes[0].equals(0.0), total.value, maximum(value, total.value))
    return [shuffles.largest(total.value) for total in worst]


class TileBounds:
    """Sums a task's bounds: one for each tap, one for each frame's tiles, and the magnitude."""

    def __init__(self, tiling: Tiling) -> None:
        self._tiling = tiling
        self._window = tiling.depth.kernel, tiling.down.axis.kernel, tiling.across.axis.kernel
        self._taps = kernel.private(*self._window, tiling.down.outputs)
        self._tiles = kernel.private(tiling.depth.kernel + 1)
        copies.clear(self._taps)
        copies.clear(self._tiles)

    def add(self, samples: Ref, cotangents: Ref) -> None:
        tiling, (depth, height, width) = self._tiling, self._window
        down, across = tiling.down, tiling.across
        for row in loop(tiling.rows):
            g = [cotangents[row, j].load(down.outputs) for j in range(across.outputs)]
            g_total = shuffles.totals([add_up(g)])
            for frame in loop(depth):
                x = samples[row + frame * tiling.tiles]
                columns = [x[j].load(down.points) for j in range(across.points)]
                x_total = shuffles.totals([add_up(columns)])
                self._tiles[frame].add(x_total * g_total)
                self._tiles[depth].add(x_total + g_total)
                for i in loop(height):
                    shifted = [x[j, i].load(down.outputs) for j in range(across.points)]
                    for j in range(width):
                        total = self._taps[frame, i, j].load(down.outputs)
                        for a, b in zip(g, shifted[j:], strict=False):
                            total = fma(a, b, total)
                        self._taps[frame, i, j].store(total)

    def store(self, bounds: Ref) -> None:
        taps = self._taps.reshape(-1, self._tiling.down.outputs)
        for tap in loop(taps.shape[0]):
            bounds[tap].store(shuffles.totals([taps[tap].load(taps.shape[1])]))
        for i in loop(self._tiles.size):
            bounds[taps.shape[0] + i].store(self._tiles[i].load())


def unsafe_tiles(tiling: Tiling, bounds: Ref) -> Value:
    """How many taps of how many chunks fail the bounds that `TileBounds` has stored."""
    (parts, chunks, _), depth = bounds.shape, tiling.depth.kernel
    taps = depth * tiling.down.axis.kernel * tiling.across.axis.kernel
    failures = Variable(0)
    for chunk in loop(chunks):
        for tap in loop(taps):
            columns = tap, taps + tap // (taps // depth), taps + depth
            totals = [Variable(values.zeros(1)) for _ in columns]
            for part in loop(parts):
                for total, column in zip(totals, columns, strict=True):
                    total.value += bounds[part, chunk, column].load()
            own, tiled, magnitude = (total.value for total in totals)
            is_safe = (own * _GUARD_RATIO >= tiled) & (tiled < _LARGEST) & (magnitude < _LARGEST)
            with when(~is_safe):
                failures.value += 1
    return failures.value
