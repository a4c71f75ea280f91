"""JAX's elementwise primitives, on vectors in a kernel's registers."""

import math
import operator
from collections.abc import Callable

from jaxkernels._src.native import functions
from jaxkernels._src.native.values import Value, constant, where


def _maximum(a: Value, b: Value) -> Value:
    return where(a.is_nan() | (a > b), a, b)


def _minimum(a: Value, b: Value) -> Value:
    return where(a.is_nan() | (a < b), a, b)


def integer_power(x: Value, exponent: int) -> Value:
    if exponent < 0:
        return 1.0 / integer_power(x, -exponent)
    if exponent < 2:
        return x if exponent else constant(x.element, 1, x.width)
    root = integer_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def convert(x: Value, dtype: str) -> Value:
    """Between floats and booleans. Rounding to a narrower float is left to the caller."""
    if dtype == "bool":
        return ~x.equals(0.0) if x.is_float else x
    return x if x.is_float else x.cast("uitofp", "float")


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
ON_FLOATS: dict[str, Callable[..., Value]] = COSTLY | {
    "abs": operator.abs,
    "add": operator.add,
    "add_any": operator.add,
    "ceil": Value.ceil,
    "clamp": lambda low, x, high: _minimum(_maximum(x, low), high),
    "div": operator.truediv,
    "eq": Value.equals,
    "floor": Value.floor,
    "ge": operator.ge,
    "gt": operator.gt,
    "is_finite": lambda x: abs(x) < math.inf,
    "le": operator.le,
    "lt": operator.lt,
    "max": _maximum,
    "min": _minimum,
    "mul": operator.mul,
    "ne": lambda a, b: ~a.equals(b),
    "neg": operator.neg,
    "rsqrt": lambda x: 1.0 / x.sqrt(),
    "sign": lambda x: where(x > 0.0, 1.0, where(x < 0.0, -1.0, x)),
    "sqrt": Value.sqrt,
    "square": lambda x: x * x,
    "sub": operator.sub,
}
ON_BOOLEANS: dict[str, Callable[..., Value]] = {
    "and": operator.and_,
    "not": operator.invert,
    "or": operator.or_,
    "select_n": lambda condition, a, b: where(condition, b, a),
    "xor": operator.xor,
}


def exists(name: str, first_dtype: str) -> bool:
    """Whether a kernel can compute the primitive `name`, given its first argument's type."""
    if first_dtype == "bool":
        return name in ON_BOOLEANS or name == "convert_element_type"
    return name in ON_FLOATS or name in ("convert_element_type", "integer_pow")
