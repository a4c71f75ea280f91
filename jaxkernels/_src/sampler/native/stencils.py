"""Which pixels a vector of samples reads, with what weights, and how those change as it moves."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxkernels._src.native import values
from jaxkernels._src.native.values import Index, Operand, Value, fma, where, within
from jaxkernels._src.sampler.stencils import CUBIC_COEFFICIENT, HUGE


class Tap(NamedTuple):
    """`offset` counts pixels, and means nothing unless the tap is `inside` the image."""

    offset: Value
    inside: Value
    weight: Operand
    # The derivative of `weight` by the position.
    slope: Operand = 0.0


def drop_huge(position: Value) -> tuple[Value, Value]:
    """`position` with 0 for what is NaN or would overflow an index, and where it was neither."""
    near = abs(position) < HUGE
    return where(near, position, 0.0), near


def _cubic(fraction: Value) -> list[tuple[Operand, Operand]]:
    a = CUBIC_COEFFICIENT

    def inner(d: Value, sign: float) -> tuple[Value, Value]:
        return ((a + 2) * d - (a + 3)) * d * d + 1.0, (3 * (a + 2) * d - 2 * (a + 3)) * d * sign

    def outer(d: Value, sign: float) -> tuple[Value, Value]:
        return (d - 1.0) * (d - 2.0) * (d - 2.0) * a, (3.0 * d - 4.0) * (d - 2.0) * (a * sign)

    before, after = fraction, 1.0 - fraction
    return [outer(before + 1.0, 1), inner(before, 1), inner(after, -1), outer(after + 1.0, -1)]


def taps(
    position: Value,
    near: Value,
    size: Index,
    pitch: Index,
    method: str = "linear",
    move: Callable[[Value], Value] = lambda cell: cell,
) -> list[Tap]:
    """The taps on an axis of `size` cells, `pitch` pixels apart. `move` is applied to each cell."""
    whole = position.round() if method == "nearest" else position.floor()
    fraction = position - whole
    # Each tap's weight and slope.
    factors: Sequence[tuple[Operand, Operand]] = [(1.0, 0.0)]
    if method == "linear":
        factors = [(1.0 - fraction, -1.0), (fraction, 1.0)]
    elif method == "cubic":
        factors = _cubic(fraction)
    cells = [move(whole.to_int() + (i - (len(factors) - 1) // 2)) for i in range(len(factors))]
    return [
        Tap(cell * pitch, near & within(cell, size), *factor)
        for cell, factor in zip(cells, factors, strict=True)
    ]


def weighted_sum(terms: Sequence[Value], weights: Sequence[Operand]) -> Value:
    total = terms[0] * weights[0]
    for term, weight in zip(terms[1:], weights[1:], strict=True):
        total = fma(term, weight, total)
    return total


class Stencil(NamedTuple):
    """The taps of each axis, for points at `coordinates`. The samples are multiplied by `scale`.

    A point with a NaN coordinate reads no pixel, so it gets no gradient, but its weights are NaN.
    """

    axes: Sequence[Sequence[Tap]]
    coordinates: Sequence[Value]
    scale: Operand = 1.0

    @property
    def width(self) -> int:
        return self.axes[0][0].offset.width

    def corners(self) -> list[Tap]:
        """Every choice of one tap from each axis, in row-major order."""
        is_nan = functools.reduce(operator.or_, (c.is_nan() for c in self.coordinates))
        corners, scale = [], where(is_nan, values.zeros(self.width) + math.nan, self.scale)
        for choice in itertools.product(*self.axes):
            offsets, inside, weights, _ = zip(*choice, strict=True)
            corners.append(
                Tap(
                    functools.reduce(operator.add, offsets),
                    functools.reduce(operator.and_, inside),
                    functools.reduce(operator.mul, weights, scale),
                )
            )
        return corners

    def gradients(self, dots: Sequence[Value]) -> tuple[list[Value], Value]:
        """Those of the position along each axis and of `scale`, from each corner weight's."""
        inside = [where(c.inside, dot, 0.0) for c, dot in zip(self.corners(), dots, strict=True)]

        def blend(differentiated: int | None) -> Value:
            terms = inside
            for axis, side in reversed(list(enumerate(self.axes))):
                factors = [tap.slope if axis == differentiated else tap.weight for tap in side]
                starts = range(0, len(terms), len(side))
                terms = [weighted_sum(terms[i : i + len(side)], factors) for i in starts]
            return terms[0]

        return [blend(axis) * self.scale for axis in range(len(self.axes))], blend(None)
