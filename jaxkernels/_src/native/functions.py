"""Elementary functions of float32 vectors, accurate to a few units in the last place.

NaN gives NaN, and infinities give the limits. Each polynomial is fitted here, on first use.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from jaxkernels._src.native.ir import F32, I32
from jaxkernels._src.native.values import Value, fma, where

# The first part of ln 2 has so few bits that its product with an exponent is exact.
_LN2_HIGH = 0.693359375
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number, which then lies in the low bits.
_ROUNDER = 1.5 * 2**23
# exp overflows above the first, and is 0 below the second.
_EXP_HIGHEST, _EXP_LOWEST = 89.0, -104.0
# erfc is 0 beyond this.
_ERFC_END = 10.2
_SIGN = -(2**31)


def _fitted(
    function: Callable[[float], float], low: float, high: float, degree: int
) -> Callable[[Value], Value]:
    @functools.cache
    def coefficients() -> Any:
        fit = Chebyshev.interpolate(np.vectorize(function), degree, [low, high])
        return fit.convert(kind=Polynomial).coef[::-1].tolist()

    def evaluate(x: Value) -> Value:
        total: Any = coefficients()[0]
        for coefficient in coefficients()[1:]:
            total = fma(total, x, coefficient)
        result: Value = total
        return result

    return evaluate


# (exp(r) - 1 - r) / r², whose fit never meets r = 0 exactly.
_exp_rest = _fitted(lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.351, 4)
# (exp(r) - 1) / r, where a little less accuracy will do.
_exp_slope = _fitted(lambda r: math.expm1(r) / r, -0.347, 0.348, 4)
# erf(x) / x, of x².
_erf_ratio = _fitted(lambda s: math.erf(s**0.5) / s**0.5, 0, 1, 6)
# erfc(x) exp(x²) / t, of t - 1/2, for t = 2 / (2 + x).
_erfc_ratio = _fitted(
    lambda u: math.erfc(x := 2 / (u + 0.5) - 2) * math.exp(x * x) / (u + 0.5),
    2 / (2 + _ERFC_END) - 0.5,
    0.5,
    9,
)
# (atanh(s) / s - 1) / s², of s².
_atanh_rest = _fitted(lambda q: (math.atanh(q**0.5) / q**0.5 - 1) / q, 0, 0.0295, 2)


def _bits(x: Value) -> Value:
    return x.cast("bitcast", I32)


def at_most(x: Value, limit: float) -> Value:
    """NaN stays."""
    return where(x > limit, limit, x)


def at_least(x: Value, limit: float) -> Value:
    """NaN stays."""
    return where(x < limit, limit, x)


def with_sign(magnitude: Value, like: Value) -> Value:
    return (_bits(magnitude) | (_bits(like) & _SIGN)).cast("bitcast", F32)


def _split(x: Value, offset: int = 0) -> tuple[Value, Value]:
    """`n + offset`, as the low bits of an integer, and `r`, for `x = n ln 2 + r`."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER + offset)
    n = shifted - (_ROUNDER + offset)
    return _bits(shifted), fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))


def _reduced(x: Value) -> tuple[Value, Value]:
    """`n` and `exp(r) - 1`, for `x = n ln 2 + r`."""
    n, r = _split(x)
    return n, fma(_exp_rest(r), r * r, r)


def _power_of_two(n: Value, offset: int = 0) -> Value:
    return ((n << 23) + ((127 + offset) << 23)).cast("bitcast", F32)


def exp(x: Value) -> Value:
    n, rest = _reduced(at_least(at_most(x, _EXP_HIGHEST), _EXP_LOWEST))
    # In two factors, since 2^n alone may be out of range when the result is not.
    half = n >> 1
    first = _power_of_two(half)
    return fma(rest, first, first) * _power_of_two(n - half)


def _half_expm1(x: Value) -> Value:
    """Half of it, so that 2^n cannot overflow. `x` lies between -87 and 89."""
    n, rest = _reduced(x)
    scale = _power_of_two(n, -1)
    return fma(scale, rest, scale - 0.5)


def expm1(x: Value) -> Value:
    result = _half_expm1(at_least(at_most(x, _EXP_HIGHEST), -20.0)) * 2.0
    return where(abs(x) < 1e-8, x, result)


def logistic(x: Value) -> Value:
    # At the lower limit the power is infinite, so the result is exactly 0.
    exponent, r = _split(-at_most(at_least(x, -89.5), 20.0), 126)
    half_power = (exponent << 23).cast("bitcast", F32)
    return 0.5 / fma(fma(_exp_slope(r), r, 1.0), half_power, 0.5)


def tanh(x: Value) -> Value:
    half = _half_expm1(at_most(abs(x) * 2.0, 20.0))
    return with_sign(half / (half + 1.0), x)


def _erfc_of_magnitude(x: Value) -> Value:
    x = at_most(abs(x), _ERFC_END)
    t, square = 2.0 / (x + 2.0), x * x
    n, rest = _reduced(-square)
    # What rounding took from the square matters, since the exponential magnifies it.
    ratio = _erfc_ratio(t - 0.5) * fma(fma(-x, x, square), t, t)
    return fma(ratio, rest, ratio) * _power_of_two(n, 32) * 2.0**-32


def erfc(x: Value) -> Value:
    tail = _erfc_of_magnitude(x)
    return where(x < 0.0, 2.0 - tail, tail)


def erf(x: Value) -> Value:
    return where(abs(x) < 1.0, x * _erf_ratio(x * x), with_sign(1.0 - _erfc_of_magnitude(x), x))


def log(x: Value) -> Value:
    # x = m 2^n, with m within a factor of √2 of 1.
    root_of_half = int(np.float32(0.5**0.5).view(np.int32))
    moved = _bits(x) + (0x3F800000 - root_of_half)
    n = (moved >> 23).to_float() - 127.0
    m = ((moved & 0x7FFFFF) + root_of_half).cast("bitcast", F32)
    s = (m - 1.0) / (m + 1.0)
    twice, square = s + s, s * s
    result = fma(n, _LN2_HIGH, fma(n, _LN2_LOW, fma(_atanh_rest(square) * square, twice, twice)))
    special = where(x.equals(0.0), -math.inf, where(x < 0.0, math.nan, x))
    return where((x > 0.0) & (x < math.inf), result, special)


def log1p(x: Value) -> Value:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + where(lost.is_nan(), 0.0, lost)
