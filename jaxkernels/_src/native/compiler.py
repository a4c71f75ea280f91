"""Turns LLVM IR into machine code for this processor, and loads it."""

import functools
import threading

from llvmlite import binding

from jaxkernels._src.native import target

_lock = threading.Lock()


def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    features = target.features().flatten()
    if target.features().get("avx512f"):
        features += ",-prefer-256-bit"
    return binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), features, opt=2, jit=True
    )


def _optimised(text: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    # A context of its own is freed with the module; the global one keeps every constant.
    module = binding.parse_assembly(text, binding.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # Kernels are unrolled and vectorised as they are written. LLVM's -O1 pipeline made them no
    # faster than these passes do, and took six times as long.
    passes = binding.ModulePassManager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.add_loop_rotate_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, binding.create_pass_builder(machine, binding.PipelineTuningOptions()))
    return module


def object_code(text: str) -> bytes:
    machine = _machine()
    code: bytes = machine.emit_object(_optimised(text, machine))
    return code


@functools.cache
def _engine() -> binding.ExecutionEngine:
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def load(code: bytes, symbol: str) -> int:
    """The address of a function of `code`, which stays in memory for good."""
    with _lock:
        _engine().add_object_file(binding.ObjectFileRef.from_data(code))
        _engine().finalize_object()
        address: int = _engine().get_function_address(symbol)
    if not address:
        raise ValueError(f"the machine code has no function {symbol}")
    return address
