"""The one custom call that runs every kernel.

A call carries its kernel's machine code, so a serialized executable runs in any process that has
imported jaxkernels. XLA *instantiates* each call when it compiles or loads an executable. Python
then loads the code, and gives XLA a `Site` to keep as long as that executable. So running needs
no Python, and no table that threads share.

XLA wants the handler's address before all that, but the handler needs LLVM, which is too large to
load on import. So on Linux the address is that of a jump through a pointer, which leads to Python
until the handler has been compiled.
"""

import ctypes
import functools
import mmap
import platform
import struct
import sys
import threading
from ctypes import c_int64, c_void_p
from typing import Any

import jax

from jaxkernels._src.native import abi, cache, compiler, loader, runtime
from jaxkernels._src.native.loader import for_good

NAME = "jaxkernels_native"

_INTEGER_ATTRIBUTES = ("key", "tasks", "workers")
_JUMPS = {
    # mov rax, [rip + 2]; jmp [rax]
    "x86_64": bytes.fromhex("488b0502000000 ff20"),
    # ldr x16, #16; ldr x16, [x16]; br x16; nop
    "aarch64": struct.pack("<4I", 0x58000090, 0xF9400210, 0xD61F0200, 0xD503201F),
}
_JUMP = _JUMPS.get(platform.machine()) if sys.platform == "linux" else None

_lock = threading.RLock()
_destination = for_good(c_void_p())
_site_type = for_good(c_int64(runtime.SITE_TYPE))
_types_known_to_xla: list[Any] = for_good([])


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
    with _lock:
        if _types_known_to_xla:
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
            _types_known_to_xla.append((name, info))
        return error


def _instantiate(frame: Any) -> int | None:
    if reason := obstacle():
        raise RuntimeError(reason)
    if error := _register_site_type(frame):
        return error
    site = loader.load(_attributes(frame.attrs))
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


def _address(callback: Any) -> int:
    return ctypes.cast(for_good(callback), c_void_p).value or 0


def _register(address: int) -> None:
    handler = jax.ffi.pycapsule(abi.Handler(address))
    jax.ffi.register_ffi_target(NAME, {"instantiate": handler, "execute": handler}, platform="cpu")


@cache.remembered
def _handler_code() -> str:
    return loader.pack(runtime.source())


@functools.cache
def _handler() -> compiler.Library:
    python = _address(ctypes.CFUNCTYPE(None, c_void_p, c_void_p)(_handle_into))
    return for_good(compiler.Library(loader.unpack(_handler_code()), **{runtime.PYTHON: python}))


@functools.cache
def _install_handler() -> str | None:
    try:
        compiler.check()
        _destination.value = address = _handler().address(runtime.HANDLER)
    except Exception as error:  # There is no telling how another llvmlite fails.
        return f"llvmlite cannot run them here: {error}"
    if not _JUMP:
        _register(address)
    return None


def obstacle() -> str | None:
    """Why this process can run no kernel. If it can, the compiled handler is now in place."""
    with _lock:
        return _obstacle_on_import or _install_handler()


def _executable(code: bytes) -> int | None:
    """The address of a copy of `code` that may run, if the system allows that."""
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    page.write(code)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    access = mmap.PROT_READ | mmap.PROT_EXEC
    if ctypes.CDLL(None).mprotect(c_void_p(address), ctypes.c_size_t(len(page)), access):
        return None
    for_good(page)
    return address


def _register_jump() -> str | None:
    """Returns why it could not. A handler that XLA rejects would stop all of JAX on the CPU."""
    if not abi.version():
        return "the foreign function interface of this jaxlib is not one that jaxkernels knows"
    if _JUMP:
        address = _executable(_JUMP + struct.pack("P", ctypes.addressof(_destination)))
        if not address:
            return "this process may not make memory executable"
        _destination.value = _address(abi.Handler(_handle))
        _register(address)
    return None


_obstacle_on_import = _register_jump()
