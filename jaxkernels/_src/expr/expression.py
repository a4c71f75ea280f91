"""An expression: typed steps over strided operands, for each of some rows and columns.

It is plain data, read from a jaxpr that is also its XLA form. It may run on a layer's input, on its
sums, or by itself as a sweep. The columns are an image's channels, and the rows its pixels.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxkernels._src.graph.views import View
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index

# Each gives one value for a row, from all its columns.
REDUCTIONS = ("reduce_max", "reduce_min", "reduce_sum")
# Results that multiply a step's values by a matrix, and sum along the rows or down the columns.
ROW_PRODUCT, COLUMN_PRODUCT = "row_product", "column_product"
PRODUCTS = ("dot_general", ROW_PRODUCT, COLUMN_PRODUCT)


class Step(NamedTuple):
    # The name of a JAX primitive, or "sums", "operand" or "constant".
    operation: str
    dtype: str
    # Earlier steps.
    inputs: tuple[int, ...] = ()
    # An operand's number; a constant in hexadecimal, so that NaN equals NaN; the column at which
    # each part of a concatenation starts; the size of a product's third axis; or the primitive's
    # own parameter.
    detail: Any = None


class Operand(NamedTuple):
    """Where in an array a row starts, and the step from one column to the next: 0 or 1.

    One side of a matrix product has a third axis, with the stride `inner`, and any `stride`.
    """

    rows: View
    stride: int
    inner: int = 0
    # Two axes of columns, along one of which it repeats, as a bias for each row or each column of
    # a square of keys does. Such an operand is spread out in scratch before it is read.
    spread: View | None = None

    @property
    def is_same_for_all_rows(self) -> bool:
        return not any(self.rows.strides)

    def is_all_of(self, size: int, positions: int) -> bool:
        """Whether it holds the whole of an array of that `size`, in the order of the positions."""
        return size == positions and self == self.whole(self.rows.size, size // self.rows.size)

    def row(self, array: Ref, number: Index) -> Ref:
        return array.shift(self.rows.at(number))

    @classmethod
    def whole(cls, rows: int, columns: int) -> "Operand":
        return cls(View.along([(rows, columns)]).merged, 1)


@dataclasses.dataclass(frozen=True)
class Expression:
    steps: tuple[Step, ...]
    operands: tuple[Operand, ...] = ()
    results: tuple[int, ...] = (0,)

    @classmethod
    def storing(cls, dtype: object) -> "Expression":
        """What a layer does to its sums if nothing follows it: it rounds them."""
        return cls((Step("sums", str(dtype)),))

    @property
    def dtypes(self) -> list[str]:
        return [self.steps[result].dtype for result in self.results]

    @property
    def operations(self) -> list[str]:
        names = (step.operation for step in self.steps if step.inputs)
        return [part for n in names for part in (("mul", "add") if n == "multiply_add" else [n])]

    @functools.cached_property
    def is_per_row(self) -> list[bool]:
        """For each step, whether it has one value for a whole row."""
        found: list[bool] = []
        for step in self.steps:
            if step.operation == "operand":
                found.append(not self.operands[step.detail].stride)
            else:
                is_wide = step.operation in ("sums", "concatenate", "dot_general")
                is_narrow = step.operation in REDUCTIONS or all(found[i] for i in step.inputs)
                found.append(is_narrow and not is_wide)
        return found


def needed(steps: Sequence[Step], results: Iterable[int], known: Iterable[int] = ()) -> list[int]:
    """The steps that it takes to compute `results` from the `known` ones, in order."""
    found, stops = set(results), set(known)
    for i in range(max(found, default=0), -1, -1):
        if i in found and i not in stops:
            found.update(steps[i].inputs)
    return sorted(found - stops)
