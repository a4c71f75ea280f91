"""Computes the steps of an expression on vectors in a kernel's registers.

A step's bits depend on its inputs alone, and not on the kernel or on the other steps.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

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
            is_stored = given is not None and step.operation != "sums"
            is_rounded = is_exact or is_stored or step.operation == "constant"
            self._found[i] = value if is_rounded else refs.rounded(value, jnp.dtype(step.dtype))
        return self._found[i]

    def _float(self, i: int) -> float | None:
        step = self._steps[i]
        is_number = step.operation == "constant" and step.dtype in operations.FLOATS
        value = float.fromhex(step.detail) if is_number else math.nan
        return None if math.isnan(value) else value

    def _limit(self, step: Step) -> tuple[int, float] | None:
        """For `max` or `min` with a number, the other input and that number."""
        for a, b in (step.inputs, step.inputs[::-1]) if step.operation in ("max", "min") else ():
            if (limit := self._float(b)) is not None:
                return a, limit
        return None

    def _quantized(self, i: int, dtype: str) -> Value:
        """A float as a narrow integer. Its limits and its rounding take one instruction each."""
        low, high, rounds = float(jnp.iinfo(dtype).min), float(jnp.iinfo(dtype).max), False
        while self._given(i) is None:
            step = self._steps[i]
            is_even = (step.operation, step.detail) == ("round", lax.RoundingMethod.TO_NEAREST_EVEN)
            if found := self._limit(step):
                i, limit = found[0], min(max(found[1], low), high)
                low, high = (limit, high) if step.operation == "max" else (low, limit)
            elif is_even and not rounds and low.is_integer() and high.is_integer():
                i, rounds = step.inputs[0], True
            elif step.operation == "min" and low == 0:
                # A limit for each channel, as after `relu6`. If it is NaN, it becomes 0.
                x, limits = map(self.value, step.inputs)
                highs = values.minimum(values.maximum(limits, low), high)
                return operations.to_integer(x, low, highs, rounds=rounds)
            else:
                break
        return operations.to_integer(self.value(i), low, high, rounds=rounds)

    def _compute(self, step: Step) -> Value:
        name = step.operation
        if name == "constant":
            number = float.fromhex(step.detail)
            return values.constant(operations.element(step.dtype), number, self._width)
        if name == "concatenate":
            return self.value(step.inputs[sum(start <= self._column for start in step.detail) - 1])
        if found := self._limit(step):
            return operations.with_limit(name, self.value(found[0]), found[1])
        is_narrowing = name == "convert_element_type" and step.dtype in ("int8", "uint8", "int16")
        if is_narrowing and self._steps[step.inputs[0]].dtype in operations.FLOATS:
            return self._quantized(step.inputs[0], step.dtype)
        if name == "div" and 1e-30 < abs(divisor := self._float(step.inputs[1]) or 0) < 1e30:
            return self.value(step.inputs[0]) * (1 / divisor)  # As XLA does.
        arguments = [*map(self.value, step.inputs)]
        function = operations.find(name, arguments[0].element)
        assert function, name
        return function(*arguments, *[step.detail] * (step.detail is not None))
