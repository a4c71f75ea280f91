"""The one custom call that runs every kernel.

A call carries its kernel's machine code, so a serialized executable runs in any process that has
imported jaxkernels. XLA *instantiates* each call when it compiles or loads an executable. Python
then loads the code, and gives XLA a `Site` to keep as long as that executable. So running needs
no Python, and no table that threads share.

XLA wants the handler's address before all that, but the handler needs LLVM, which is too large to
load on import. So the address is that of a jump through a pointer, which leads to Python until the
handler has been compiled.
"""

import ctypes
import functools
import sys
import threading
import types
from ctypes import c_int64, c_void_p
from typing import Any

import jax

from jaxkernels._src.native import abi, cache, compiler, loader, runtime, system
from jaxkernels._src.native.loader import for_good

# Stored programs call these. Add a name when kernels need more of the handler than a release gave
# them, so that the release refuses such a program, where it would otherwise crash.
_NAMES = ("jaxkernels_native", "jaxkernels_native_v2", "jaxkernels_native_v3")
NAME = _NAMES[-1]

_INTEGER_ATTRIBUTES = ("key", "tasks", "workers")

_site_type = for_good(c_int64(runtime.SITE_TYPE))
# XLA takes each name once in a process, and a reloader may import this module again. So what XLA
# has been given is kept on `sys`, where the next import finds it.
_process = vars(sys).setdefault(
    "_jaxkernels_entry",
    types.SimpleNamespace(
        lock=threading.RLock(),
        destination=for_good(c_void_p()),
        has_jump=False,
        has_site_type=False,
        # Under which each thread keeps its scratch.
        thread_key=functools.cache(system.new_thread_key),
    ),
)


def _ask_xla(frame: Any, function: str, structure: Any, **fields: Any) -> int | None:
    """Calls a function of XLA's interface, and returns its error."""
    request = structure(ctypes.sizeof(structure), **fields)
    call = abi.Handler(getattr(abi.Api.from_address(frame.api), f"XLA_FFI_{function}"))
    error: int | None = call(ctypes.addressof(request))
    return error


def _text(address: int) -> str:
    span = abi.ByteSpan.from_address(address)
    return ctypes.string_at(span.ptr, span.len).decode()


def _attributes(attrs: Any) -> dict[str, Any]:
    def value(name: str, address: int) -> int | str:
        if name in _INTEGER_ATTRIBUTES:
            return c_int64.from_address(abi.Scalar.from_address(address).value).value
        return _text(address)

    names, values = ((c_void_p * attrs.size).from_address(at) for at in (attrs.names, attrs.attrs))
    return {name: value(name, at) for name, at in zip(map(_text, names), values, strict=True)}


def _register_site_type(frame: Any) -> int | None:
    with _process.lock:
        if _process.has_site_type:
            return None
        name = ctypes.create_string_buffer(NAME.encode())
        info = abi.TypeInfo(ctypes.sizeof(abi.TypeInfo), deleter=_handler().address(runtime.DROP))
        error = _ask_xla(
            frame,
            "Type_Register",
            abi.RegisterType,
            name=abi.ByteSpan(ctypes.addressof(name), len(NAME)),
            type_id=ctypes.addressof(_site_type),
            type_info=ctypes.addressof(info),
        )
        if not error:
            for_good((name, info))
            _process.has_site_type = True
        return error


def _instantiate(frame: Any) -> int | None:
    if reason := obstacle():
        raise RuntimeError(reason)
    if error := _register_site_type(frame):
        return error
    site = loader.load(_attributes(frame.attrs), _process.thread_key())
    state = {"type_id": ctypes.addressof(_site_type), "state": ctypes.addressof(site)}
    if error := _ask_xla(
        frame, "State_Set", abi.SetState, ctx=frame.ctx, stage=abi.INSTANTIATE, **state
    ):
        site.is_dropped = True
    return error


def _handle(address: int) -> int | None:
    """What the compiled handler leaves to Python: XLA's query of its version, and a new call."""
    frame = abi.CallFrame.from_address(address)
    if frame.extension_start:
        extension = abi.MetadataExtension.from_address(frame.extension_start)
        if extension.extension_base.type == abi.METADATA_EXTENSION:
            metadata, version = abi.Metadata.from_address(extension.metadata), abi.version() or ()
            metadata.api_version = abi.ApiVersion(ctypes.sizeof(abi.ApiVersion), None, *version)
            metadata.traits = 0
            return None
    try:
        return _instantiate(frame)
    except BaseException as error:  # ctypes would print it, and return nothing that XLA can use.
        message = f"jaxkernels could not load a CPU kernel: {str(error) or repr(error)}"
        text = ctypes.create_string_buffer(message.encode())
        fields = {"message": ctypes.addressof(text), "errc": abi.INTERNAL_ERROR}
        return _ask_xla(frame, "Error_Create", abi.CreateError, **fields)


def _handle_into(address: int, error: int) -> None:
    c_void_p.from_address(error).value = _handle(address)


@cache.remembered
def _handler_code() -> str:
    return loader.pack(runtime.source())


@functools.cache
def _handler() -> compiler.Library:
    python = for_good(ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(_handle_into))
    compiler.provide(**{runtime.PYTHON: python})
    return for_good(compiler.Library(loader.unpack(_handler_code())))


@functools.cache
def _install_handler() -> str | None:
    try:
        compiler.check()
        _process.destination.value = _handler().address(runtime.HANDLER)
    except Exception as error:  # There is no telling how another llvmlite fails.
        return f"llvmlite cannot run them here: {error}"
    return None


def obstacle() -> str | None:
    """Why this process can run no kernel. If it can, the compiled handler is now in place."""
    with _process.lock:
        return _obstacle_on_import or _install_handler()


def _register_jump() -> str | None:
    """Returns why it could not. A handler that XLA rejects would stop all of JAX on the CPU."""
    if _process.has_jump:
        return None
    if not system.HAS_KERNELS:
        return f"there are no kernels for a {system.MACHINE} processor"
    if not abi.version():
        return "the foreign function interface of this jaxlib is not one that jaxkernels knows"
    if not (address := system.jump_through(_process.destination)):
        return "this process may not make memory executable"
    _process.destination.value = ctypes.cast(for_good(abi.Handler(_handle)), c_void_p).value
    handler = jax.ffi.pycapsule(abi.Handler(address))
    for name in _NAMES:
        stages = {"instantiate": handler, "execute": handler}
        jax.ffi.register_ffi_target(name, stages, platform="cpu")
    _process.has_jump = True
    return None


_obstacle_on_import = _register_jump()
