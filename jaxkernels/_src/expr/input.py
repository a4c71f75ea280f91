"""A layer's input, and the ways in which its rows are staged for the products."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from jaxkernels._src.expr import rows
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.native.control import loop
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, minimum


@dataclasses.dataclass(frozen=True)
class Input:
    """One array, or the result of an expression whose operands are the `arrays`."""

    expression: Expression | None
    arrays: Sequence[Ref]

    @property
    def array(self) -> Ref:
        assert self.expression is None
        return self.arrays[0]

    def stager(self, columns: int) -> Callable[[Index, Index, Callable[[Index], Ref]], None]:
        """Within a task, a function that computes `count` rows from `first` on.

        It stores the `i`th of them in the row `destination(i)`.
        """
        assert self.expression
        block = rows.RowBlock(self.expression, self.arrays, columns)

        def stage(first: Index, count: Index, destination: Callable[[Index], Ref]) -> None:
            for start in loop(0, count, block.height):

                def store(_: int, row: Index, column: Index, value: Value, at: Any = start) -> None:
                    destination(at + row).shift(column).store(value)

                block.run(first + start, minimum(count - start, block.height), store)

        return stage
