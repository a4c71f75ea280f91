"""The compiled handler, which finds a call's kernel and runs its tasks on XLA's threads.

The calling thread works too, and threads take tasks in order from one counter. So a call ends even
if no helper ever starts, and a task waits only for tasks that are already running.
"""

import base64
import ctypes
import functools
import hashlib
import sys
import threading
import zlib
from ctypes import c_int64, c_void_p
from typing import Any

from jaxkernels._src.native import abi, compiler, entry, ir, values
from jaxkernels._src.native.control import Variable, ceil_div, finish, loop, repeat_while, when
from jaxkernels._src.native.ir import I32, I64, POINTER, VOID
from jaxkernels._src.native.values import Index, Value, index

# A kernel's function, of a task, a worker, the count of ended tasks, and the buffers.
ENTRY = "kernel_entry"
_WORD = 8
_BUCKETS = 1 << 10
_OUT_OF_BOUNDS = ctypes.create_string_buffer(b"a jaxkernels kernel went outside one of its arrays")
_OUT_OF_MEMORY = ctypes.create_string_buffer(b"no memory is left to start a jaxkernels kernel")


class _Loaded(ctypes.Structure):
    """A link in the hash table of kernels."""

    _fields_ = (("key", c_int64), ("function", c_void_p), ("next", c_void_p))


class _Job(ctypes.Structure):
    """One call, followed by its buffers. It is on the heap, since a helper may start late."""

    _fields_ = tuple(
        (name, c_int64)
        for name in ("function", "tasks", "taken", "done", "failed", "workers", "owners")
    )


_buckets = (c_void_p * _BUCKETS)()
_loaded: dict[int, _Loaded] = {}
_lock = threading.Lock()


def build(text: str) -> tuple[int, bytes]:
    """Compiles and loads a kernel. Returns the `key` and `code` attributes of its calls."""
    key = int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1
    code = base64.b64encode(zlib.compress(compiler.object_code(text.replace(ENTRY, f"k{key}"))))
    load(key, code)
    return key, code


def load(key: int, code: bytes) -> None:
    with _lock:
        _install_handler()
        if key not in _loaded:
            function = compiler.load(zlib.decompress(base64.b64decode(code)), f"k{key}")
            _loaded[key] = _Loaded(key, function, _buckets[key % _BUCKETS])
            _buckets[key % _BUCKETS] = ctypes.addressof(_loaded[key])


def acquire(pointer: Value) -> Value:
    """Reads a counter, and with it all that was written before it was last increased."""
    return _run(f"load atomic i64, {pointer} acquire, align {_WORD}")


def yield_thread() -> None:
    values.call("SwitchToThread" if sys.platform == "win32" else "sched_yield", I32)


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


def _ask_xla(frame: Value, function: Any, request: Any, **fields: Index) -> Value:
    """Calls a function of XLA's interface, and returns its error or 0."""
    address = _stack(ctypes.sizeof(request))
    for name, value in dict(fields, struct_size=ctypes.sizeof(request), extension_start=0).items():
        _write(address, getattr(request, name), value)
    return _call(_read(_read(frame, abi.CallFrame.api), function), address)


def _succeeds(frame: Value, function: Any, request: Any, **fields: Index) -> Value:
    """For requests to the thread pool, which a call can do without."""
    error = _ask_xla(frame, function, request, ctx=_read(frame, abi.CallFrame.ctx), **fields)
    with when(~error.equals(0)):
        _ask_xla(frame, abi.Api.XLA_FFI_Error_Destroy, abi.DestroyError, error=error)
    return error.equals(0)


def _work(job: Value) -> None:
    worker, task = _increase(job, _Job.workers), Variable(_increase(job, _Job.taken))
    for _ in repeat_while(lambda: task.value < _read(job, _Job.tasks)):
        done, buffers = job + _Job.done.offset, job + ctypes.sizeof(_Job)
        status = _call(_read(job, _Job.function), task.value, worker, done, buffers)
        with when(~status.equals(0)):
            _increase(job, _Job.failed)
        _increase(job, _Job.done)
        task.value = _increase(job, _Job.taken)


def _release(job: Value) -> None:
    with when(_increase(job, _Job.owners, -1).equals(1)):
        values.call("free", VOID, _pointer(job))


def _attribute(frame: Value, name: str) -> Value:
    attributes = _read(frame + abi.CallFrame.attrs.offset, abi.Attrs.attrs)
    scalar = _read(attributes + entry.ATTRIBUTES.index(name) * _WORD)
    return _read(_read(scalar, abi.Scalar.value))


def _find_kernel(frame: Value) -> Value:
    """The kernel's function. Where there is none, Python handles the call instead."""
    python = ctypes.cast(entry.python_handler, c_void_p).value or 0
    extension = _read(frame, abi.CallFrame.extension_start)
    with when(~extension.equals(0)):
        kind = _read(extension, abi.ExtensionBase.type, I32)
        with when(kind.equals(abi.METADATA_EXTENSION)):
            finish(_call(python, frame))
    key = _attribute(frame, "key")
    link = Variable(acquire(_pointer(key % _BUCKETS * _WORD + ctypes.addressof(_buckets))))

    def holds_another() -> Value:
        with when(link.value.equals(0)):
            finish(_call(python, frame))
        return ~_read(link.value, _Loaded.key).equals(key)

    for _ in repeat_while(holds_another):
        link.value = _read(link.value, _Loaded.next)
    return _read(link.value, _Loaded.function)


def _new_job(frame: Value, function: Value) -> Value:
    args, rets = frame + abi.CallFrame.args.offset, frame + abi.CallFrame.rets.offset
    inputs, outputs = _read(args, abi.Args.size), _read(rets, abi.Rets.size)
    size = (inputs + outputs) * _WORD + ctypes.sizeof(_Job)
    job = values.call("calloc", POINTER, index(1), size).cast("ptrtoint", I64)
    with when(job.equals(0)):
        finish(_fail(frame, _OUT_OF_MEMORY))
    for first, count, buffers in (
        (index(0), inputs, _read(args, abi.Args.args)),
        (inputs, outputs, _read(rets, abi.Rets.rets)),
    ):
        for i in loop(count):
            data = _read(_read(buffers + i * _WORD), abi.Buffer.data)
            _write(job + ctypes.sizeof(_Job) + (first + i) * _WORD, None, data)
    _write(job, _Job.function, function)
    _write(job, _Job.tasks, _attribute(frame, "tasks"))
    _write(job, _Job.owners, 1)
    return job


def _fail(frame: Value, message: Any) -> Value:
    fields = {"message": ctypes.addressof(message), "errc": abi.INTERNAL_ERROR}
    return _ask_xla(frame, abi.Api.XLA_FFI_Error_Create, abi.CreateError, **fields)


def _start_helpers(frame: Value, job: Value) -> None:
    threads = _stack(_WORD)
    with when(
        _succeeds(
            frame, abi.Api.XLA_FFI_ThreadPool_NumThreads, abi.CountThreads, num_threads=threads
        )
    ):
        for _ in loop(1, values.minimum(_read(threads), _attribute(frame, "workers"))):
            _increase(job, _Job.owners)
            task = Value("@helper", POINTER).cast("ptrtoint", I64)
            schedule = abi.Api.XLA_FFI_ThreadPool_Schedule
            with when(~_succeeds(frame, schedule, abi.Schedule, task=task, data=job)):
                _increase(job, _Job.owners, -1)


@functools.cache
def _install_handler() -> None:
    module = ir.Module()
    with module.define("helper", VOID, [I64], exported=False) as (argument,):
        _work(Value(argument, I64))
        _release(Value(argument, I64))
        ir.current().append("ret void")
    with module.define("handler", I64, [I64], exported=True) as (argument,):
        frame = Value(argument, I64)
        job = _new_job(frame, _find_kernel(frame))
        _start_helpers(frame, job)
        _work(job)
        for _ in repeat_while(lambda: acquire(_pointer(job, _Job.done)) < _read(job, _Job.tasks)):
            yield_thread()
        failed = _read(job, _Job.failed)
        _release(job)
        with when(failed > 0):
            finish(_fail(frame, _OUT_OF_BOUNDS))
        finish(0)
    entry.install(compiler.load(compiler.object_code(str(module)), "handler"))
