"""Sizes and tables that a kernel reads as it runs, so that one machine code serves many shapes."""

import numpy as np

from jaxkernels._src.native import ir, refs
from jaxkernels._src.native.ir import I64
from jaxkernels._src.native.values import Value

_MOST_NUMBERS = 128


class Parameters:
    """A block of memory: numbers, in the order in which they are asked for, and then tables."""

    def __init__(self) -> None:
        self._numbers, self._count = np.zeros(_MOST_NUMBERS, np.int64), 0
        self._tables = bytearray()

    def number(self, block: Value, number: int) -> Value:
        """It is loaded where the function starts, which keeps the load out of every loop."""
        self._numbers[self._count] = number
        function = ir.current()
        place = function.run_first(f"getelementptr {I64}, {block}, {I64} {self._count}")
        self._count += 1
        return Value(function.run_first(f"load {I64}, ptr {place}"), I64)

    def table(self, block: Value, data: bytes) -> Value:
        offset = self.number(block, self._numbers.nbytes + len(self._tables))
        self._tables += data + bytes(-len(data) % refs.CACHE_LINE)
        return refs.moved(block, offset)

    def __bytes__(self) -> bytes:
        return self._numbers.tobytes() + self._tables
