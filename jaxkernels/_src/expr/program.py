"""An epilogue: the elementwise program that a kernel applies to its sums before it stores them.

It is plain data, read from the jaxpr that follows the kernel. That jaxpr is its XLA form.
"""

import dataclasses
import enum
from typing import NamedTuple


class Operand(enum.Enum):
    """What an epilogue may read besides the sums."""

    SCALAR = enum.auto()
    CHANNELS = enum.auto()  # one value for each channel
    TENSOR = enum.auto()  # one value for each sum, in the same order, as a residual has


class Step(NamedTuple):
    # The name of a JAX primitive, or "sums", "operand" or "constant".
    operation: str
    dtype: str
    # Earlier steps.
    inputs: tuple[int, ...] = ()
    # An operand's number, an integer power, or a constant in hexadecimal, so that NaN equals NaN.
    detail: int | str | None = None


@dataclasses.dataclass(frozen=True)
class Program:
    steps: tuple[Step, ...]
    operands: tuple[Operand, ...] = ()
    # The steps that are stored.
    results: tuple[int, ...] = (0,)

    @classmethod
    def storing(cls, dtype: object) -> "Program":
        """The epilogue that only rounds."""
        return cls((Step("sums", str(dtype)),))

    @property
    def dtypes(self) -> list[str]:
        return [self.steps[result].dtype for result in self.results]

    @property
    def operations(self) -> list[str]:
        return [step.operation for step in self.steps if step.inputs]
