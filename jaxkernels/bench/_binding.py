"""Binds the process to cores. XLA sizes its thread pool from them when it starts."""

import os
import pathlib
import sys

_CPUS = pathlib.Path("/sys/devices/system/cpu")
_FAST, _SLOW, _ALL, _ANY = range(4)


def bind(threads: int | None, power_mode: int) -> list[int] | None:
    """Returns the cores that the process is now bound to, if any. Call before JAX computes."""
    if threads is None and power_mode == _ANY:
        return None
    if sys.platform != "linux":
        raise ValueError(f"--threads and --power_mode need Linux to bind; this is {sys.platform}")
    cores = choose({core: _speed(core) for core in os.sched_getaffinity(0)}, threads, power_mode)
    # Affinity belongs to a thread, and NumPy has started some already.
    for thread in os.listdir("/proc/self/task"):
        os.sched_setaffinity(int(thread), cores)
    return cores


def choose(speeds: dict[int, int], threads: int | None, power_mode: int) -> list[int]:
    """The cores to bind, fastest first. If speeds differ, those of the lowest are the slow ones."""
    cores = sorted(speeds, key=lambda core: (-speeds[core], core))
    fast = [core for core in cores if speeds[core] > min(speeds.values())] or cores
    cores = {_FAST: fast, _SLOW: cores[len(fast) :]}.get(power_mode, cores)
    if not cores:
        raise ValueError("--power_mode=1 asks for the slow cores, but all here report one speed")
    if threads is not None and threads > len(cores):
        raise ValueError(
            f"--threads={threads}, but --power_mode={power_mode} leaves this process only "
            f"{len(cores)} cores: {cores}"
        )
    return cores[:threads]


def _speed(core: int) -> int:
    """Linux reports a core's capacity or its top frequency; a virtual machine may hide both."""
    files = [_CPUS / f"cpu{core}" / name for name in ("cpufreq/cpuinfo_max_freq", "cpu_capacity")]
    return next((int(file.read_text()) for file in files if file.exists()), 0)
