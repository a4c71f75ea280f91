"""Where each tap of a deformable convolution samples, and the samples' gradients."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence

import numpy as np

from jaxkernels._src.native import kernel, shuffles
from jaxkernels._src.native.control import loop, overlapping
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, minimum, unravel
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.sampler.native import corners, stencils


class Block:
    """The samples of up to `size` consecutive output pixels.

    `x` is `(N, *spatial, C)`. `offset` and `mask` have a row for each output pixel of the batch.
    """

    def __init__(self, spec: DeformSpec, x: Ref, offset: Ref, mask: Ref | None, size: int) -> None:
        self._spec, self._x, self._offset, self._mask = spec, x, offset, mask
        self._rank, self._samples = len(spec.conv.axes), spec.offset_groups * spec.taps
        self._channels = spec.conv.in_channels // spec.offset_groups
        self._table = corners.Table(size * self._samples, 2**self._rank, x.shape[-1])
        self._zeros = corners.zero_row(x)
        taps = np.indices(spec.conv.kernel).reshape(self._rank, -1)
        reaches = taps * np.array([axis.dilation for axis in spec.conv.axes])[:, None]
        self._reaches = kernel.table(np.tile(reaches, spec.offset_groups).astype(np.int32))

    def _stencils(self, i: Index) -> Iterator[tuple[Index, stencils.Stencil]]:
        """Vectors of the samples of pixel `i`, each with the number of its first."""
        pixel, rank, axes = self._first + i, self._rank, self._spec.conv.axes
        place = unravel(pixel % self._spec.pixels, self._spec.conv.outs)
        width = min(kernel.target().lanes, self._samples)
        for sample in overlapping(self._samples, width):
            interleaved, sides = self._offset[pixel, sample * rank].load(width * rank), []
            offsets = [interleaved[a::rank] for a in range(rank)]
            for a, axis in enumerate(axes):
                # The whole cells are added as integers, which keeps the offset's fraction exact.
                cell = self._reaches[a, sample].load(width) + (place[a] * axis.stride - axis.low)
                move = functools.partial(operator.add, cell)
                offset, near = stencils.drop_huge(offsets[a])
                pitch = math.prod(later.size for later in axes[a + 1 :])
                sides.append(stencils.taps(offset, near, axis.size, pitch, move=move))
            scale = self._mask[pixel, sample].load(width) if self._mask else 1.0
            yield sample, stencils.Stencil(sides, offsets, scale)

    def locate(self, first: Index, count: Index) -> None:
        """Moves to the `count` pixels from `first`."""
        self._first = first
        for i in loop(count):
            for sample, stencil in self._stencils(i):
                self._table.store(i * self._samples + sample, stencil)

    def sample(
        self, i: Index, taps: Sequence[Index], first: Index, count: int, result: Ref
    ) -> None:
        """Fills a row of `result` for each tap in a range, with `count` channels from `first`.

        Unless that is all of them, it may also write up to a vector before and after each row.
        """
        size, lanes = self._channels, min(kernel.target().lanes, self._channels)
        whole = count == self._spec.conv.in_channels
        image = self._x[(self._first + i) // self._spec.pixels]
        for tap in loop(taps[0], taps[1]):
            for group in loop(first // size, (first + (count - 1)) // size + 1):
                number, start = i * self._samples + group * self._spec.taps + tap, group * size
                sample = self._table.sample(number, image.shift(start), self._zeros)
                row = result[tap - taps[0]].shift(start - first)
                if whole:
                    channels = overlapping(size, lanes, unroll=4)
                else:
                    low, high = -minimum(start - first, 0), minimum(first + count - start, size)
                    channels = (minimum(c, size - lanes) for c in loop(low, high, lanes))
                for c in channels:
                    row.shift(c).store(sample.read(c, lanes))

    def spread(self, i: Index, tap: Index, change: Ref, dx: Ref, unread: Ref) -> None:
        """The transpose of `sample` for one tap: adds its cotangent `change` to the image `dx`.

        It keeps what `store_gradients` needs.
        """
        size, table = self._channels, self._table
        image = self._x[(self._first + i) // self._spec.pixels]
        for group in loop(self._spec.offset_groups):
            number, start = i * self._samples + group * self._spec.taps + tap, group * size
            sample = table.sample(number, image.shift(start), self._zeros)
            table.keep_dots(number, sample.dots(change.shift(start), size))
            table.sample(number, dx.shift(start), unread).add(change.shift(start), size)

    def store_gradients(self, i: Index, d_offset: Ref, d_mask: Ref | None) -> None:
        """Those of a pixel's offsets and mask, once all its taps are spread."""
        for sample, stencil in self._stencils(i):
            dots = self._table.dots(i * self._samples + sample, stencil.width)
            positions, scale = stencil.gradients(dots)
            d_offset[self._first + i, sample * self._rank].store(shuffles.interleave(positions))
            if d_mask:
                d_mask[self._first + i, sample].store(scale)
