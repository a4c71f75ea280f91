"""From an operation and its shapes to the custom call that runs it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkernels._src.native import kernel, runtime, target
from jaxkernels._src.native.primitive import Operation

_Call = tuple[Sequence[int], dict[str, Any]]


def refusal(arrays: Sequence[jax.ShapeDtypeStruct], *, demanded: bool) -> str | None:
    """Why this machine does not run a kernel on `arrays`."""
    if not demanded and not target.is_tested():
        return "the kernels have not been tested on this platform"
    if any(array.dtype == np.float16 for array in arrays) and not target.converts_float16():
        return "this processor cannot convert float16"
    return None


def prepare(operation: Operation, arrays: tuple[jax.ShapeDtypeStruct, ...], depth: int) -> _Call:
    """Compiles and loads the kernel. Returns the sizes of its scratch and the call's attributes."""
    return _prepare(operation, arrays, depth, target.current())


@functools.lru_cache(maxsize=512)
def _prepare(
    operation: Operation, arrays: tuple[jax.ShapeDtypeStruct, ...], depth: int, on: target.Target
) -> _Call:
    source = kernel.write(operation.write, arrays, depth, on)
    key, code = runtime.build(source.text)
    return source.scratch_bytes, {
        "code": code.decode(),
        "key": np.int64(key),
        "name": " ".join((operation.name, *source.algorithms)),
        "tasks": np.int64(source.tasks),
        "workers": np.int64(source.workers),
    }
