"""Control over what XLA's CPU compiler fuses."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import xla_metadata

from jaxkernels._src import dispatch

_T = TypeVar("_T")


def isolated(function: Callable[..., _T], *args: Any) -> _T:
    """`function(*args)`, compiled apart from whatever makes its inputs or reads its result.

    Left alone, XLA fuses one many-tap pass into the next and computes it again for every tap, or
    hands its arithmetic to a neighbouring reduction and writes each tap to memory. JAX 0.10.2
    removes `optimization_barrier` before fusion, but nothing is fused across a call.

    Reshape an argument inside `function`: just outside, it costs a copy.
    """

    def stage(*args: Any) -> Any:
        return jax.tree.map(_row_major, function(*args))

    result: _T = xla_metadata.set_xla_metadata(jax.jit(stage)(*args), inlineable="false")
    return result


def _row_major(y: jax.Array) -> jax.Array:
    """`y`, behind a select that XLA cannot move a transpose past, and that LLVM then removes.

    A gather along an inner axis ends in a transpose. As a call's last operation, that becomes the
    layout of its result, which is then copied back: 2.3 ms for 0.5 on a 16 MB resize.
    """
    if y.ndim < 3:
        return y
    places = (lax.broadcasted_iota(jnp.int32, y.shape, axis) for axis in range(y.ndim - 1))
    return lax.select(functools.reduce(lax.add, places) >= 0, y, lax.full_like(y, 0))


def isolated_on_cpu(function: dispatch.Kernel, *args: jax.Array) -> jax.Array:
    """`isolated` for code that every platform runs: an accelerator's compiler needs no help."""
    traced_once = jax.jit(function)
    return dispatch.by_platform(
        *args, cpu=functools.partial(isolated, traced_once), default=traced_once
    )
