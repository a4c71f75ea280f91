"""What each pooling window covers along one axis, and what its average divides by."""

import math

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments, data_format
from jaxkernels._src.pool.spec import AdaptiveSpec, PoolSpec
from jaxkernels._src.taps import Taps
from jaxkernels._src.windows import Sliding


def real_elements(axis: Sliding) -> npt.NDArray[np.int64]:
    """How many taps of each window lie in the input."""
    return _taps_within(axis, 0, axis.stop)


def divisors(spec: PoolSpec) -> list[npt.NDArray[np.int64]]:
    """For each axis, its factor of every window's divisor."""
    if spec.divisor == "valid":
        counts = [real_elements(axis) for axis in spec.axes]
    elif spec.divisor == "padded":
        counts = [_taps_within(axis, -axis.low, axis.size + axis.high) for axis in spec.axes]
    elif spec.divisor == "window":
        counts = [np.full(axis.out, axis.kernel) for axis in spec.axes]
    else:
        counts = [np.full(a.out, 1 if i else spec.divisor) for i, a in enumerate(spec.axes)]
    # An empty window sums to 0, and stays 0.
    return [np.maximum(count, 1) for count in counts]


def sliding(spec: PoolSpec) -> dict[int, Taps]:
    positions = data_format.spatial_axes(len(spec.axes) + 2, spec.channels_first)
    for axis in spec.axes:
        arguments.check_table(f"x with a window of {axis.kernel}", axis.size, axis.out, axis.kernel)
    factors = [None] * len(spec.axes) if spec.divisor is None else divisors(spec)
    tables = {}
    for position, axis, factor in zip(positions, spec.axes, factors, strict=True):
        index = _starts(axis)[:, None] + np.arange(axis.kernel) * axis.dilation
        used = (index >= 0) & (index < axis.stop)
        tables[position] = Taps.from_slots(axis.size, index, used, factor)
    return tables


def adaptive(spec: AdaptiveSpec, *, average: bool) -> dict[int, Taps]:
    positions = data_format.spatial_axes(len(spec.sizes) + 2, spec.channels_first)
    for size, out in zip(spec.sizes, spec.outs, strict=True):
        longest = (size + 2 * out - math.gcd(size, out) - 1) // out
        arguments.check_table(f"x with size={spec.outs}", size, out, longest)
    tables = {}
    for position, size, out in zip(positions, spec.sizes, spec.outs, strict=True):
        edges = np.arange(out + 1) * size
        starts, stops = edges[:-1] // out, -(-edges[1:] // out)
        index = starts[:, None] + np.arange((stops - starts).max())
        divisor = stops - starts if average else None
        tables[position] = Taps.from_slots(size, index, index < stops[:, None], divisor)
    return tables


def _starts(axis: Sliding) -> npt.NDArray[np.int64]:
    return np.arange(axis.out) * axis.stride - axis.low


def _taps_within(axis: Sliding, start: int, stop: int) -> npt.NDArray[np.int64]:
    before_start, before_stop = (
        np.clip(-((_starts(axis) - edge) // axis.dilation), 0, axis.kernel)
        for edge in (start, stop)
    )
    counts: npt.NDArray[np.int64] = np.maximum(before_stop - before_start, 0)
    return counts
