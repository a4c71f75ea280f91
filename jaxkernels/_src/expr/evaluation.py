"""Computes the steps of an expression on vectors in a kernel's registers.

A step's bits depend on its inputs alone, and not on the kernel or on the other steps.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from jaxkernels._src.expr import operations
from jaxkernels._src.expr.expression import Step
from jaxkernels._src.native import refs, values
from jaxkernels._src.native.values import Index, Value


class Evaluation:
    """`given` has the value of each step that is not to be computed, such as an operand.

    All lanes lie in one part of any concatenation: that which holds `column`.
    """

    def __init__(
        self,
        steps: Sequence[Step],
        width: int,
        given: Callable[[int], Value | None],
        column: Index = 0,
    ) -> None:
        self._steps, self._width, self._given, self._column = steps, width, given, column
        self._found: dict[int, Value] = {}

    def value(self, i: int) -> Value:
        """It is rounded to the step's type."""
        if i not in self._found:
            step, given = self._steps[i], self._given(i)
            value = self._compute(step) if given is None else given
            is_exact = step.operation in operations.EXACT and step.dtype in operations.FLOATS
            is_rounded = step.operation != "sums" and (
                is_exact or given is not None or not step.inputs
            )
            self._found[i] = value if is_rounded else refs.rounded(value, jnp.dtype(step.dtype))
        return self._found[i]

    def _float(self, i: int) -> float | None:
        step = self._steps[i]
        is_number = step.operation == "constant" and step.dtype in operations.FLOATS
        value = float.fromhex(step.detail) if is_number else math.nan
        return None if math.isnan(value) else value

    def _compute(self, step: Step) -> Value:
        name = step.operation
        if name == "constant":
            number = float.fromhex(step.detail)
            return values.constant(operations.element(step.dtype), number, self._width)
        if name == "concatenate":
            return self.value(step.inputs[sum(start <= self._column for start in step.detail) - 1])
        if name in ("max", "min"):
            for a, b in (step.inputs, step.inputs[::-1]):
                if (limit := self._float(b)) is not None:
                    return operations.with_limit(name, self.value(a), limit)
        if name == "div" and 1e-30 < abs(divisor := self._float(step.inputs[1]) or 0) < 1e30:
            return self.value(step.inputs[0]) * (1 / divisor)  # As XLA does.
        arguments = [*map(self.value, step.inputs)]
        function = operations.find(name, arguments[0].element)
        assert function, name
        return function(*arguments, *[step.detail] * (step.detail is not None))
