"""A layer: an expression that gives its input, a core that sums products, and one for the sums."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol

import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxkernels._src.expr.expression import Expression
from jaxkernels._src.expr.input import Input
from jaxkernels._src.expr.output import Output
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive
from jaxkernels._src.native.primitive import Description, Shape
from jaxkernels._src.native.refs import Ref


class Core(Protocol):
    """A frozen dataclass of plain data. Only the sizes of its arrays matter, not their shapes."""

    @property
    def shape(self) -> tuple[int, ...]:
        """That of the sums."""

    @property
    def channel_axis(self) -> int: ...

    def input_rows(self, prologue: Expression) -> tuple[View, int] | None:
        """The view of the input that it stages, and its columns, if it gains from `prologue`."""

    def describe(self) -> Description: ...

    def write(self, x: Input, others: Sequence[Ref], output: Output) -> None: ...


@dataclasses.dataclass(frozen=True)
class Layer:
    """Takes the input or the prologue's operands, the core's other arrays, and the epilogue's."""

    name: str
    core: Core
    epilogue: Expression
    prologue: Expression | None = None

    def describe(self) -> Description:
        core, before = self.core.describe(), self.prologue.operations if self.prologue else []
        return core._replace(before=(*before, *core.before), after=tuple(self.epilogue.operations))

    def results(self, *arrays: Shape) -> list[Shape]:
        return [Shape(self.core.shape, jnp.dtype(dtype)) for dtype in self.epilogue.dtypes]

    def write(self, *refs: Any) -> None:
        first = len(self.prologue.operands) if self.prologue else 1
        last = len(refs) - len(self.epilogue.operands) - len(self.epilogue.results)
        x, output = Input(self.prologue, refs[:first]), Output.of(self.epilogue, refs[last:])
        self.core.write(x, refs[first:last], output)


def of(eqn: JaxprEqn | None) -> Layer | None:
    """The layer that `eqn` runs, if it does."""
    kernel = primitive.chosen(eqn)
    return kernel if isinstance(kernel, Layer) else None
