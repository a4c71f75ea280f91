"""The processor that kernels are compiled for."""

import dataclasses
import functools
import platform
import sys

from jaxkernels._src.native import cores

IS_TESTED_SYSTEM = sys.platform == "linux"
_X86_BASELINE = ("avx2", "fma", "f16c")
# The extensions that kernels gain from. Each other one would only keep a stored program from
# running on another maker's processor.
_X86_USEFUL = frozenset(
    (
        *("64bit", "cmov", "cx8", "cx16", "fxsr", "mmx", "sahf", "xsave", "crc32", "popcnt"),
        *("sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "avx", *_X86_BASELINE),
        *("bmi", "bmi2", "lzcnt", "movbe", "avx512f", "avx512bw", "avx512cd", "avx512dq"),
        *("avx512vl", "avx512vbmi", "avx512vnni"),
    )
)


@dataclasses.dataclass(frozen=True)
class Target:
    """What a kernel's plan may depend on. Tests vary it, to run other processors' code here."""

    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    threads: int
    checked: bool = False  # whether an access outside its array fails the call


@functools.cache
def features() -> dict[str, bool]:
    """For each extension of the instruction set that LLVM knows, whether kernels may use it."""
    from llvmlite import binding

    found = binding.get_host_cpu_features()
    is_x86 = "sse2" in found
    return {name: has and (name in _X86_USEFUL or not is_x86) for name, has in found.items()}


@functools.cache
def instructions() -> tuple[str, ...]:
    """What a processor must have, to run the kernels that are compiled here."""
    return (platform.machine(), *sorted(filter(features().get, features())))


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def current() -> Target:
    threads = cores.usable()
    if features().get("avx512f"):
        return Target(16, 32, threads)
    if features().get("avx"):
        return Target(8, 16, threads)
    return Target(4, 32 if _is_arm() else 16, threads)


def is_tested() -> bool:
    """Whether the kernels' tests have run on this kind of platform."""
    return IS_TESTED_SYSTEM and (_is_arm() or all(map(features().get, _X86_BASELINE)))


def converts_float16() -> bool:
    return _is_arm() or bool(features().get("f16c"))
