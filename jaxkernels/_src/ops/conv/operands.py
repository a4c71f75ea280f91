"""How half types reach an accelerator's matrix unit: as they are, forward and backward."""

import functools
from collections.abc import Callable

import jax
from jax import lax

from jaxkernels._src import arguments, autodiff


def may_round(precision: arguments.Precision) -> bool:
    """Whether `precision` allows a value to be rounded to a half type on its way to the result."""
    return precision in (None, lax.DotAlgorithmPreset.DEFAULT, (lax.Precision.DEFAULT,) * 2)


def with_wide_sums(product: Callable[..., jax.Array], a: jax.Array, b: jax.Array) -> jax.Array:
    """`product(a, b, sum_type=float32)`, whose derivatives are products in the operands' type.

    Left alone, JAX would multiply by a float32 cotangent, and so widen the other operand too.
    """
    wide = arguments.accumulation_dtype(a.dtype)
    function = autodiff.differentiated_as(
        lambda a, b: product(a, b).astype(wide), functools.partial(product, sum_type=wide)
    )
    sums: jax.Array = function(a, b)
    return sums
