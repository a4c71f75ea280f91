"""From an operation and its shapes to the custom call that runs it."""

import base64
import concurrent.futures
import contextlib
import functools
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import numpy as np

from jaxkernels._src.native import cache, cores, entry, kernel, loader, system, target


class Call(NamedTuple):
    scratch_bytes: Sequence[int]
    # If there are any, they are an operand ahead of the arguments.
    parameters: bytes
    attributes: dict[str, Any]


class Writer(Protocol):
    """A frozen dataclass of plain data. Its kernel depends only on the fields that it compares."""

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str: ...

    def write(self, *refs: Any) -> None: ...


def refusal(arrays: Sequence[jax.ShapeDtypeStruct], *, demanded: bool) -> str | None:
    """Why this machine does not run a kernel on `arrays`."""
    if (demanded or system.IS_TESTED) and (reason := entry.obstacle()):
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
) -> Call:
    """Compiles the kernel, whose first so many `arrays` are `arguments`."""
    scratch, parameters, fields = _prepare(operation, arrays, depth, arguments, target.current())
    attributes = {k: v if isinstance(v, str) else np.int64(v) for k, v in fields.items()}
    return Call(scratch, base64.b64decode(parameters), attributes)


@functools.cache
def _compilers() -> concurrent.futures.Executor:
    """One thread writes IR while the others wait for LLVM. More than eight would only queue."""
    return concurrent.futures.ThreadPoolExecutor(min(cores.usable() + 1, 8), "jaxkernels")


def prepare_together(calls: Iterable[tuple[Any, ...]]) -> None:
    """Runs `prepare` side by side for each of these arguments, so that it remembers the results."""
    distinct = list(dict.fromkeys(calls))[: cache.IN_MEMORY]
    if len(distinct) > 2:
        # A call that fails, or finds the pool closed at exit, is prepared again as it is lowered.
        with contextlib.suppress(Exception):
            list(_compilers().map(prepare, *zip(*distinct, strict=True)))


@cache.remembered
def _prepare(
    operation: Writer,
    arrays: tuple[jax.ShapeDtypeStruct, ...],
    depth: int,
    arguments: int,
    on: target.Target,
) -> tuple[list[int], str, dict[str, Any]]:
    source = kernel.write(operation.write, arrays, depth, on, arguments)
    attributes = {
        **loader.build(source.text, serves_any_size=bool(source.parameters)),
        "name": " ".join((operation.name, *source.algorithms)),
        "tasks": int(source.tasks),
        "workers": int(source.workers),
    }
    parameters = base64.b64encode(source.parameters).decode()
    return [*map(int, source.scratch_bytes)], parameters, attributes
