"""The gradient of `lax`'s max pool, which finds each maximum again instead of keeping its index.

It chooses as XLA does: the first of equal maxima, and after a NaN whatever comes next.
"""

import dataclasses
import functools
import math
import operator
from typing import Any

import numpy as np

from jaxkernels._src.native import kernel, values
from jaxkernels._src.native.control import ceil_div, loop, pieces, when
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import index, unravel, where, within
from jaxkernels._src.windows import Sliding

# A window is written out tap by tap.
MAX_TAPS = 32


@dataclasses.dataclass(frozen=True)
class MaximumGradient:
    """Takes the cotangent and the image, which are channels-last."""

    axes: tuple[Sliding, ...]
    channels: int
    name = "max_pool gradient"

    def describe(self) -> Description:
        return Description()

    def results(self, *arrays: Shape) -> list[Shape]:
        sizes = (axis.size for axis in self.axes)
        pixels = math.prod(axis.size for axis in self.axes) * self.channels
        return [Shape((arrays[1].size // pixels, *sizes, self.channels), arrays[1].dtype)]

    def write(self, *refs: Any) -> None:
        g, x, gradient = refs
        g, x = g.reshape(-1, *(a.out for a in self.axes), self.channels), x.reshape(*gradient.shape)
        batch, channels, lanes = x.shape[0], x.shape[-1], kernel.target().lanes
        # Windows overlap, so a task owns some channels of a whole image.
        parts = min(ceil_div(2 * kernel.target().threads, batch), max(channels // lanes, 1))
        size = ceil_div(channels, parts * lanes) * lanes
        for task in kernel.parallel(batch * ceil_div(channels, size)):
            image, part = unravel(task, [batch, ceil_div(channels, size)])
            rest = channels % size
            for count, is_own in (
                (size, index(part) < channels // size),
                (rest, index(part) >= channels // size),
            ):
                if 0 < count <= channels:
                    with when(is_own):
                        own = (array[image].shift(part * size) for array in (g, x, gradient))
                        self._scatter(count, *own)

    def _scatter(self, channels: int, g: Ref, x: Ref, gradient: Ref) -> None:
        lanes, pitch = kernel.target().lanes, x.shape[-1]
        for position in loop(x.size // pitch):
            for channel, width in pieces(channels, lanes, unroll=4):
                gradient.shift(position * pitch).shift(channel).store(values.zeros(width))
        padding = kernel.table(np.full(channels, -np.inf, x.dtype))
        discarded = kernel.private(channels, dtype=x.dtype)
        for window in loop(g.size // pitch):
            place = unravel(window, g.shape[:-1])
            corner = tuple(i * a.stride - a.low for i, a in zip(place, self.axes, strict=True))
            taps = []
            for tap in np.ndindex(*(axis.kernel for axis in self.axes)):
                ends = zip(corner, tap, x.shape, strict=False)
                inside = functools.reduce(operator.and_, (within(i + t, n) for i, t, n in ends))
                offset = int(np.dot(tap, x.strides[:-1]))
                pixel, target = (array[corner].shift(offset) for array in (x, gradient))
                if any(axis.low > 0 or axis.overhang > 0 for axis in self.axes):
                    pixel, target = (
                        pixel.otherwise(inside, padding),
                        target.otherwise(inside, discarded),
                    )
                taps.append((pixel, target))
            for channel, width in pieces(channels, lanes):
                best, chosen = taps[0][0].shift(channel).load(width), values.zeros(width)
                for number, (pixel, _) in enumerate(taps[1:], start=1):
                    value = pixel.shift(channel).load(width)
                    stays = best >= value
                    best, chosen = where(stays, best, value), where(stays, chosen, float(number))
                cotangent = g.shift(window * pitch).shift(channel).load(width)
                for number, (_, target) in enumerate(taps):
                    target.shift(channel).add(where(chosen.equals(float(number)), cotangent, 0.0))
