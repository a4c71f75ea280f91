"""Tap tables as constants of a kernel."""

import dataclasses
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import ceil_div
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Operand, Value
from jaxkernels._src.taps.native.reductions import varies
from jaxkernels._src.taps.table import Taps

_Table = npt.NDArray[Any]
# Larger tables of lanes would push the image out of L2, or take long to build.
_MAX_LANES, _MAX_LANES_CONSIDERED = 1 << 15, 1 << 20


def product(a: Any, b: Any) -> Any:
    """Of two factors, where `None` stands for 1."""
    return b if a is None else a if b is None else a * b


@dataclasses.dataclass(frozen=True)
class _Normalised:
    """`Taps` whose unused slots repeat the nearest used one, less what the reduction ignores."""

    index: _Table
    weight: _Table | None
    # See `Reduction.store`.
    count: _Table | None
    filled: _Table

    @classmethod
    def of(cls, taps: Taps, adds: bool) -> Self:
        filled = (taps.weight != 0).any(axis=1)
        weight = taps.weight.astype(np.float32) if adds and (taps.weight != 1).any() else None
        count = taps.divisor if adds else filled
        count = None if count is None or (count == 1).all() else count.astype(np.float32)
        return cls(np.maximum.accumulate(taps.index, axis=1), weight, count, filled)

    @property
    def has_gaps(self) -> bool:
        return self.weight is not None and not self.weight.all()


class Axis:
    """One axis, read a tap at a time."""

    def __init__(self, taps: Taps, adds: bool) -> None:
        self.size, self.out, self.slots = taps.size, taps.out, taps.slots
        self._tables = tables = _Normalised.of(taps, adds)
        self.has_gaps = tables.has_gaps

        def by_slot(table: _Table) -> Ref:
            return kernel.strided(kernel.table(table), axes=int(varies(taps.slots)))

        self._index = by_slot(tables.index)
        self._weight = None if tables.weight is None else by_slot(tables.weight)
        self._count = None if tables.count is None else kernel.table(tables.count)

    def tap(self, output: Index, slot: Index) -> tuple[Value, Value | None]:
        weight = self._weight[output, slot].load() if self._weight else None
        return self._index[output, slot].load(), weight

    def count(self, output: Index) -> Operand | None:
        counts = self._tables.count
        # A constant power of two spares the division.
        if counts is not None and counts.all() and (counts == counts[0]).all():
            return float(counts[0])
        return self._count[output].load() if self._count else None


@dataclasses.dataclass(frozen=True)
class Permutations:
    """An axis of few channels, read a vector of outputs at a time from a flat row.

    A slot of a vector picks its lanes from `span` neighbouring vectors of inputs. Vectors that do
    so alike share a pattern, and most tables have only a few.
    """

    width: int
    span: int
    has_gaps: bool
    # For each vector of outputs: its first input, and its pattern.
    starts: _Table
    patterns: _Table
    # For each pattern and slot: how much later its inputs start, or `None` for not at all.
    shifts: _Table | None
    # `(patterns, slots, width)`.
    lanes: _Table
    weights: _Table | None
    # `(patterns, width)`.
    counts: _Table | None

    @classmethod
    def of(cls, taps: Taps, adds: bool, channels: int) -> Self | None:
        size = taps.out * channels
        width = kernel.vector_width(size)
        if width < 4 or size * taps.slots > _MAX_LANES_CONSIDERED:
            return None
        tables = _Normalised.of(taps, adds)
        firsts = np.minimum(np.arange(0, size, width), size - width)
        outputs, channel = np.divmod(firsts[:, None] + np.arange(width), channels)
        sources = tables.index[outputs].swapaxes(1, 2) * channels + channel[:, None]
        filled = tables.filled[outputs][:, None]
        lowest = np.where(filled, sources, sources.max(axis=2, keepdims=True)).min(axis=2)
        starts = lowest.min(axis=1)

        def lanes_from(first: _Table) -> tuple[int, _Table]:
            lanes = np.where(filled, sources - first[..., None], 0).astype(np.int32)
            return ceil_div(int(lanes.max()) + 1, width), lanes

        (span, lanes), together = lanes_from(lowest), lanes_from(starts[:, None])
        shifts: _Table | None = (lowest - starts[:, None]).astype(np.int32)
        if together[0] == span:
            shifts, lanes = None, together[1]
        weights = None if tables.weight is None else tables.weight[outputs].swapaxes(1, 2)
        parts = shifts, lanes, weights, None if tables.count is None else tables.count[outputs]
        rows = [part.reshape(len(firsts), -1).astype(float) for part in parts if part is not None]
        _, kept, patterns = np.unique(np.hstack(rows), True, True, axis=0)
        if len(kept) * taps.slots * width > _MAX_LANES:
            return None
        vectors = starts.astype(np.int32), patterns.astype(np.int32)
        distinct: list[Any] = [None if part is None else part[kept] for part in parts]
        return cls(width, span, tables.has_gaps, *vectors, *distinct)
