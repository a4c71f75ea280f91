"""From an operation and its shapes to the custom call that runs it."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import numpy as np

from jaxkernels._src.native import cache, entry, kernel, loader, target

_Call = tuple[Sequence[int], dict[str, Any]]


class Writer(Protocol):
    """A frozen dataclass of plain data. Its kernel depends only on the fields that it compares."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    def write(self, *refs: Any) -> None: ...


def refusal(arrays: Sequence[jax.ShapeDtypeStruct], *, demanded: bool) -> str | None:
    """Why this machine does not run a kernel on `arrays`."""
    if (demanded or target.IS_TESTED_SYSTEM) and (reason := entry.obstacle()):
        _warn_once(reason)
        return reason
    if not demanded and not target.is_tested():
        return "the kernels have not been tested on this platform"
    if any(array.dtype == np.float16 for array in arrays) and not target.converts_float16():
        return "this processor cannot convert float16"
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(
        f"jaxkernels uses XLA's slower forms in place of its CPU kernels, because {reason}. "
        "JAXKERNELS_IMPLEMENTATION=xla chooses them without this warning.",
        RuntimeWarning,
        stacklevel=1,
    )


def prepare(
    operation: Writer, arrays: tuple[jax.ShapeDtypeStruct, ...], depth: int, arguments: int = 0
) -> _Call:
    """Compiles the kernel. Returns the sizes of its scratch and the call's attributes."""
    scratch_bytes, attributes = _prepare(operation, arrays, depth, target.current(), arguments)
    return scratch_bytes, {
        name: value if isinstance(value, str) else np.int64(value)
        for name, value in attributes.items()
    }


@cache.remembered
def _prepare(
    operation: Writer,
    arrays: tuple[jax.ShapeDtypeStruct, ...],
    depth: int,
    on: target.Target,
    arguments: int,
) -> _Call:
    source = kernel.write(operation.write, arrays, depth, on, arguments)
    return [*map(int, source.scratch_bytes)], {
        **loader.build(source.text),
        "name": " ".join((operation.name, *source.algorithms)),
        "tasks": int(source.tasks),
        "workers": int(source.workers),
    }
