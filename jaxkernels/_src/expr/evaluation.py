"""Computes the steps of an elementwise program on vectors in a kernel's registers."""

import collections
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from jaxkernels._src.expr import operations
from jaxkernels._src.expr.program import Step
from jaxkernels._src.native import functions, ir, refs, values
from jaxkernels._src.native.values import Value, fma


def run(
    steps: Sequence[Step], results: Sequence[int], width: int, load: Callable[[Any], Value]
) -> list[Value]:
    """The `results`, which are not yet rounded if they are only stored.

    `load` gives the operand of a number, and for `None` the sums.
    """
    uses = collections.Counter(i for step in steps for i in step.inputs)
    found: list[Value] = []

    def number(i: int) -> float | None:
        is_number = steps[i].operation == "constant"
        value = float.fromhex(str(steps[i].detail)) if is_number else math.nan
        return None if math.isnan(value) else value

    def compute(step: Step) -> Value:
        name, arguments = step.operation, [found[i] for i in step.inputs]
        if name in ("sums", "operand"):
            return load(step.detail)
        if name == "constant":
            element = ir.I1 if step.dtype == "bool" else ir.F32
            return values.constant(element, float.fromhex(str(step.detail)), width)
        if name == "integer_pow":
            return operations.integer_power(arguments[0], int(step.detail or 0))
        if name == "convert_element_type":
            return operations.convert(arguments[0], step.dtype)
        for a, b in (step.inputs, step.inputs[::-1]) if len(step.inputs) == 2 else ():
            # As XLA does, a product that is only added is not rounded first.
            is_product = steps[a].operation == "mul" and steps[a].dtype == "float32"
            if name in ("add", "add_any") and is_product and uses[a] == 1:
                left, right = steps[a].inputs
                return fma(found[left], found[right], found[b])
            # One instruction, since only one side can be NaN.
            if name in ("max", "min") and (limit := number(b)) is not None:
                return (functions.at_least if name == "max" else functions.at_most)(found[a], limit)
        if name == "div" and 1e-30 < abs(divisor := number(step.inputs[1]) or 0) < 1e30:
            return arguments[0] * (1 / divisor)  # As XLA does, too.
        return (operations.ON_FLOATS.get(name) or operations.ON_BOOLEANS[name])(*arguments)

    for i, step in enumerate(steps):
        value = compute(step)
        is_exact = step.operation in ("operand", "constant") or not uses[i]
        found.append(value if is_exact else refs.rounded(value, jnp.dtype(step.dtype)))
    return [found[i] for i in results]
