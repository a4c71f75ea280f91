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
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir

from jaxkernels._src.native import cache, cores, entry, kernel, loader, system, target

# With fewer elements in all its arrays, a call may end before another thread could have woken.
_ASYNCHRONOUS_SIZE = 1 << 20
_BALLAST = 64


class Call(NamedTuple):
    scratch_bytes: Sequence[int]
    # If there are any, they are an operand ahead of the arguments.
    parameters: bytes
    attributes: dict[str, Any]


class Kernel(Protocol):
    """One call of a kernel, less its arrays: a frozen dataclass of plain data.

    Its code depends only on the fields that it compares, so equal ones share it.
    """

    def __hash__(self) -> int: ...

    @property
    def name(self) -> str:
        """The public operator that it belongs to."""

    def results(self, *arrays: jax.ShapeDtypeStruct) -> Sequence[jax.ShapeDtypeStruct]: ...

    def write(self, *refs: Any) -> None:
        """Writes the kernel, for the arguments followed by the results."""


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
    operation: Kernel, arrays: tuple[jax.ShapeDtypeStruct, ...], depth: int, arguments: int = 0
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
    operation: Kernel,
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


def like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """The type of an unsharded array on the same mesh as `aval`."""
    sharding = aval.sharding.update(spec=jax.P())
    return aval.update(
        shape=tuple(shape), dtype=np.dtype(dtype), weak_type=False, sharding=sharding
    )


def arrays_of(ctx: Any) -> tuple[jax.ShapeDtypeStruct, ...]:
    """In a lowering rule, the arguments and then the results."""
    return tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in (*ctx.avals_in, *ctx.avals_out))


def custom_call(
    ctx: Any, operands: Sequence[Any], operation: Kernel, depth: int, description: str
) -> Any:
    """In a lowering rule, compiles the kernel and calls it."""
    arrays, typed = arrays_of(ctx), functools.partial(like, ctx.avals_out[0])
    call = prepare(operation, arrays, depth, len(operands))
    inputs = [*zip(ctx.avals_in, operands, strict=True)]
    if call.parameters:
        block = np.frombuffer(call.parameters, np.uint8)
        inputs.insert(0, (typed(block.shape, block.dtype), mlir.ir_constant(block)))
    if sum(array.size for array in arrays) >= _ASYNCHRONOUS_SIZE:
        inputs.insert(0, (typed([_BALLAST], np.complex64), _ballast()))
    avals, operands = zip(*inputs, strict=True)
    buffers = [typed([size], np.uint8) for size in call.scratch_bytes]
    extended = ctx.replace(avals_in=avals, avals_out=[*ctx.avals_out, *buffers])
    lower = jax.ffi.ffi_lowering(entry.NAME)
    results = lower(extended, *operands, **call.attributes, description=description)
    return list(results)[: len(ctx.avals_out)]


def _ballast() -> Any:
    """An operand that the handler skips, and that makes XLA dispatch the program asynchronously.

    XLA runs a program of under 1,000 flops on the caller's thread, and counts none for a custom
    call. A small FFT counts enough, is not folded, and needs no machine code. Calls share one.
    """
    zeros = mlir.ir_constant(np.zeros(_BALLAST, np.complex64))
    return stablehlo.fft(zeros, stablehlo.FftTypeAttr.get("FFT"), [_BALLAST])
