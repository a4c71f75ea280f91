"""One thing to time, and how it is checked and timed whichever library runs it."""

import dataclasses
import pathlib
import time
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxkernels.bench._check import relative_error

# As a share of the largest value. It allows for float16 sums and TF32; a misplaced tap gives ~1.
_AGREEMENT = 2e-2
_COMPARED_ELEMENTS = 1 << 16
_CALLS = 10


@dataclasses.dataclass(frozen=True)
class Runner:
    call: Callable[[], Any]
    wait: Callable[[Any], Any]
    # What `call` returned, as channels-last NumPy arrays by name; empty if nothing compares.
    results: Callable[[Any], dict[str, Any]]
    # Runs a function under the library's profiler: when the device was busy, in nanoseconds.
    profile: Callable[[Callable[[], None]], Iterable[tuple[float, float]]]


@dataclasses.dataclass(frozen=True)
class Entry:
    """Entries of one `group` compute the same thing, and are compared with each other."""

    group: str
    name: str
    prepare: Callable[[], Runner]


def measure(entry: Entry, scratch: pathlib.Path) -> dict[str, Any]:
    runner = entry.prepare()
    record = _agreement(entry, runner.results(runner.call()), scratch)

    def repeat() -> None:
        for _ in range(_CALLS):
            result = runner.call()
        runner.wait(result)

    repeat()
    start = time.perf_counter()
    repeat()
    record["wall_ms"] = (time.perf_counter() - start) * 1e3 / _CALLS
    try:
        record["device_ms"] = busy(runner.profile(repeat)) / 1e6 / _CALLS or None
    except Exception as error:  # The wall time is still worth having.
        record["profiler_error"] = repr(error)
    return record


def busy(intervals: Iterable[tuple[float, float]]) -> float:
    """The length of the union of `(start, end)` intervals."""
    total, reached = 0.0, -np.inf
    for start, end in sorted(intervals):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _agreement(entry: Entry, results: dict[str, Any], scratch: pathlib.Path) -> dict[str, Any]:
    """Compares a seeded sample with that of the group's first entry, from whichever process."""
    if not results:
        return {}
    samples = {
        name: array.flat[np.random.default_rng(0).integers(array.size, size=_COMPARED_ELEMENTS)]
        for name, array in results.items()
    }
    path = scratch / f"{entry.group}.npz"
    if not path.exists():
        np.savez(path, entry_name=entry.name, **samples)
        return {"is_reference": True}
    with np.load(path) as first:
        errors = {name: relative_error(sample, first[name]) for name, sample in samples.items()}
        agrees = all(error <= _AGREEMENT for error in errors.values())
        return {"compared_with": str(first["entry_name"]), "errors": errors, "agrees": agrees}
