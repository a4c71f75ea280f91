"""How the taps of an output are combined: a weighted sum, a maximum, or a maximum's gradient."""

import functools
from collections.abc import Iterator, Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, loop, pieces
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import (
    Index,
    Operand,
    Value,
    call,
    fma,
    maximum,
    minimum,
    where,
    within,
)

# A vector of values, followed by their positions in the image if the reduction has those.
Element = Sequence[Value]

_FEWEST_VARYING = 3


class Term(NamedTuple):
    element: Element
    weight: Value | None = None


class Target(NamedTuple):
    """The positions that a result stands for: `size` of them from `first`."""

    first: Index
    size: int
    # Whether the terms come in the order of their positions.
    ordered: bool = True


class Reduction:
    # Whether unused taps must read zeros. Otherwise they may repeat a used tap.
    adds: ClassVar[bool] = False
    has_positions: ClassVar[bool] = False
    # Whether values stay 8 bits wide in registers. Otherwise they are float32.
    keeps_bytes: ClassVar[bool] = False

    def load(self, row: Ref, width: int) -> Value:
        if self.keeps_bytes:
            return row.load_stored(width)
        value = row.load(width)
        return value if value.is_float else value.to_float()

    def vector_width(self, size: int, registers: int = 1) -> int:
        return kernel.vector_width(size, registers * (4 if self.keeps_bytes else 1))

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        raise NotImplementedError

    def store(self, element: Element, count: Operand | None, results: Sequence[Ref]) -> None:
        """`count` is the divisor of a sum. For a maximum, it is 0 if the window is empty."""
        for result, value, empty in zip(results, element, (0.0, -1), strict=False):
            if count is not None and self.adds:
                value /= count
            elif isinstance(count, Value):
                value = where(count > 0.0, value, empty)
            if result.dtype == np.uint8:
                value = minimum(maximum(value, 0.0), 255.0).round().to_int()
            result.store(value)


class Sum(Reduction):
    adds = True

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        ((total,), first_weight), *others = terms
        total = total if first_weight is None else total * first_weight
        for (value,), weight in others:
            total = total + value if weight is None else fma(value, weight, total)
        return [total]


class Maximum(Reduction):
    """NaN propagates."""

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        values = [term.element[0] for term in terms]
        return [functools.reduce(lambda a, b: where(b.is_nan(), b, maximum(b, a)), values)]


class ByteMaximum(Reduction):
    keeps_bytes = True

    def __init__(self, *, is_signed: bool) -> None:
        self._intrinsic = "llvm.smax" if is_signed else "llvm.umax"

    def _larger(self, a: Value, b: Value) -> Value:
        return call(f"{self._intrinsic}.v{a.width}i8", a.element, a, b, width=a.width)

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        return [functools.reduce(self._larger, (term.element[0] for term in terms))]


class Argmax(Reduction):
    """The maximum and the position of the first element that equals it. NaN is the largest."""

    has_positions = True

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        (best, at), *others = (term.element for term in terms)
        for value, position in others:
            wins = ~(value <= best) & ~best.is_nan()
            if not target.ordered:
                wins |= (position < at) & (value.is_nan() | (value >= best))
            best, at = where(wins, value, best), where(wins, position, at)
        return [best, at]


class Route(Reduction):
    """The gradient of a maximum: the sum of the cotangents whose argmax lies in the target.

    That can be done for rows and then for columns, because the windows of one column have the
    same argmax if theirs lie in the same row.
    """

    adds = has_positions = True

    def fold(self, terms: Sequence[Term], target: Target) -> Element:
        def in_target(position: Value) -> Value:
            if target.size == 1:
                return position.equals(target.first)
            return within(position - target.first, target.size)

        (total, at), *others = (term.element for term in terms)
        total = where(in_target(at), total, 0.0)
        for value, position in others:
            total = where(in_target(position), total + value, total)
            at = where(in_target(position), position, at)
        return [total, at]


def varies(slots: int) -> bool:
    """Whether this number of taps is a parameter. Plain filters' are compiled in, for speed."""
    return kernel.serves_any_size() and slots not in (1, 2, 4)


def group_size(slots: int, most: int) -> int:
    """How many of `slots` to write out without a loop."""
    return min(most, _FEWEST_VARYING) if varies(slots) else most


def groups(slots: int, size: int) -> Iterator[list[Index]]:
    """The slots after the first `size`, in groups of `size`, as a machine loop."""
    if varies(slots):
        whole = kernel.number(slots - slots % size)
        for start in loop(size, whole, size):
            yield [start + i for i in range(size)]
        for start in loop(whole, kernel.number(slots)) if size > 1 else ():
            yield [start]
        return
    for start, count in pieces(max(slots - size, 0), size):
        yield [start + (size + i) for i in range(count)]


def fold_slots(
    reduction: Reduction, first: Sequence[Term], later: Iterator[Sequence[Term]], target: Target
) -> Element:
    """Folds the terms `first`, and then each group of terms in `later`, a machine loop."""
    totals = [Variable(value) for value in reduction.fold(first, target)]
    for terms in later:
        parts = [total.value for total in totals], reduction.fold(terms, target)
        for total, value in zip(totals, reduction.fold([*map(Term, parts)], target), strict=True):
            total.value = value
    return [total.value for total in totals]
