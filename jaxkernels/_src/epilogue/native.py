"""Runs an epilogue on sums that are still in registers, and stores its results."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxkernels._src.epilogue import evaluation, operations
from jaxkernels._src.epilogue.program import Operand, Program
from jaxkernels._src.native import copies, ir, kernel
from jaxkernels._src.native.control import loop
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value

# An epilogue of more steps is run in a loop, not written out for each vector of a register tile.
_MAX_UNROLLED = 10


@dataclasses.dataclass(frozen=True)
class Output:
    """Where a kernel's sums go. Its results and its tensor operands are all laid out alike.

    No result shares memory with an operand, so a place may be stored more than once.
    """

    program: Program
    operands: Sequence[Ref]
    results: Sequence[Ref]

    @classmethod
    def of(cls, program: Program, arrays: Sequence[Ref]) -> "Output":
        """`arrays` are the program's operands and then its results."""
        return cls(program, arrays[: len(program.operands)], arrays[len(program.operands) :])

    @property
    def places(self) -> Ref:
        """A view like the results' that has no memory: its addresses count elements from 0."""
        nowhere = Ref.to(Value("null", ir.POINTER), [], np.uint8, checked=False)
        return nowhere.view(self.results[0].shape, self.results[0].strides)

    def viewed(self, view: Callable[[Ref], Ref]) -> "Output":
        """With `view` applied to each result and tensor operand."""
        return Output(self.program, self._with_tensors(view), [*map(view, self.results)])

    def _with_tensors(self, change: Callable[[Ref], Ref]) -> list[Ref]:
        kinds = zip(self.operands, self.program.operands, strict=True)
        return [change(ref) if kind is Operand.TENSOR else ref for ref, kind in kinds]

    @contextlib.contextmanager
    def row_major(self) -> Iterator["Output"]:
        """The same in row-major order, for the stages inside. Other stages copy, if need be."""
        operands = self._with_tensors(copies.contiguous)
        with contextlib.ExitStack() as stack:
            results = [stack.enter_context(copies.written_contiguously(r)) for r in self.results]
            yield Output(self.program, operands, results)

    def store(self, sums: Value, place: Ref, channel: Index, *, one_channel: bool = False) -> None:
        """Finishes a vector at one of `places`. Its lanes are the channels from `channel` on."""
        offset = place.base.cast("ptrtoint", ir.I64)

        def at_place(ref: Ref) -> Ref:
            return ref.shift(offset).shift(place.displacement)

        def load(number: int | None) -> Value:
            if number is None:
                return sums
            ref, kind = self.operands[number], self.program.operands[number]
            if kind is Operand.TENSOR:
                return at_place(ref).load(sums.width)
            if kind is Operand.SCALAR:
                return ref.load().broadcast(sums.width)
            return ref.shift(channel).load(1 if one_channel else sums.width).broadcast(sums.width)

        found = evaluation.run(self.program.steps, self.program.results, sums.width, load)
        for ref, value in zip(self.results, found, strict=True):
            at_place(ref).store(value)

    def store_tile(
        self,
        rows: Sequence[Sequence[Value]],
        starts: Sequence[int],
        locate: Callable[[Index], tuple[Ref, Index]],
        *,
        one_channel: bool = False,
    ) -> None:
        """Finishes a register tile, row by row in order.

        `locate(m)` is the place and the channel of row `m`, from which its vectors lie `starts` on.
        """

        def store_row(m: Index, row: Sequence[Value]) -> None:
            place, channel = locate(m)
            for start, sums in zip(starts, row, strict=True):
                first = channel if one_channel else channel + start
                self.store(sums, place.shift(start), first, one_channel=one_channel)

        names = self.program.operations
        if len(names) <= _MAX_UNROLLED and operations.COSTLY.keys().isdisjoint(names):
            for m, row in enumerate(rows):
                store_row(m, row)
            return
        lanes = rows[0][0].width
        waiting = kernel.private(len(rows), len(starts), lanes)
        for m, row in enumerate(rows):
            for v, sums in enumerate(row):
                waiting[m, v].store(sums)
        for number in loop(len(rows)):
            store_row(number, [waiting[number, v].load(lanes) for v in range(len(starts))])
