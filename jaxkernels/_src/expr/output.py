"""Runs an epilogue on sums that are still in registers, and stores its results."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkernels._src.expr import operations, rows
from jaxkernels._src.expr.evaluation import Evaluation
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.native import copies, ir, kernel, shuffles
from jaxkernels._src.native.control import even_size, overlapping
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value

# An epilogue of more steps is run in a loop, not written out for each vector of a register tile.
_MAX_UNROLLED = 10
# The vectors that such a loop takes at once. One alone would wait for each step's result.
_INTERLEAVED = 6


class _Vector(NamedTuple):
    sums: Value
    place: Ref
    channel: Index


def _at(ref: Ref, place: Ref) -> Ref:
    return ref.shift(place.base.cast("ptrtoint", ir.I64)).shift(place.displacement)


@dataclasses.dataclass(frozen=True)
class Output:
    """Where a kernel's sums go. Its results and its tensor operands are all laid out alike.

    No result shares memory with an operand, so a place may be stored more than once.
    """

    expression: Expression
    operands: Sequence[Ref]
    results: Sequence[Ref]

    @classmethod
    def of(cls, expression: Expression, arrays: Sequence[Ref]) -> "Output":
        """`arrays` are the expression's operands and then its results."""
        count = len(expression.operands)
        return cls(expression, arrays[:count], arrays[count:])

    def _is_tensor(self, number: int) -> bool:
        operand, size = self.expression.operands[number], self.operands[number].size
        return not operand.is_same_for_all_rows and operand.is_all_of(size, self.results[0].size)

    @property
    def places(self) -> Ref:
        """A view like the results' that has no memory: its addresses count elements from 0."""
        nowhere = Ref.to(Value("null", ir.POINTER), [], np.uint8, checked=False)
        return nowhere.view(self.results[0].shape, self.results[0].strides)

    @property
    def tensors(self) -> list[Ref]:
        return [ref for i, ref in enumerate(self.operands) if self._is_tensor(i)]

    def prefetch_tensors(self, place: Ref, channels: int) -> None:
        """Lets a residual arrive from memory while the sums for `place` are computed."""
        for ref in self.tensors:
            _at(ref, place).prefetch(channels)

    def viewed(self, view: Callable[[Ref], Ref]) -> "Output":
        """With `view` applied to each result and tensor operand."""
        return Output(self.expression, self._with_tensors(view), [*map(view, self.results)])

    def _with_tensors(self, change: Callable[[Ref], Ref]) -> list[Ref]:
        return [change(ref) if self._is_tensor(i) else ref for i, ref in enumerate(self.operands)]

    @contextlib.contextmanager
    def row_major(self) -> Iterator["Output"]:
        """The same in row-major order, for the stages inside. Other stages copy, if need be."""
        operands = self._with_tensors(copies.contiguous)
        with contextlib.ExitStack() as stack:
            results = [stack.enter_context(copies.written_contiguously(r)) for r in self.results]
            yield Output(self.expression, operands, results)

    def store(self, sums: Value, place: Ref, channel: Index) -> None:
        """Finishes a vector at one of `places`. Its lanes are the channels from `channel` on."""
        self._finish([_Vector(sums, place, channel)], {}, one_channel=False)

    def _finish(
        self, vectors: Sequence[_Vector], loaded: dict[Any, Value], *, one_channel: bool
    ) -> None:
        """They are computed as one wide vector, so that their instructions alternate.

        `loaded` keeps per-channel operands for later rows. After a store, LLVM would load again.
        """
        lanes, steps = vectors[0].sums.width, self.expression.steps

        def load_one(number: int | None, vector: _Vector) -> Value:
            if number is None:
                # Short sums of integers are taken in float32, which holds them exactly.
                is_whole = vector.sums.is_float and steps[0].dtype == "int32"
                return vector.sums.cast("fptosi", ir.I32) if is_whole else vector.sums
            ref, operand = self.operands[number], self.expression.operands[number]
            if self._is_tensor(number):
                return rows.load(_at(ref, vector.place), lanes)
            row: Index = 0
            if not operand.is_same_for_all_rows:
                element = vector.place.base.cast("ptrtoint", ir.I64) + vector.place.displacement
                row = element // (self.results[0].size // operand.rows.size)
            if (key := (number, str(row), str(vector.channel))) not in loaded:
                ref = operand.row(ref, row).shift(vector.channel if operand.stride else 0)
                is_wide = operand.stride and not one_channel
                loaded[key] = rows.load(ref, lanes if is_wide else 1).broadcast(lanes)
            return loaded[key]

        def given(i: int) -> Value | None:
            if steps[i].operation not in ("sums", "operand"):
                return None
            parts = [load_one(steps[i].detail, vector) for vector in vectors]
            return shuffles.concatenate([*parts, *parts[: count - len(parts)]])

        # LLVM 22 has misplaced lanes of a vector of 24. It drops the work on the spare ones.
        count = 1 << (len(vectors) - 1).bit_length()
        evaluation = Evaluation(steps, lanes * count, given)
        found = [*map(evaluation.value, self.expression.results)]
        for ref, value in zip(self.results, found, strict=True):
            for i, vector in enumerate(vectors):
                _at(ref, vector.place).store(value[i * lanes : (i + 1) * lanes])

    def store_tile(
        self,
        rows: Sequence[Sequence[Value]],
        starts: Sequence[int],
        locate: Callable[[Index], tuple[Ref, Index]],
        *,
        one_channel: bool = False,
    ) -> None:
        """Finishes a register tile. Where its rows share a place, the last one counts.

        `locate(m)` is the place and the channel of row `m`, from which its vectors lie `starts` on.
        """

        def placed(m: Index, row: Sequence[Value]) -> list[_Vector]:
            place, channel = locate(m)
            return [
                _Vector(sums, place.shift(start), channel if one_channel else channel + start)
                for start, sums in zip(starts, row, strict=True)
            ]

        names = self.expression.operations
        if len(names) <= _MAX_UNROLLED and operations.COSTLY.keys().isdisjoint(names):
            loaded: dict[Any, Value] = {}
            for column in zip(*itertools.starmap(placed, enumerate(rows)), strict=True):
                for vector in column:
                    self._finish([vector], loaded, one_channel=one_channel)
            return
        lanes = rows[0][0].width
        dtype = "float32" if rows[0][0].is_float else "int32"
        waiting = kernel.private(len(rows), len(starts), lanes, dtype=dtype)
        for m, row in enumerate(rows):
            for v, sums in enumerate(row):
                waiting[m, v].store(sums)
        together = even_size(len(rows), _INTERLEAVED // len(starts))
        for first in overlapping(len(rows), together):
            vectors = [
                vector
                for m in (first + i for i in range(together))
                for vector in placed(m, [waiting[m, v].load(lanes) for v in range(len(starts))])
            ]
            self._finish(vectors, {}, one_channel=one_channel)
