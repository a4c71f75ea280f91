"""Scalars and vectors in registers. Arithmetic on them appends instructions to a function.

Floats are float32. Integer scalars are int64, and integer vectors int32. A vector may have any
width, and a scalar beside a vector is broadcast.
"""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, overload

import numpy as np

from jaxkernels._src.native import ir
from jaxkernels._src.native.ir import F16, F32, I1, I32, I64, VOID, shaped


def constant(element: str, number: float, width: int = 1) -> Value:
    if element in (F32, F16):
        # LLVM spells a float as the bits of the double that equals it.
        name = "0x" + struct.pack(">d", np.float32(number)).hex()
    else:
        name = str(int(number))
    return Value(name if width == 1 else f"splat ({element} {name})", element, width)


def compute(instruction: str, element: str, width: int = 1) -> Value:
    """The result of an instruction that depends on its operands alone."""
    return Value(ir.current().compute(instruction), element, width)


def call(name: str, result: str, *arguments: Value, width: int = 1) -> Value:
    """Calls an LLVM intrinsic or a function of the C library."""
    function, kind = ir.current(), shaped(result, width)
    function.module.declare(name, kind, [argument.type for argument in arguments])
    instruction = f"call {kind} @{name}({', '.join(map(str, arguments))})"
    if result != VOID:
        return Value(function.run(instruction), result, width)
    function.append(instruction)
    return Value("", VOID)


def _aligned(*operands: Operand) -> list[Value]:
    """The operands, all of one type."""
    known = [operand for operand in operands if isinstance(operand, Value)]
    element, width = known[0].element if known else I64, max((v.width for v in known), default=1)
    element = I32 if element == I64 and width > 1 else element
    return [
        x.broadcast(width) if isinstance(x, Value) else constant(element, x, width)
        for x in operands
    ]


def _arithmetic(
    on_ints: str, on_floats: str = "", *, swap: bool = False
) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        a, b = _aligned(other, self) if swap else _aligned(self, other)
        name = on_floats if self.is_float else on_ints
        return compute(f"{name} {a}, {b.name}", a.element, a.width)

    return method


def _comparison(on_ints: str, on_floats: str = "") -> Callable[[Operand, Operand], Value]:
    def compare(left: Operand, right: Operand) -> Value:
        a, b = _aligned(left, right)
        name = f"fcmp {on_floats}" if a.is_float else f"icmp {on_ints}"
        return compute(f"{name} {a}, {b.name}", I1, a.width)

    return compare


class Value:
    """Comparisons with NaN are false. `//` and `%` take only numbers that are not negative."""

    __slots__ = ("element", "name", "width")
    # Makes NumPy's scalars defer to the operators below.
    __array_ufunc__ = None

    def __init__(self, name: str, element: str, width: int = 1) -> None:
        self.name, self.element, self.width = name, element, width

    @property
    def type(self) -> str:
        return shaped(self.element, self.width)

    @property
    def is_float(self) -> bool:
        return self.element == F32

    def __str__(self) -> str:
        """As an instruction's operand."""
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", swap=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", swap=True)
    __floordiv__, __rfloordiv__ = _arithmetic("udiv"), _arithmetic("udiv", swap=True)
    __mod__, __rmod__ = _arithmetic("urem"), _arithmetic("urem", swap=True)
    __and__, __or__, __xor__ = _arithmetic("and"), _arithmetic("or"), _arithmetic("xor")
    __lshift__, __rshift__ = _arithmetic("shl"), _arithmetic("lshr")
    __lt__, __le__ = _comparison("slt", "olt"), _comparison("sle", "ole")
    __gt__, __ge__ = _comparison("sgt", "ogt"), _comparison("sge", "oge")
    equals = _comparison("eq", "oeq")

    def __invert__(self) -> Value:
        return self ^ -1

    def __neg__(self) -> Value:
        return compute(f"fneg {self}", F32, self.width) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is unknown until it runs; use when() or where()")

    def __getitem__(self, lanes: int | slice | Sequence[int]) -> Value:
        """One lane as a scalar, or any choice of lanes as a vector."""
        if isinstance(lanes, slice):
            lanes = range(self.width)[lanes]
        return shuffle(self, self, [lanes] if isinstance(lanes, int) else lanes)

    def cast(self, instruction: str, element: str) -> Value:
        """Converts each lane with one of LLVM's instructions, such as `trunc` or `bitcast`."""
        return compute(
            f"{instruction} {self} to {shaped(element, self.width)}", element, self.width
        )

    def reinterpreted(self, element: str) -> Value:
        """The same bits, as more or fewer lanes of another type."""
        width = self.width * ir.BITS[self.element] // ir.BITS[element]
        if element == self.element:
            return self
        return compute(f"bitcast {self} to {shaped(element, width)}", element, width)

    def broadcast(self, width: int) -> Value:
        if self.width == width:
            return self
        assert self.width == 1, f"widths {self.width} and {width} differ"
        return (self.cast("trunc", I32) if self.element == I64 else self)[[0] * width]

    def padded(self, width: int, filler: float = 0) -> Value:
        """These lanes, and then `filler`."""
        rest = constant(self.element, filler, self.width)
        return shuffle(self, rest, [min(lane, self.width) for lane in range(width)])

    def floor(self) -> Value:
        return intrinsic("floor", self)

    def ceil(self) -> Value:
        return intrinsic("ceil", self)

    def sqrt(self) -> Value:
        return intrinsic("sqrt", self)

    def round(self) -> Value:
        """To the nearest whole number; halves go to the even one."""
        return intrinsic("rint", self)

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def to_int(self) -> Value:
        """Drops the fraction. The value must be finite and fit."""
        return self.cast("fptosi", I64 if self.width == 1 else I32)

    def to_float(self) -> Value:
        return self if self.is_float else self.cast("sitofp", F32)

    def to_one(self) -> Value:
        """1.0 where a comparison holds, and else 0.0."""
        return self.cast("uitofp", F32)

    def permute(self, lanes: Value) -> Value:
        """The lanes that the integers `lanes` name. LLVM makes one instruction of this."""
        result = constant(self.element, 0, lanes.width)
        for i in range(lanes.width):
            lane = compute(f"extractelement {lanes}, i32 {i}", I32)
            picked = compute(f"extractelement {self}, {lane}", self.element)
            result = compute(
                f"insertelement {result}, {picked}, i32 {i}", self.element, lanes.width
            )
        return result

    def any(self) -> Value:
        """Whether a comparison holds in some lane."""
        return ~compute(f"bitcast {self} to i{self.width}", f"i{self.width}").equals(0)

    def all(self) -> Value:
        """Whether a comparison holds in every lane."""
        return ~(~self).any()


Index: TypeAlias = int | Value
Operand: TypeAlias = float | Value


def intrinsic(name: str, *operands: Operand) -> Value:
    arguments = _aligned(*operands)
    width = arguments[0].width
    return call(
        f"llvm.{name}.{'f32' if width == 1 else f'v{width}f32'}", F32, *arguments, width=width
    )


def index(number: Index) -> Value:
    return number if isinstance(number, Value) else constant(I64, int(number))


def zeros(width: int) -> Value:
    return constant(F32, 0.0, width)


def iota(width: int) -> Value:
    """The integers from 0."""
    return index(0) if width == 1 else _lane_numbers(tuple(range(width)))


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """`a * b + c`, in one instruction where there is one. Nothing else is ever fused."""
    return intrinsic("fmuladd", a, b, c)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    first, second = (x.broadcast(max(x.width, condition.width)) for x in _aligned(a, b))
    return compute(f"select {condition}, {first}, {second}", first.element, first.width)


@overload
def minimum(a: Value, b: Operand) -> Value: ...
@overload
def minimum(a: Index, b: Index) -> Index: ...
def minimum(a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    return where(a < b, a, b) if isinstance(a, Value) or isinstance(b, Value) else min(a, b)


@overload
def maximum(a: Value, b: Operand) -> Value: ...
@overload
def maximum(a: Index, b: Index) -> Index: ...
def maximum(a: Any, b: Any) -> Any:
    """`b` if either is NaN."""
    return where(a > b, a, b) if isinstance(a, Value) or isinstance(b, Value) else max(a, b)


def add_up(terms: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, terms)


def within(position: Index, size: Index) -> Value:
    """`0 <= position < size`."""
    return _comparison("ult")(position, size)


def unravel(flat: Index, sizes: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of `flat`, which must be less than the product of `sizes`."""
    coordinates: list[Index] = []
    for size in reversed(sizes[1:]):
        if isinstance(size, int) and size == 1:
            coordinates.append(0)
        else:
            coordinates.append(flat % size)
            flat = flat // size
    return [flat, *reversed(coordinates)]


def shuffle(a: Value, b: Value, lanes: Sequence[int]) -> Value:
    """Picks from the lanes of `a` followed by those of `b`, which is as wide."""
    if list(lanes) == list(range(a.width)):
        return a
    if len(lanes) == 1:
        source = a if lanes[0] < a.width else b
        if a.width == 1:
            return source
        scalar = compute(f"extractelement {source}, i32 {lanes[0] % a.width}", a.element)
        return scalar.cast("sext", I64) if a.element == I32 else scalar
    vectors = [str(a), str(b)]
    if a.width == 1:
        single = f"<1 x {a.element}>"
        vectors = [f"{single} {ir.current().compute(f'bitcast {x} to {single}')}" for x in vectors]
    picks = _lane_numbers(tuple(lanes))
    return compute(f"shufflevector {', '.join(vectors)}, {picks}", a.element, len(lanes))


@functools.lru_cache(maxsize=1024)
def _lane_numbers(lanes: tuple[int, ...]) -> Value:
    return Value(f"<{', '.join(f'i32 {lane}' for lane in lanes)}>", I32, len(lanes))
