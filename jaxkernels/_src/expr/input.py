"""A layer's input, and the ways in which its rows are staged for the products."""

import dataclasses
from collections.abc import Callable, Sequence

from jaxkernels._src.expr import rows
from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index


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
        return lambda first, count, destination: block.run(first, count, [rows.into(destination)])
