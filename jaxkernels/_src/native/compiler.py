"""Turns LLVM IR into machine code for this processor, and loads it.

LLVM is large, so each function imports it, and a program without kernels never does.
"""

import ctypes
import functools
import struct
import threading
from typing import Any

from jaxkernels._src.native import system, target

# IR as text changes between LLVM's major versions, and LLVM aborts on some that it does not expect.
_LLVM = 22
_RUNS_OF_A_BUILDER = 128
# An out-of-order core of the first Armv8, so that every Arm machine runs the same code.
_ARM_PROCESSOR = "cortex-a72"
_ELF_ALLOCATED, _ELF_EXECUTABLE = 2, 4


def check() -> None:
    """Raises an error unless this llvmlite can compile our IR, and the result may run."""
    from llvmlite import binding

    if (major := binding.llvm_version_info[0]) != _LLVM:
        raise RuntimeError(f"it has LLVM {major}, and the kernels are written for LLVM {_LLVM}")
    binding.check_jit_execution()


def identity() -> tuple[Any, ...]:
    """All that `object_code` depends on, but for its argument and our source."""
    import llvmlite
    from llvmlite import binding

    processor = binding.get_default_triple(), _processor(), target.instructions()
    return llvmlite.__version__, binding.llvm_version_info, processor


def _processor() -> str:
    from llvmlite import binding

    return _ARM_PROCESSOR if system.IS_ARM else str(binding.get_host_cpu_name())


def _machine() -> Any:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = [f"{'+' if has else '-'}{name}" for name, has in sorted(target.features().items())]
    if target.features().get("avx512f"):
        features.append("-prefer-256-bit")
    # Level 2 made no network faster, and took a sixth longer.
    return binding.Target.from_triple(binding.get_default_triple()).create_target_machine(
        _processor(), ",".join(features), opt=1, jit=True
    )


@functools.cache
def _passes() -> Any:
    """Made once, since llvmlite never frees a pass manager."""
    from llvmlite import binding

    # Kernels are unrolled and vectorised as they are written. LLVM's -O1 pipeline made them no
    # faster than these passes do, and took six times as long.
    passes = binding.ModulePassManager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    return passes


class _Tools(threading.local):
    """llvmlite leaks 1.5 KB with each pass builder, so one serves many runs.

    Each run leaves a callback in it, which slows later runs and points into the thread's stack.
    """

    runs = 0

    def take(self) -> tuple[Any, Any]:
        """A target machine and its pass builder."""
        from llvmlite import binding

        if self.runs % _RUNS_OF_A_BUILDER == 0:
            machine, options = _machine(), binding.PipelineTuningOptions()
            self._pair = machine, binding.create_pass_builder(machine, options)
        self.runs += 1
        return self._pair


_tools = _Tools()


def object_code(text: str) -> bytes:
    from llvmlite import binding

    machine, builder = _tools.take()
    # A context of its own is freed with the module; the global one keeps every constant.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    _passes().run(module, builder)
    return _emit(machine, module)


def _emit(machine: Any, module: Any) -> bytes:
    """`machine.emit_object(module)` without llvmlite's lock, so that threads compile side by side.

    LLVM allows that, since each has its own machine and each module its own context.
    """
    from llvmlite.binding import ffi

    with ffi.OutputString() as error:
        if not (buffer := ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)):
            raise RuntimeError(str(error))
    start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
    code = ctypes.string_at(start, size)
    ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


def _constants_as_code(code: bytes) -> bytes:
    """Marks every loaded section of an ELF object as executable.

    Linux allows a process about 65,000 memory maps, and joins neighbours with equal permissions.
    So kernels share maps, where each would otherwise take two.
    """
    if not code.startswith(b"\x7fELF"):
        return code
    marked = bytearray(code)
    first, size, count = struct.unpack_from("=40xQ10xHH", code)
    for flags_at in range(first + 8, first + size * count, size):
        (flags,) = struct.unpack_from("=Q", code, flags_at)
        if flags & _ELF_ALLOCATED:
            struct.pack_into("=Q", marked, flags_at, flags | _ELF_EXECUTABLE)
    return bytes(marked)


def provide(**functions: Any) -> None:
    """Lets all code that is loaded from now on call these C functions, and the system's."""
    from llvmlite import binding

    for name, function in (system.library_functions() | functions).items():
        binding.add_symbol(name, ctypes.cast(function, ctypes.c_void_p).value)


class Library:
    """Loaded machine code, which stays in memory as long as this object does."""

    def __init__(self, code: bytes) -> None:
        from llvmlite import binding

        # An engine frees its code all at once. It needs a module only to be created.
        empty = binding.parse_assembly("")
        self._engine = binding.create_mcjit_compiler(empty, _machine())
        self._engine.remove_module(empty)
        self._engine.add_object_file(binding.ObjectFileRef.from_data(_constants_as_code(code)))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        address: int = self._engine.get_function_address(function)
        if not address:
            raise ValueError(f"the machine code has no function {function}")
        return address
