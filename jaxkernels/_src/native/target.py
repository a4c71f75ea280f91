"""The processor that kernels are compiled for."""

import dataclasses
import functools

from jaxkernels._src.native import cores, system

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

    @property
    def multiplies_by_lane(self) -> bool:
        """Whether a factor can be one lane of a register, as in NEON. x86 broadcasts it."""
        return (self.lanes, self.registers) == (4, 32)


@functools.cache
def features() -> dict[str, bool]:
    """For each extension of x86-64 that LLVM knows, whether kernels may use it.

    On Arm they use none, since every AArch64 processor has all that they gain from.
    """
    from llvmlite import binding

    found = {} if system.IS_ARM else binding.get_host_cpu_features()
    return {name: has and name in _X86_USEFUL for name, has in found.items()}


@functools.cache
def instructions() -> tuple[str, ...]:
    """What a processor must have, to run the kernels that are compiled here."""
    return (system.MACHINE, *sorted(filter(features().get, features())))


def current() -> Target:
    threads = cores.usable()
    if features().get("avx512f"):
        return Target(16, 32, threads)
    if features().get("avx"):
        return Target(8, 16, threads)
    return Target(4, 32 if system.IS_ARM else 16, threads)


def is_tested() -> bool:
    """Whether the kernels' tests have run on this kind of platform."""
    return system.IS_TESTED and (system.IS_ARM or all(map(features().get, _X86_BASELINE)))


def converts_float16() -> bool:
    return system.IS_ARM or bool(features().get("f16c"))
