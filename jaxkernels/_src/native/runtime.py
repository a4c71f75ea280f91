"""The compiled handler, which runs a kernel's tasks on XLA's threads, without Python.

The calling thread works too, and threads take turns in order from one counter. So a call ends even
if no helper ever starts, and a task waits only for tasks that are already running.
"""

import ctypes
from ctypes import c_int64
from typing import Any

from jaxkernels._src.native import abi, ir, system, values
from jaxkernels._src.native.control import (
    Variable,
    ceil_div,
    either,
    finish,
    loop,
    portion,
    repeat_while,
    when,
)
from jaxkernels._src.native.ir import I32, I64, POINTER, VOID
from jaxkernels._src.native.values import Index, Value, index

# A kernel's function, of a task, a worker, the count of ended tasks, the buffers, and the thread's
# scratch.
ENTRY = "kernel_entry"
# The functions of `source`, and the one that it needs, which takes a frame and room for an error.
HANDLER, DROP, PYTHON = "handler", "drop", "jaxkernels_python_handler"
# Under this number, XLA knows a `Site`.
SITE_TYPE = int.from_bytes(b"jaxkerns")
_WORD = 8
# Most waits end within microseconds, so a thread checks this often before it gives up its core.
_SPINS = 256
_WHOLE_SYSTEM = 15  # The only scope that Arm's instruction barrier has.
# A call's counters for `claim`: for so many stages, one for each share of their tasks.
CLAIMING_STAGES, MAX_SHARES = 8, 16
# Each thread keeps this scratch, which so stays in its core's cache from one kernel to the next.
# XLA's buffers move between cores, which made small networks up to a fifth slower.
THREAD_SCRATCH_BYTES, _SCRATCH_ALIGNMENT = 2 << 20, 64


class Site(ctypes.Structure):
    """One call in one executable, which holds it as that call's state."""

    _fields_ = tuple(
        (name, c_int64) for name in ("function", "tasks", "workers", "thread_key", "is_dropped")
    )


class _Job(ctypes.Structure):
    """One call, followed by its buffers. It is on the heap, since a helper may start late.

    Stored kernels find `claimed` from the address of `done`, so their distance must stay.
    """

    _fields_ = (
        *((name, c_int64) for name in ("function", "tasks", "taken", "failed", "workers")),
        ("thread_key", c_int64),
        ("owners", c_int64),
        ("done", c_int64),
        ("claimed", c_int64 * (CLAIMING_STAGES * MAX_SHARES)),
    )


def wait_for(counter: Value, least: Index) -> None:
    """Waits until `counter` reaches `least`. All that was written before is then visible."""
    spins = Variable(0)
    for _ in repeat_while(lambda: _run(f"load atomic i64, {counter} acquire, align 8") < least):
        for is_early in either(spins.value < _SPINS):
            if is_early:
                _pause()
            else:
                arguments = (values.constant(I32, value) for value in system.YIELD_ARGUMENTS)
                values.call(system.YIELD_THREAD, I32, *arguments)
        spins.value += 1


def claim(done: Value, stage: int, count: int, worker: Value, shares: int) -> Value:
    """One of a stage's `count` tasks that no other thread gets. Call it once for each of them.

    A worker takes the tasks of its own share before it helps with the next. So a core meets the
    same rows in layer after layer, and finds them in its cache.
    """
    counters = done.cast("ptrtoint", I64) + (_Job.claimed.offset - _Job.done.offset)
    share, task = Variable(worker % shares), Variable(-1)
    for _ in repeat_while(lambda: task.value < 0):
        start, stop = portion(share.value, shares, count)
        taken = start + _increase(counters + (share.value + stage * MAX_SHARES) * _WORD, None)
        task.value = values.where(taken < stop, taken, -1)
        share.value = (share.value + 1) % shares
    return task.value


def _pause() -> None:
    """Idles for a moment. Arm takes a barrier, since most of its cores ignore their own hint."""
    if system.IS_ARM:
        values.call("llvm.aarch64.isb", VOID, values.constant(I32, _WHOLE_SYSTEM))
    else:
        values.call("llvm.x86.sse2.pause", VOID)


def _run(instruction: str, result: str = I64) -> Value:
    return Value(ir.current().run(instruction), result)


# Below, an address is an integer.
def _pointer(address: Index, field: Any = None) -> Value:
    return (index(address) + (field.offset if field else 0)).cast("inttoptr", POINTER)


def _read(address: Index, field: Any = None, kind: str = I64) -> Value:
    return _run(f"load {kind}, {_pointer(address, field)}", kind)


def _write(address: Index, field: Any, value: Index) -> None:
    ir.current().append(f"store {index(value)}, {_pointer(address, field)}")


def _increase(address: Index, field: Any, amount: Index = 1) -> Value:
    """Returns the value before."""
    return _run(f"atomicrmw add {_pointer(address, field)}, {index(amount)} acq_rel")


def _call(function: Index, *arguments: Index) -> Value:
    operands = ", ".join(str(index(argument)) for argument in arguments)
    return _run(f"call i64 {_pointer(function).name}({operands})")


def _stack(size: int) -> Value:
    return Value(ir.current().allocate(I64, ceil_div(size, _WORD)), POINTER).cast("ptrtoint", I64)


def _request(structure: Any, **fields: Index) -> Value:
    """A structure on the stack. A narrow field is written with the padding that follows it."""
    size = ctypes.sizeof(structure)
    address = _stack(size)
    for name, value in dict(fields, struct_size=size, extension_start=0).items():
        _write(address, getattr(structure, name), value)
    return address


def _ask_xla(frame: Value, function: Any, request: Value) -> Value:
    """Calls a function of XLA's interface, and returns its error or 0."""
    return _call(_read(_read(frame, abi.CallFrame.api), function), request)


def _succeeds(frame: Value, function: Any, structure: Any, **fields: Index) -> Value:
    """For requests to the thread pool, which a call can do without."""
    request = _request(structure, ctx=_read(frame, abi.CallFrame.ctx), **fields)
    error = _ask_xla(frame, function, request)
    with when(~error.equals(0)):
        _ask_xla(frame, abi.Api.XLA_FFI_Error_Destroy, _request(abi.DestroyError, error=error))
    return error.equals(0)


def _thread_scratch(key: Value) -> Value:
    """Its address, or 0 if no memory is left."""
    block = Variable(values.call(system.GET_THREAD_VALUE, POINTER, key).cast("ptrtoint", I64))
    with when(block.value.equals(0)):
        size = index(THREAD_SCRATCH_BYTES + _SCRATCH_ALIGNMENT)
        block.value = values.call("malloc", POINTER, size).cast("ptrtoint", I64)
        values.call(system.SET_THREAD_VALUE, I32, key, _pointer(block.value))
    return (block.value + (_SCRATCH_ALIGNMENT - 1)) & -_SCRATCH_ALIGNMENT


def _work(job: Value, scratch: Value) -> None:
    worker, task = _increase(job, _Job.workers), Variable(_increase(job, _Job.taken))
    for _ in repeat_while(lambda: task.value < _read(job, _Job.tasks)):
        done, buffers = job + _Job.done.offset, job + ctypes.sizeof(_Job)
        status = _call(_read(job, _Job.function), task.value, worker, done, buffers, scratch)
        with when(~status.equals(0)):
            _increase(job, _Job.failed)
        _increase(job, _Job.done)
        task.value = _increase(job, _Job.taken)


def _release(job: Value) -> None:
    with when(_increase(job, _Job.owners, -1).equals(1)):
        values.call("free", VOID, _pointer(job))


def _constant(data: bytes) -> Value:
    return Value(ir.current().module.constant(data, _WORD), POINTER).cast("ptrtoint", I64)


def _leave_to_python(frame: Value) -> None:
    """Python returns nothing when Ctrl-C stops it, so it writes over an impossible error."""
    error, no_answer = _stack(_WORD), 1
    _write(error, None, no_answer)
    values.call(PYTHON, VOID, frame, error)
    with when(_read(error).equals(no_answer)):
        finish(_fail(frame, "interrupted while loading a jaxkernels kernel"))
    finish(_read(error))


def _site(frame: Value) -> Value:
    """For a frame that runs a kernel. Any other ends here."""
    extension = _read(frame, abi.CallFrame.extension_start)
    with when(~extension.equals(0)):
        kind = _read(extension, abi.ExtensionBase.type, I32)
        with when(kind.equals(abi.METADATA_EXTENSION)):
            _leave_to_python(frame)
    with when(~_read(frame, abi.CallFrame.stage, I32).equals(abi.EXECUTE)):
        _leave_to_python(frame)
    request = _request(
        abi.GetState,
        ctx=_read(frame, abi.CallFrame.ctx),
        stage=abi.INSTANTIATE,
        type_id=_constant(bytes(c_int64(SITE_TYPE))),
    )
    error = _ask_xla(frame, abi.Api.XLA_FFI_State_Get, request)
    finish(error, only_if=~error.equals(0))
    return _read(request, abi.GetState.state)


def _new_job(frame: Value, site: Value) -> Value:
    args, rets = frame + abi.CallFrame.args.offset, frame + abi.CallFrame.rets.offset
    # A complex first operand is only ballast: see launch.py.
    operands = _read(args, abi.Args.args)
    skipped = _read(_read(operands), abi.Buffer.dtype, I32).equals(abi.COMPLEX64).cast("zext", I64)
    inputs, outputs = _read(args, abi.Args.size) - skipped, _read(rets, abi.Rets.size)
    size = (inputs + outputs) * _WORD + ctypes.sizeof(_Job)
    job = _allocated(frame, values.call("calloc", POINTER, index(1), size).cast("ptrtoint", I64))
    for first, count, buffers in (
        (index(0), inputs, operands + skipped * _WORD),
        (inputs, outputs, _read(rets, abi.Rets.rets)),
    ):
        for i in loop(count):
            data = _read(_read(buffers + i * _WORD), abi.Buffer.data)
            _write(job + ctypes.sizeof(_Job) + (first + i) * _WORD, None, data)
    for name in ("function", "tasks", "thread_key"):
        _write(job, getattr(_Job, name), _read(site, getattr(Site, name)))
    _write(job, _Job.owners, 1)
    return job


def _allocated(frame: Value, address: Value) -> Value:
    with when(address.equals(0)):
        finish(_fail(frame, "no memory is left to start a jaxkernels kernel"))
    return address


def _fail(frame: Value, message: str) -> Value:
    text = _constant(f"{message}\0".encode())
    request = _request(abi.CreateError, message=text, errc=abi.INTERNAL_ERROR)
    return _ask_xla(frame, abi.Api.XLA_FFI_Error_Create, request)


def _start_helpers(frame: Value, site: Value, job: Value) -> None:
    threads = _stack(_WORD)
    with when(
        _succeeds(
            frame, abi.Api.XLA_FFI_ThreadPool_NumThreads, abi.CountThreads, num_threads=threads
        )
    ):
        for _ in loop(1, values.minimum(_read(threads), _read(site, Site.workers))):
            _increase(job, _Job.owners)
            task = Value("@helper", POINTER).cast("ptrtoint", I64)
            schedule = abi.Api.XLA_FFI_ThreadPool_Schedule
            with when(~_succeeds(frame, schedule, abi.Schedule, task=task, data=job)):
                _increase(job, _Job.owners, -1)


def source() -> str:
    """The handler's IR. It holds no address, so its machine code suits any process."""
    module = ir.Module()
    with module.define(DROP, VOID, [I64], exported=True) as (argument,):
        flag = _pointer(Value(argument, I64), Site.is_dropped)
        ir.current().append(f"store atomic i64 1, {flag} release, align {_WORD}")
        ir.current().append("ret void")
    with module.define("helper", VOID, [I64], exported=False) as (argument,):
        job = Value(argument, I64)
        scratch = _thread_scratch(_read(job, _Job.thread_key))
        with when(~scratch.equals(0)):
            _work(job, scratch)
        _release(job)
        ir.current().append("ret void")
    with module.define(HANDLER, I64, [I64], exported=True) as (argument,):
        frame = Value(argument, I64)
        site = _site(frame)
        scratch = _allocated(frame, _thread_scratch(_read(site, Site.thread_key)))
        job = _new_job(frame, site)
        _start_helpers(frame, site, job)
        _work(job, scratch)
        wait_for(_pointer(job, _Job.done), _read(job, _Job.tasks))
        failed = _read(job, _Job.failed)
        _release(job)
        with when(failed > 0):
            finish(_fail(frame, "a jaxkernels kernel went outside one of its arrays"))
        finish(0)
    return str(module)
