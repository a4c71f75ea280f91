"""Which calls the kernels take. Unlike its neighbours, this module does not load LLVM."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np

# The integers that a layer takes.
BYTES = np.dtype(np.int8), np.dtype(np.uint8)
# A table is built on the host and compiled into the kernel.
_MAX_TABLE_ENTRIES = 1 << 20


def refusal(
    x: jax.Array | jax.ShapeDtypeStruct, axes: Iterable[tuple[int, int, int]] = ()
) -> str | None:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return f"the kernels take no {x.dtype}"
    return table_refusal(axes)


def table_refusal(axes: Iterable[tuple[int, int, int]]) -> str | None:
    """`axes` has, for each axis, its extent, that of the result, and the taps of an output."""
    for size, out, taps in axes:
        if max(size, out * taps) > _MAX_TABLE_ENTRIES:
            return f"an axis that goes from {size} to {out} has too many taps for a table"
    return None
