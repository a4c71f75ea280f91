"""Keeps XLA's CPU compiler from fusing one pass over an image into the next.

Left alone, it computes the first pass again for every tap of the second. JAX 0.10.2 removes an
`optimization_barrier` before fusion, but fuses nothing across a call. Nothing promises this, so
tests/contracts/programs_test.py reads the optimised programs.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import xla_metadata

from jaxkernels._src import dispatch


def isolated_on_cpu(function: dispatch.Kernel, *args: jax.Array) -> jax.Array:
    """`function(*args)`, compiled apart from whatever makes its inputs or reads its result."""
    traced_once = jax.jit(function)

    def isolated(*args: jax.Array) -> jax.Array:
        call = jax.jit(lambda *args: _row_major(traced_once(*args)))
        y: jax.Array = xla_metadata.set_xla_metadata(call(*args), inlineable="false")
        return y

    result: jax.Array = dispatch.by_platform(*args, cpu=isolated, default=traced_once)
    return result


def _row_major(y: jax.Array) -> jax.Array:
    """`y`, behind a select that XLA cannot move a transpose past, and that LLVM then removes.

    A gather along an inner axis ends in a transpose. As a call's last operation, that would become
    the layout of its result, which would then be copied back.
    """
    places = (lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in range(y.ndim - 1))
    return lax.select(functools.reduce(lax.add, places) >= 0, y, lax.full_like(y, 0))
