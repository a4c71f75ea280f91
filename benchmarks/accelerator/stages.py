"""Runs the stages one after another, each in its own process, within a time budget."""

import contextlib
import importlib.util
import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from benchmarks.accelerator import worker
from benchmarks.accelerator.target import Target

ROOT = pathlib.Path(__file__).parents[2]
# Each stage's share of the budget. What one leaves over is divided among those after it.
_SHARES = {"tests": 2.5, "ours": 5.0, "pytorch": 1.5, "triton": 0.5, "sweep": 1.0}
# A worker that is silent for this many seconds is taken to hang.
_PATIENCE = 75
# The first holds the accesses that no interpreter runs, so a card's first faults show there.
_TEST_FILES = {
    "gpu": ("gpu_access", "gpu_product", "pallas_gpu", "gpu_sampler"),
    "tpu": ("pallas_tpu",),
}
_REAL_TESTS = " or ".join(
    f"Real{name}Test" for name in ("Access", "Product", "DeformConv", "Pool", "Kernels", "Sampler")
)
_REHEARSED_TESTS = "InterpretedKernelsTest and reverse_mode"


def run_all(scratch: pathlib.Path, budget: float, target: Target) -> Iterator[tuple[str, Any]]:
    """Yields each stage's name and outcome."""
    end, shares = time.monotonic() + budget, dict(_SHARES)
    if target.platform == "tpu":
        del shares["pytorch"], shares["triton"]
    for stage in list(shares):
        start = time.monotonic()
        deadline = start + (end - start) * shares[stage] / sum(shares.values())
        del shares[stage]
        print(f"== {stage}: up to {deadline - start:.0f} s", flush=True)
        if stage == "tests":
            outcome = _tests(scratch, deadline, target)
        else:
            outcome = _entries(stage, scratch, deadline, target)
        yield stage, outcome | {"seconds": round(time.monotonic() - start, 1)}


def _tests(scratch: pathlib.Path, deadline: float, target: Target) -> dict[str, Any]:
    selection = _REHEARSED_TESTS if target.rehearse else _REAL_TESTS
    files = [f"tests/backends/{name}_test.py" for name in _TEST_FILES[target.platform]]
    command = [sys.executable, "-m", "pytest", *files, "-k", selection]
    # One line a test, so that a run that is stopped still tells which ones passed.
    command += ["-vv", "--tb=short", "-W", "ignore::DeprecationWarning"]
    # Processes can share a GPU, but not a TPU.
    if importlib.util.find_spec("xdist") and target.platform == "gpu":
        command += ["-p", "xdist.plugin", "-n", str(min(os.cpu_count() or 1, 12))]
    # Warnings are errors, and a plugin that the machine happens to have may give one as it starts,
    # as pytest-benchmark does beside xdist.
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    log = scratch / "tests.log"
    with log.open("w") as output:
        status = supervise(command, environment, deadline, output=output)
    text = log.read_text()
    passed = text.count("PASSED")
    if status == "finished" and not passed:
        status = "every test was skipped"
    return {
        "status": status,
        "passed": passed,
        "log": text[-(500 if status == "finished" else 50_000) :],
    }


def _entries(stage: str, scratch: pathlib.Path, deadline: float, target: Target) -> dict[str, Any]:
    arguments = stage, target.platform, "rehearse" if target.rehearse else "measure", str(scratch)
    command = [sys.executable, "-m", "benchmarks.accelerator.worker", *arguments]
    # Apart from JAX, PyTorch has the GPU's profiler and its own cuDNN to itself.
    environment = {"JAX_PLATFORMS": "cpu"} if stage == "pytorch" else {}
    while True:
        before = worker.read(scratch)
        status = supervise(command, environment, deadline, journal=scratch / worker.JOURNAL)
        if status in ("finished", "out of time") or worker.read(scratch) == before:
            return {"status": status}


def supervise(
    command: Sequence[str],
    environment: Mapping[str, str],
    deadline: float,
    *,
    output: Any = None,
    journal: pathlib.Path | None = None,
) -> str:
    """Runs `command` until it ends, `deadline` passes, or `journal` stops growing."""
    started = time.time()
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env={**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", **environment},
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        while process.poll() is None:
            if time.monotonic() > deadline:
                return "out of time"
            written = journal.stat().st_mtime if journal and journal.exists() else 0
            if journal and time.time() - max(started, written) > _PATIENCE:
                return "hung"
            time.sleep(0.1)
        return f"exit status {process.returncode}" if process.returncode else "finished"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
