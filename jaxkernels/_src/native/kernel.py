"""A kernel's stages, its scratch memory and its constants.

A kernel is a Python function of `Ref`s. All its work is inside `for task in parallel(n)` loops,
called stages. The tasks of a stage run on any threads in any order, and a stage starts when the
one before has ended. Results do not depend on that order as long as a task writes only what no
other task of its stage reads.
"""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxkernels._src.native import huge_pages, ir, refs, runtime, values
from jaxkernels._src.native.control import ceil_div, finish, portion, when
from jaxkernels._src.native.ir import I32, I64, POINTER
from jaxkernels._src.native.parameters import Parameters
from jaxkernels._src.native.refs import CACHE_LINE, Ref
from jaxkernels._src.native.target import Target
from jaxkernels._src.native.values import Index, Value

# What the threads' private scratch, or the partial sums of a stage, may take beyond the size of the
# kernel's own arrays.
SPARE_BYTES = 24 << 20
# Threads never run equally fast, which adds about this much of a task to a stage.
STRAGGLING = 0.3


@dataclasses.dataclass
class _Writing:
    target: Target
    budget: int
    # Arguments of the function being written: see `_write_task`.
    task: Value
    worker: Value
    earlier: Value
    done: Value
    shared: Value
    private: Value
    block: Value
    # The stages that may still use `runtime.claim`.
    claims: int
    parameters: Parameters | None = None
    tasks: int = 0
    shared_bytes: int = 0
    private_bytes: int = 0
    stage_bytes: int = 0
    conditions: tuple[Callable[[], Value], ...] = ()
    algorithms: tuple[str, ...] = ()


_writing: contextvars.ContextVar[_Writing] = contextvars.ContextVar("kernel")


def target() -> Target:
    return _writing.get().target


def serve_any_size() -> None:
    """From here on, tables, counts of tasks and places of scratch are not compiled in.

    A kernel that also takes its sizes from `number` and `strided` then has the same IR for many
    shapes, and is compiled once for them all. Call this before any stage.
    """
    _writing.get().parameters = Parameters()


def serves_any_size() -> bool:
    return _writing.get().parameters is not None


def number(size: int) -> Index:
    """`size`, as a parameter of the call in a kernel that serves any size."""
    state = _writing.get()
    return state.parameters.number(state.block, size) if state.parameters else size


def strided(ref: Ref, axes: int = 1) -> Ref:
    """`ref`, with a `number` as the stride of each of so many leading axes."""
    return ref.view(ref.shape, [*map(number, ref.strides[:axes]), *ref.strides[axes:]])


def vector_width(size: int, registers: int = 1) -> int:
    """The width of `overlapping` pieces of a row, that fill up to so many registers.

    LLVM loads other widths than a power of two in several parts, which pays only for 3.
    """
    most = min(size, registers * target().lanes)
    return most if most == 3 else 1 << (most.bit_length() - 1)


def memory_budget() -> int:
    """The bytes that a kernel may spend on copies of a result, to keep more threads busy."""
    return _writing.get().budget


def label(algorithm: str) -> None:
    """Adds to the name that the compiled program shows for this kernel."""
    _writing.get().algorithms += (algorithm,)


def parallel(count: int) -> Iterator[Index]:
    """A stage of `count` tasks. What it computes or allocates privately ends with it."""
    state = _writing.get()
    first, state.tasks, state.stage_bytes = number(state.tasks), state.tasks + count, 0
    is_ours = values.within(state.task - first, number(count))
    with when(is_ours), contextlib.ExitStack() as conditions:
        runtime.wait_for(state.done, state.earlier + first)
        for condition in state.conditions:
            conditions.enter_context(when(condition()))
        shares = min(state.target.threads, runtime.MAX_SHARES)
        if state.claims and 1 < shares < count and not state.parameters:
            state.claims -= 1
            yield runtime.claim(state.done, state.claims, count, state.worker, shares)
        else:
            yield state.task - first if count > 1 or state.parameters else 0


def enough_tasks(on: Target | None = None) -> int:
    """Several tasks for each thread, so that a slow thread does not keep the others waiting."""
    return 8 * (on or target()).threads


def parallel_ranges(size: int, least: int) -> Iterator[tuple[Index, Index]]:
    """A stage whose tasks share out `range(size)`, about `least` or more each."""
    count = max(1, min(size // max(least, 1), enough_tasks()))
    for task in parallel(count):
        whole, parts = number(size), number(count)
        yield portion(task, parts, whole)


def part_count(chunks: int, most: int, on: Target | None = None) -> int:
    """Into how many parts, up to `most`, to split each of `chunks` equal sums.

    More parts keep the threads busy to the end, but each costs a pass over its copy of the result.
    """
    threads = (on or target()).threads

    def time(parts: int) -> float:
        rounds = ceil_div(chunks * parts, threads) + STRAGGLING * (threads > 1)
        return rounds / parts * (1 + 0.04 * parts / threads)

    return min(range(1, max(min(most, 4 * threads), 1) + 1), key=time)


@contextlib.contextmanager
def stages_if(condition: Callable[[], Value]) -> Iterator[None]:
    """The stages inside run only if `condition`, which may read what earlier stages wrote."""
    state = _writing.get()
    state.conditions += (condition,)
    yield
    state.conditions = state.conditions[:-1]


def _bytes(shape: Sequence[int], dtype: npt.DTypeLike) -> int:
    return ceil_div(math.prod(shape) * np.dtype(dtype).itemsize, CACHE_LINE) * CACHE_LINE


def _scratch(
    pointer: Value, shape: Sequence[int], dtype: npt.DTypeLike, staggered: bool
) -> tuple[Ref, int]:
    """The view, and the bytes that it takes."""
    line, size = CACHE_LINE // np.dtype(dtype).itemsize, 1
    strides: list[int] = []
    for extent in reversed(shape):
        if staggered and size >= 16 * line:
            size += -size % line
        if staggered and size % (4 * line) == 0:
            size += line
        strides.insert(0, size)
        size *= extent
    whole = Ref.to(pointer, [size], dtype, checked=target().checked)
    return whole.view(shape, strides), _bytes([size], dtype)


def shared(*shape: int, dtype: npt.DTypeLike = np.float32, staggered: bool = False) -> Ref:
    """Uninitialised scratch that every later stage sees. Allocate it outside any stage.

    With `staggered`, strides are padded so that the rows of an axis fall into different cache sets.
    """
    state = _writing.get()
    start = refs.moved(state.shared, number(state.shared_bytes))
    ref, size = _scratch(start, shape, dtype, staggered)
    state.shared_bytes += size
    return ref


def private(*shape: int, dtype: npt.DTypeLike = np.float32, staggered: bool = False) -> Ref:
    """As `shared`, but of the running task alone. Allocate it inside a stage."""
    state = _writing.get()
    start = refs.moved(state.private, number(state.stage_bytes))
    ref, size = _scratch(start, shape, dtype, staggered)
    state.stage_bytes += size
    state.private_bytes = max(state.private_bytes, state.stage_bytes)
    return ref


def table(array: npt.NDArray[Any]) -> Ref:
    """A constant: compiled in, or among the parameters of a kernel that serves any size."""
    state = _writing.get()
    if state.parameters:
        pointer = state.parameters.table(state.block, array.tobytes())
    else:
        pointer = Value(ir.current().module.constant(array.tobytes(), CACHE_LINE), POINTER)
    return Ref.to(pointer, array.shape, array.dtype, checked=target().checked)


@dataclasses.dataclass(frozen=True)
class Source:
    """A written kernel. Its buffers are any parameters, its arrays, and two blocks of scratch."""

    text: str
    algorithms: tuple[str, ...]
    tasks: int
    workers: int
    # The shared, and the private where a thread's own is too small.
    scratch_bytes: tuple[int, int]
    parameters: bytes


def write(
    kernel: Callable[..., None],
    arrays: Sequence[jax.ShapeDtypeStruct],
    depth: int,
    on: Target,
    arguments: int = 0,
) -> Source:
    """LLVM IR that runs `kernel` once for each index of the `depth` leading axes of `arrays`.

    Those axes broadcast against each other. The first `arguments` of the arrays are only read.
    """
    module = ir.Module()
    state = _write_task(module, kernel, arrays, depth, on)
    repeats = np.broadcast_shapes(*(array.shape[:depth] for array in arrays))
    kinds = I64, I64, POINTER, POINTER, POINTER
    with module.define(runtime.ENTRY, I64, kinds, exported=True) as names:
        task, worker, done, buffers, thread_scratch = map(Value, names, kinds)
        block = Value(ir.current().run_first(f"load {POINTER}, {buffers}"), POINTER)

        def sized(size: int) -> Index:
            return state.parameters.number(block, size) if state.parameters else size

        tasks = sized(state.tasks)
        repeat, local = (task // tasks, task % tasks) if depth else (values.index(0), task)
        places = values.unravel(repeat, repeats) if depth else []
        addresses = Ref.to(buffers, [len(arrays) + 2], np.int64, checked=False)
        addresses = addresses.shift(1 if state.parameters else 0)
        pointers = [addresses[i].load().cast("inttoptr", POINTER) for i in range(addresses.size)]
        affordable = max(state.budget // max(state.private_bytes, 1), 2)
        workers = min(on.threads, state.tasks, affordable)
        is_large = state.private_bytes > runtime.THREAD_SCRATCH_BYTES
        scratch = state.shared_bytes, workers * state.private_bytes * is_large
        with when(task.equals(0)):
            sizes = [*(_bytes(array.shape, array.dtype) for array in arrays), *scratch]
            written = zip(pointers[arguments:], map(sized, sizes[arguments:]), strict=True)
            huge_pages.ask_for(list(written))
        for i, array in enumerate(arrays):
            at = [p if size > 1 else 0 for p, size in zip(places, array.shape, strict=False)]
            whole = Ref.to(pointers[i], array.shape, array.dtype, checked=False)
            pointers[i] = whole[tuple(at)].pointer
        part = refs.moved(pointers[-1], worker * sized(state.private_bytes))
        has_part = values.index(sized(int(is_large))) > 0
        pointers[-1] = values.where(has_part, part, thread_scratch)
        if on.checked:
            _fill_with_nan(pointers[-1], sized(state.private_bytes))
        operands = ", ".join(map(str, (local, worker, repeat * tasks, done, *pointers, block)))
        finish(Value(ir.current().run(f"call i64 @task({operands})"), I64))
    count, parameters = state.tasks * math.prod(repeats), bytes(state.parameters or b"")
    return Source(str(module), state.algorithms, count, workers, scratch, parameters)


def _fill_with_nan(scratch: Value, size: Index) -> None:
    """Exposes a task that reads what it has not written, which fresh memory's zeros would hide."""
    values.call("memset", POINTER, scratch, values.constant(I32, 0xFF), values.index(size))


def _write_task(
    module: ir.Module,
    kernel: Callable[..., None],
    arrays: Sequence[jax.ShapeDtypeStruct],
    depth: int,
    on: Target,
) -> _Writing:
    """Takes a task, its worker, the tasks of earlier repeats, the count of ended ones, buffers."""
    kinds = I64, I64, I64, *[POINTER] * (len(arrays) + 4)
    with module.define("task", I64, kinds, exported=False) as names:
        task, worker, earlier, done, *buffers, shared, private, block = map(Value, names, kinds)
        budget = SPARE_BYTES + sum(_bytes(a.shape[depth:], a.dtype) for a in arrays) // 2
        claims = 0 if depth else runtime.CLAIMING_STAGES
        state = _Writing(on, budget, task, worker, earlier, done, shared, private, block, claims)
        token = _writing.set(state)
        try:
            kernel(
                *(
                    Ref.to(buffer, array.shape[depth:], array.dtype, checked=on.checked)
                    for buffer, array in zip(buffers, arrays, strict=True)
                )
            )
        finally:
            _writing.reset(token)
        finish(0)
    return state
