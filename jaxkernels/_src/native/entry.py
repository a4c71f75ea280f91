"""The one custom call that runs every kernel.

A call carries its kernel's machine code, so a serialized executable runs in any process that has
imported jaxkernels. XLA wants the handler's address before it loads such an executable, but the
handler needs LLVM, which is too large to load on import. So on Linux the address is that of a jump
through a pointer, which leads to Python until the handler has been compiled.
"""

import ctypes
import functools
import importlib
import mmap
import os
import platform
import struct
import sys

import jax
import numpy as np

from jaxkernels._src.native import abi

NAME = "jaxkernels_native"
# XLA passes attributes in alphabetical order.
ATTRIBUTES = ("code", "key", "name", "tasks", "workers")

_JUMPS = {
    # mov rax, [rip + 2]; jmp [rax]
    "x86_64": bytes.fromhex("488b0502000000 ff20"),
    # ldr x16, #16; ldr x16, [x16]; br x16; nop
    "aarch64": struct.pack("<4I", 0x58000090, 0xF9400210, 0xD61F0200, 0xD503201F),
}


def _handle(address: int) -> int | None:
    """What the compiled handler leaves to Python: XLA's query of its version, and a new kernel."""
    frame = abi.CallFrame.from_address(address)
    if frame.extension_start:
        extension = abi.MetadataExtension.from_address(frame.extension_start)
        if extension.extension_base.type == abi.METADATA_EXTENSION:
            metadata = abi.Metadata.from_address(extension.metadata)
            metadata.api_version = abi.ApiVersion(ctypes.sizeof(abi.ApiVersion), None, *abi.VERSION)
            metadata.traits = 0
            return None
    code, key = (ctypes.c_void_p * 2).from_address(frame.attrs.attrs)
    text, number = abi.ByteSpan.from_address(code), abi.Scalar.from_address(key)
    try:
        runtime = importlib.import_module("jaxkernels._src.native.runtime")
        runtime.load(
            ctypes.c_int64.from_address(number.value).value, ctypes.string_at(text.ptr, text.len)
        )
    except Exception as error:  # ctypes would print it, and tell XLA that the kernel has run.
        return _error(frame.api, f"jaxkernels could not load a CPU kernel: {error!r}")
    result: int | None = abi.Handler(_destination.value or 0)(address)
    return result


def _error(api: int, message: str) -> int:
    text = ctypes.create_string_buffer(message.encode())
    size = ctypes.sizeof(abi.CreateError)
    request = abi.CreateError(size, None, ctypes.addressof(text), abi.INTERNAL_ERROR)
    create = abi.Handler(abi.Api.from_address(api).XLA_FFI_Error_Create)
    error: int = create(ctypes.addressof(request))
    return error


python_handler = abi.Handler(_handle)
_destination = ctypes.cast(python_handler, ctypes.c_void_p)


@functools.cache
def _jump() -> mmap.mmap | None:
    if sys.platform != "linux" or platform.machine() not in _JUMPS:
        return None
    with open(os.memfd_create(NAME), "wb", buffering=0) as file:
        file.write(_JUMPS[platform.machine()] + struct.pack("P", ctypes.addressof(_destination)))
        return mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_EXEC)


def _register(address: int) -> None:
    jax.ffi.register_ffi_target(NAME, jax.ffi.pycapsule(abi.Handler(address)), platform="cpu")


def install(handler: int) -> None:
    """Sends every call from now on to the compiled `handler`."""
    _destination.value = handler
    if not _jump():
        _register(handler)


if page := _jump():
    _register(np.frombuffer(page, np.uint8).ctypes.data)
