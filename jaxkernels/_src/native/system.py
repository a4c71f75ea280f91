"""All that differs between operating systems."""

import ctypes
import mmap
import os
import platform
import struct
import sys
import sysconfig
from ctypes import c_size_t, c_void_p
from typing import Any

# Under emulation, Windows names the real processor and not the one that Python was built for.
MACHINE = sysconfig.get_platform() if sys.platform == "win32" else platform.machine()
IS_ARM = MACHINE in ("aarch64", "arm64")
HAS_KERNELS = IS_ARM or MACHINE in ("x86_64", "amd64", "win-amd64")
IS_TESTED = (sys.platform, MACHINE) in (
    ("linux", "x86_64"),
    ("linux", "aarch64"),
    ("win32", "win-amd64"),
    ("darwin", "arm64"),
)
HAS_HUGE_PAGES = sys.platform == "linux"
# The function that offers the core to another thread, and its arguments. On macOS, `sched_yield`
# would also drop the caller to the lowest priority. The zeros are no thread, option or timeout.
YIELD_THREAD, YIELD_ARGUMENTS = {
    "win32": ("SwitchToThread", ()),
    "darwin": ("thread_switch", (0, 0, 0)),
}.get(sys.platform, ("sched_yield", ()))

# The functions that read and set a thread's own value under a key.
GET_THREAD_VALUE, SET_THREAD_VALUE = (
    ("FlsGetValue", "FlsSetValue")
    if sys.platform == "win32"
    else ("pthread_getspecific", "pthread_setspecific")
)
# What the handler and the kernels call on every system.
MEMORY_FUNCTIONS = "calloc", "malloc", "free", "memcpy", "memmove", "memset"
THREAD_FUNCTIONS = YIELD_THREAD, GET_THREAD_VALUE, SET_THREAD_VALUE

_HWCAP, _HWCAP2 = 16, 26

# Each jumps through the pointer whose address follows it, and spoils only a scratch register.
_X86_JUMP = bytes.fromhex("488b0502000000 ff20")  # mov rax, [rip + 2]; jmp [rax]
# ldr x16, #16; ldr x16, [x16]; br x16; nop
_ARM_JUMP = struct.pack("<4I", 0x58000090, 0xF9400210, 0xD61F0200, 0xD503201F)

if sys.platform == "win32":
    _kernel32 = ctypes.WinDLL("kernel32")
    _THIS_PROCESS, _PAGE_EXECUTE_READ = c_void_p(-1), 0x20
    _COMMIT_AND_RESERVE, _PAGE_READWRITE = 0x3000, 4

    def allowed_cores() -> int:
        ours, all_cores = c_size_t(), c_size_t()
        _kernel32.GetProcessAffinityMask(_THIS_PROCESS, *map(ctypes.byref, (ours, all_cores)))
        # A mask covers one group of up to 64 cores, so a full one says nothing.
        return ours.value.bit_count() if ours.value != all_cores.value else os.cpu_count() or 1

    def library_functions() -> dict[str, Any]:
        """Those that LLVM would look for in every DLL, among which are several C runtimes."""
        runtime = ctypes.CDLL("ucrtbase")
        return {
            **{name: runtime[name] for name in MEMORY_FUNCTIONS},
            **{name: _kernel32[name] for name in THREAD_FUNCTIONS},
            # LLVM calls it to touch each page of a large stack frame, as Windows demands.
            "__chkstk": ctypes.WinDLL("ntdll")["__chkstk"],
        }

    def new_thread_key() -> int:
        """For a value of each thread's own, which goes to `free` when that thread ends."""
        key: int = _kernel32.FlsAlloc(ctypes.CDLL("ucrtbase").free)
        if key < 0:
            raise OSError("no thread-local key is left")
        return key

    def _executable(code: bytes) -> int | None:
        size, _kernel32.VirtualAlloc.restype = c_size_t(mmap.PAGESIZE), c_void_p
        page = c_void_p(_kernel32.VirtualAlloc(None, size, _COMMIT_AND_RESERVE, _PAGE_READWRITE))
        if not page:
            return None
        ctypes.memmove(page, code, len(code))
        if not _kernel32.VirtualProtect(page, size, _PAGE_EXECUTE_READ, ctypes.byref(c_size_t())):
            return None
        _kernel32.FlushInstructionCache(_THIS_PROCESS, page, size)
        return page.value

else:

    def allowed_cores() -> int:
        if sys.platform == "linux":
            return len(os.sched_getaffinity(0))
        return os.cpu_count() or 1

    def library_functions() -> dict[str, Any]:
        return {}

    def new_thread_key() -> int:
        key, library = ctypes.c_ulong(), ctypes.CDLL(None)
        if error := library.pthread_key_create(ctypes.byref(key), library.free):
            raise OSError(error, "no thread-local key is left")
        return key.value

    def _executable(code: bytes) -> int | None:
        page, library = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE), ctypes.CDLL(None)
        page.write(code)
        address, size = ctypes.addressof(ctypes.c_char.from_buffer(page)), c_size_t(len(page))
        if library.mprotect(c_void_p(address), size, mmap.PROT_READ | mmap.PROT_EXEC):
            return None
        if sys.platform == "darwin":
            library.sys_icache_invalidate(c_void_p(address), size)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(page))
        return address


def arm_extensions() -> dict[str, bool]:
    """Under LLVM's names, which llvmlite does not report on every Arm system."""
    library = ctypes.CDLL(None)
    if sys.platform == "darwin":

        def has(name: str) -> bool:
            value, size = ctypes.c_int(), c_size_t(ctypes.sizeof(ctypes.c_int))
            key = f"hw.optional.arm.FEAT_{name}".encode()
            library.sysctlbyname(key, ctypes.byref(value), ctypes.byref(size), None, c_size_t(0))
            return bool(value.value)

        return {"dotprod": has("DotProd"), "bf16": has("BF16"), "sme": has("SME")}
    library.getauxval.restype = ctypes.c_ulong
    first, second = (library.getauxval(ctypes.c_ulong(kind)) for kind in (_HWCAP, _HWCAP2))
    return {
        "dotprod": bool(first >> 20 & 1),
        "bf16": bool(second >> 14 & 1),
        "sme": bool(second >> 23 & 1),
    }


def jump_through(pointer: c_void_p) -> int | None:
    """The address of a function that does whatever `pointer` points to when it is called.

    `None` if the system allows no executable memory. The function is never freed.
    """
    jump = _ARM_JUMP if IS_ARM else _X86_JUMP
    return _executable(jump + struct.pack("P", ctypes.addressof(pointer)))
