"""Tap tables: which input positions each output of one axis reads, and with what weight."""

import dataclasses
import functools
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments


@dataclasses.dataclass(frozen=True, eq=False)
class Taps:
    """A sparse matrix: `y[i] = sum(weight[i] * x[index[i]]) / divisor[i]`.

    A weight of 0 marks an unused slot, whose value must not reach the result even if it is NaN.
    Its index repeats a used slot of the row, so that a maximum needs no mask.
    """

    size: int
    index: npt.NDArray[np.int32]
    weight: npt.NDArray[np.float64]
    divisor: npt.NDArray[Any] | None = None

    @classmethod
    def from_slots(
        cls,
        size: int,
        index: npt.NDArray[Any],
        weight: npt.NDArray[Any],
        divisor: npt.NDArray[Any] | None = None,
    ) -> Self:
        """From `(out, slots)` tables, whose unused slots may point anywhere."""
        needed = (weight != 0).any(axis=0)
        needed[0] |= not needed.any()
        index, weight = index[:, needed], weight[:, needed]
        used = weight != 0
        first = np.take_along_axis(index, used.argmax(axis=1, keepdims=True), axis=1)
        index = np.where(used, index, first.clip(0, size - 1))
        return cls(size, index.astype(np.int32), weight.astype(np.float64), divisor)

    @classmethod
    def from_entries(
        cls,
        shape: tuple[int, int],
        rows: npt.NDArray[Any],
        columns: npt.NDArray[Any],
        values: npt.NDArray[Any],
    ) -> Self:
        """From the entries of an `(out, size)` matrix. Entries at one place are added."""
        out, size = shape
        rows, columns, values = (a.ravel() for a in np.broadcast_arrays(rows, columns, values))
        places, inverse = np.unique(rows.astype(np.int64) * size + columns, return_inverse=True)
        values = np.bincount(inverse, values, len(places))
        rows, columns = np.divmod(places[values != 0], size)
        slots = np.arange(len(rows)) - np.searchsorted(rows, rows)
        width = int(slots.max(initial=0)) + 1
        # Only here is the width of a transposed table known.
        arguments.check_table("the resizing of x, or its gradient,", size, out, width)
        index = np.zeros((out, width), np.int32)
        weight = np.zeros(index.shape)
        index[rows, slots], weight[rows, slots] = columns, values[values != 0]
        return cls.from_slots(size, index, weight)

    @classmethod
    def identity(cls, size: int) -> Self:
        return cls.from_slots(size, np.arange(size)[:, None], np.ones((size, 1)))

    @property
    def out(self) -> int:
        return len(self.index)

    @property
    def slots(self) -> int:
        return int(self.index.shape[1])

    @property
    def only_selects(self) -> bool:
        """Whether each output is a copy of one input."""
        undivided = self.divisor is None or bool((self.divisor == 1).all())
        return self.slots == 1 and bool((self.weight == 1).all()) and undivided

    @property
    def is_identity(self) -> bool:
        if self.size != self.out or not self.only_selects:
            return False
        return np.array_equal(self.index[:, 0], np.arange(self.size))

    @functools.cached_property
    def transposed(self) -> "Taps":
        """For each input position, the outputs that read it: a scatter written as a gather."""
        weight = self.weight if self.divisor is None else self.weight / self.divisor[:, None]
        outputs = np.arange(self.out)[:, None]
        return Taps.from_entries((self.size, self.out), self.index, outputs, weight)
