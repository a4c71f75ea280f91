"""The processor that kernels are compiled for."""

import dataclasses
import functools
import os
import platform
import sys

from llvmlite import binding

_X86_BASELINE = ("avx2", "fma", "f16c")


@dataclasses.dataclass(frozen=True)
class Target:
    """What a kernel's plan may depend on. Tests vary it, to run other processors' code here."""

    lanes: int  # float32 values in a vector register
    registers: int  # vector registers
    threads: int
    checked: bool = False  # whether an access outside its array fails the call


@functools.cache
def features() -> binding.FeatureMap:
    return binding.get_host_cpu_features()


def _is_arm() -> bool:
    return platform.machine().lower() in ("aarch64", "arm64")


def current() -> Target:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if features().get("avx512f"):
        return Target(16, 32, cores)
    if features().get("avx"):
        return Target(8, 16, cores)
    return Target(4, 32 if _is_arm() else 16, cores)


def is_tested() -> bool:
    """Whether the kernels' tests have run on this kind of platform."""
    return sys.platform == "linux" and (_is_arm() or all(map(features().get, _X86_BASELINE)))


def converts_float16() -> bool:
    return _is_arm() or bool(features().get("f16c"))
