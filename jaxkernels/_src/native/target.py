"""The processor that kernels are compiled for."""

import dataclasses
import functools
import sys

from jaxkernels._src.native import cores, system

_X86_BASELINE = ("avx2", "fma", "f16c")
# The extensions that kernels gain from. Each other one would only keep a stored program from
# running on another maker's processor.
_X86_USEFUL = frozenset(
    (
        *("64bit", "cmov", "cx8", "cx16", "fxsr", "mmx", "sahf", "xsave", "crc32", "popcnt"),
        *("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", *_X86_BASELINE),
        *("bmi", "bmi2", "lzcnt", "movbe", "avx512f", "avx512bw", "avx512cd", "avx512dq"),
        *("avx512vl", "avx512vbmi", "avx512vnni", "avx512bf16", "avxvnni"),
    )
)
_DOTS = frozenset(("avx2", "avx512bw", "avxvnni", "avx512vnni", "avx512bf16", "dotprod", "bf16"))


@dataclasses.dataclass(frozen=True)
class Target:
    """What a kernel's plan may depend on. Tests vary it, to run other processors' code here."""

    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    threads: int
    checked: bool = False  # whether an access outside its array fails the call
    # On NEON a factor can be one lane of a register. x86 broadcasts it.
    is_neon: bool = False
    # Those whose dots are faster here than that of float32.
    extensions: frozenset[str] = frozenset()


@functools.cache
def _of_host() -> dict[str, bool]:
    from llvmlite import binding

    return system.arm_extensions() if system.IS_ARM else dict(binding.get_host_cpu_features())


@functools.cache
def features() -> dict[str, bool]:
    """For each extension that LLVM knows, whether kernels may use it. On Arm those are the dots."""
    return {name: has and name in _X86_USEFUL | _DOTS for name, has in _of_host().items()}


@functools.cache
def _fast_dots() -> frozenset[str]:
    found = frozenset(filter(features().get, _DOTS))
    # Intel's and Apple's bfloat16 dots are no faster than float32. Only AMD has SSE4a.
    is_slow = sys.platform == "darwin" if system.IS_ARM else not _of_host().get("sse4a")
    return found - {"avx512bf16", "bf16"} if is_slow else found


def has_matrix_unit() -> bool:
    """Whether the processor has AMX or SME, which XLA may use for narrow types, and we do not."""
    return any(map(_of_host().get, ("amx-tile", "sme")))


@functools.cache
def instructions() -> tuple[str, ...]:
    """What a processor must have, to run the kernels that are compiled here."""
    return (system.MACHINE, *sorted(filter(features().get, features())))


def current() -> Target:
    lanes = 16 if features().get("avx512f") else 8 if features().get("avx") else 4
    registers = 32 if lanes == 16 or system.IS_ARM else 16
    return Target(lanes, registers, cores.usable(), False, system.IS_ARM, _fast_dots())


def is_tested() -> bool:
    """Whether the kernels' tests have run on this kind of platform."""
    return system.IS_TESTED and (system.IS_ARM or all(map(features().get, _X86_BASELINE)))


def converts_float16() -> bool:
    return system.IS_ARM or bool(features().get("f16c"))
