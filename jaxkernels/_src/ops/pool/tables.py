"""What each pooling window covers along one axis, and what its average divides by."""

import math
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments, data_format
from jaxkernels._src.ops.pool.spec import AdaptiveSpec, PoolSpec
from jaxkernels._src.taps.table import Taps
from jaxkernels._src.windows import Sliding

# The most divisors of one axis that become a constant of the program.
_MAX_EMBEDDED = 1 << 14


def real_elements(axis: Sliding) -> npt.NDArray[np.int64]:
    """How many taps of each window lie in the input."""
    counts: npt.NDArray[np.int64] = _taps_within(axis, 0, axis.stop)
    return counts


def may_be_empty(axis: Sliding) -> bool:
    """False if every window is sure to have a real element. It takes no time on a long axis."""
    last_start = axis.reach - axis.span - axis.low
    return axis.span <= axis.low or last_start >= axis.stop or axis.dilation > axis.stop


def divisors(spec: PoolSpec, *, compact: bool = False) -> list[Any]:
    """For each axis, its factor of every window's divisor.

    With `compact`, a constant factor has one element, and the program computes a long axis's.
    """

    def factor(i: int, axis: Sliding) -> Any:
        if spec.divisor not in ("valid", "padded"):
            value = axis.kernel if spec.divisor == "window" else 1 if i else spec.divisor
            return np.full(1 if compact else axis.out, value)
        xp = jnp if compact and axis.out > _MAX_EMBEDDED else np
        edges = (0, axis.stop) if spec.divisor == "valid" else (-axis.low, axis.size + axis.high)
        # An empty window sums to 0, and stays 0.
        return xp.maximum(_taps_within(axis, *edges, xp), 1)

    return [factor(i, axis) for i, axis in enumerate(spec.axes)]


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


def _starts(axis: Sliding, xp: ModuleType = np) -> Any:
    return xp.arange(axis.out) * axis.stride - axis.low


def _taps_within(axis: Sliding, start: int, stop: int, xp: ModuleType = np) -> Any:
    # A window of one tap may have a dilation beyond int32.
    dilation = min(axis.dilation, axis.span)
    before_start, before_stop = (
        xp.clip(-((_starts(axis, xp) - edge) // dilation), 0, axis.kernel) for edge in (start, stop)
    )
    return xp.maximum(before_stop - before_start, 0)
