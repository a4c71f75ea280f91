"""JAX's elementwise primitives, on vectors in a kernel's registers.

Each gives the bits that XLA gives for NaN, infinities and the sign of zero. Floats of every type
are float32 in a register, and integers int32.
"""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxkernels._src.native import functions, values
from jaxkernels._src.native.ir import F32, I1, I32
from jaxkernels._src.native.values import Value, constant, fma, where

FLOATS = ("float32", "bfloat16", "float16")
INTEGERS = ("int32", "int16", "int8", "uint8")


def element(dtype: str) -> str:
    """The type of a register's lanes."""
    return F32 if dtype in FLOATS else I32 if dtype in INTEGERS else I1


def _larger(a: Value, b: Value) -> Value:
    return values.intrinsic("maximum", a, b) if a.is_float else values.maximum(a, b)


def _smaller(a: Value, b: Value) -> Value:
    return values.intrinsic("minimum", a, b) if a.is_float else values.minimum(a, b)


def with_limit(name: str, x: Value, limit: float) -> Value:
    """`max` or `min` with a number, which takes fewer instructions, since only `x` can be NaN."""
    if limit == 0 and (math.copysign(1, limit) > 0) == (name == "max"):
        # The limit wins a tie between zeros of both signs.
        return where(x <= 0.0 if name == "max" else x >= 0.0, limit, x)
    return (functions.at_least if name == "max" else functions.at_most)(x, limit)


def _integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1.0 / _integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(x.element, 1, x.width)
    root = _integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _round(x: Value, method: int) -> Value:
    if method == lax.RoundingMethod.TO_NEAREST_EVEN:
        return x.round()
    return functions.with_sign((abs(x) + 0.49999997).floor(), x)


def _convert(x: Value, dtype: str) -> Value:
    """Rounding or wrapping to a narrower type of the same kind is left to the caller."""
    if dtype == "bool":
        return x if x.element == I1 else ~x.equals(0)
    if dtype in FLOATS:
        return x if x.is_float else x.cast("uitofp" if x.element == I1 else "sitofp", F32)
    if not x.is_float:
        return x.cast("zext", I32) if x.element == I1 else x
    limits = jnp.iinfo(dtype)
    # No float32 equals the largest int32.
    whole = to_integer(x, limits.min, float(min(limits.max, 2**31 - 128)), rounds=False)
    return where(x >= 2.0**31, limits.max, whole) if dtype == "int32" else whole


def to_integer(x: Value, low: float, high: float | Value, *, rounds: bool) -> Value:
    """Clamps, and then truncates or, under 2**22, rounds to even. As in XLA, NaN gives 0."""
    inside = values.minimum(values.maximum(x, float(low)), high)
    if low != 0:
        inside = where(x.is_nan(), 0.0, inside)
    if not rounds:
        return inside.cast("fptosi", I32)
    # At that size a float32 has no fraction, so the sum's last bits are the integer.
    return (inside + 1.5 * 2**23).cast("bitcast", I32) - 0x4B400000


# These take some twenty instructions each.
COSTLY: dict[str, Callable[..., Value]] = {
    "erf": functions.erf,
    "erfc": functions.erfc,
    "exp": functions.exp,
    "expm1": functions.expm1,
    "log": functions.log,
    "log1p": functions.log1p,
    "logistic": functions.logistic,
    "tanh": functions.tanh,
}
# A small change of an argument changes the result little. No result is a copy of an argument.
SMOOTH: dict[str, Callable[..., Value]] = COSTLY | {
    "add": operator.add,
    "add_any": operator.add,
    "div": operator.truediv,
    "fmuladd": fma,
    "integer_pow": _integer_power,
    "mul": operator.mul,
    "multiply_add": fma,
    "one_minus_square": lambda x: (1.0 + x) * (1.0 - x),
    "polynomial": lambda x, *terms: functools.reduce(lambda a, b: fma(a, x, b), terms[::-1]),
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "sqrt": Value.sqrt,
    "square": lambda x: x * x,
    "sub": operator.sub,
}
_ORDER: dict[str, Callable[..., Value]] = {
    "clamp": lambda low, x, high: _smaller(_larger(x, low), high),
    "eq": Value.equals,
    "ge": operator.ge,
    "gt": operator.gt,
    "le": operator.le,
    "lt": operator.lt,
    "max": _larger,
    "min": _smaller,
    "ne": lambda a, b: ~a.equals(b),
}
_BITS: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
    "xor": operator.xor,
}
_ON_NUMBERS: dict[str, Callable[..., Value]] = _ORDER | {
    "bitcast_convert_type": lambda x, dtype: x.cast("bitcast", element(dtype)),
    "neg": operator.neg,
}
_ON_FLOATS: dict[str, Callable[..., Value]] = {
    "abs": operator.abs,
    "ceil": Value.ceil,
    "floor": Value.floor,
    "is_finite": lambda x: abs(x) < math.inf,
    "round": _round,
    "sign": lambda x: where(x.is_nan(), x, functions.with_sign((abs(x) > 0.0).to_one(), x)),
}
_BY_FIRST_ARGUMENT: dict[str, dict[str, Callable[..., Value]]] = {
    F32: _ON_NUMBERS | _ON_FLOATS | SMOOTH,
    I32: _ON_NUMBERS | _BITS | {name: SMOOTH[name] for name in ("add", "mul", "sub")},
    I1: _BITS | {"select_n": lambda condition, a, b: where(condition, b, a)},
}
# These round nothing, so that a kernel and XLA give the same bits.
EXACT = frozenset((*_ON_NUMBERS, *_ON_FLOATS, *_BITS, "select_n"))
# How each reduction joins two vectors, and the value that changes nothing.
REDUCERS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "reduce_max": (_larger, -math.inf),
    "reduce_min": (_smaller, math.inf),
    "reduce_sum": (operator.add, 0.0),
}
# The parameter that a primitive's function takes after its arguments.
PARAMETERS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "bitcast_convert_type": ("new_dtype", str),
    "convert_element_type": ("new_dtype", str),
    "integer_pow": ("y", int),
    "round": ("rounding_method", int),
}


def find(name: str, first_element: str) -> Callable[..., Value] | None:
    """The function of a primitive, given the type of its first argument's lanes."""
    is_conversion = name == "convert_element_type"
    return _convert if is_conversion else _BY_FIRST_ARGUMENT[first_element].get(name)
