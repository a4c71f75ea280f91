"""The stages of a run. Each has steps, which run one after another in processes of their own."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import os
import pathlib
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.accelerator import worker
from benchmarks.accelerator.target import SAMPLERS, Target
from benchmarks.networks import table
from jaxkernels._src.native import cores

ROOT = pathlib.Path(__file__).parents[2]
OUT_OF_TIME = "out of time"
# A worker that is silent for this many seconds is taken to hang.
_PATIENCE = 75


@dataclasses.dataclass(frozen=True)
class _Family:
    operators: tuple[str, ...] = ()
    # Under tests/backends, as `file::Class`, without the class's `Real` or `Interpreted`.
    gpu_tests: tuple[str, ...] = ()
    tpu_tests: tuple[str, ...] = ()


_FAMILIES = {
    # No interpreter runs these instructions, so a card's first faults show here.
    "access": _Family(gpu_tests=("gpu_access::Access", "gpu_product::Product")),
    "deform": _Family(
        ("deform_conv2d",),
        gpu_tests=("pallas_gpu::DeformConv", "pallas_gpu::Kernels"),
        tpu_tests=("pallas_tpu::DeformConv", "pallas_tpu::Kernels"),
    ),
    "samplers": _Family(SAMPLERS, gpu_tests=("gpu_sampler::Sampler",)),
    "pools": _Family(("max_pool", "avg_pool"), gpu_tests=("pallas_gpu::Pool",)),
    "defaults": _Family(("conv3d", "interpolate")),
}
# Most valuable first.
NAMES = (*_FAMILIES, "cpu", "sweep")
# One short test of each family.
_REHEARSED_TESTS = "one_number or reverse_mode or test_no_channels or test_max_values_and_gradients"
_NETWORKS = "ResNet-50|MobileNetV2|2-D U-Net"

# From a scratch folder and a deadline to the outcome.
_Step = Callable[[pathlib.Path, float], dict[str, Any]]


def _steps(stage: str, target: Target) -> dict[str, _Step]:
    if stage == "cpu":
        most = cores.usable()
        counts = [most, *(count for count in (8, 4, 2, 1) if count < most)]
        return {f"cores: {n}": functools.partial(_networks, n, target) for n in counts}
    if stage == "sweep":
        return {"sweep": functools.partial(_entries, "sweep", target)}
    family, is_gpu = _FAMILIES[stage], target.platform == "gpu"
    target, steps = dataclasses.replace(target, operators=family.operators), {}
    if tests := family.gpu_tests if is_gpu else family.tpu_tests:
        steps["tests"] = functools.partial(_tests, tests, target)
    if family.operators and target.suite:
        modules = ("ours", "pytorch", "triton") if is_gpu else ("ours",)
        steps |= {module: functools.partial(_entries, module, target) for module in modules}
    return steps


def run(
    stage: str, earlier: Mapping[str, Any], scratch: pathlib.Path, deadline: float, target: Target
) -> Iterator[dict[str, Any]]:
    """Goes on from the stage's `earlier` results, if any. Yields them all after each step."""
    steps = _steps(stage, target)
    outcomes = {name: earlier.get("steps", {}).get(name, {"status": OUT_OF_TIME}) for name in steps}
    pending = [name for name in steps if outcomes[name]["status"] == OUT_OF_TIME]
    if not pending:
        return
    # The file does not hold the values that entries are compared with, so those run again.
    for group, records in earlier.get("groups", {}).items():
        for name, record in records.items():
            worker.write(scratch, group, name, None if "is_reference" in record else record)
    if "pytorch" in pending or "triton" in pending:
        pending = [name for name in steps if name in (*pending, "ours")]
    for name in pending:
        if (start := time.monotonic()) < deadline:
            print(f"== {stage}: {name}", flush=True)
            outcome = steps[name](scratch, deadline)
            outcomes[name] = outcome | {"seconds": round(time.monotonic() - start, 1)}
        groups = worker.read(scratch)
        for group, records in earlier.get("groups", {}).items():
            groups[group] = records | groups.get(group, {})
        yield {"steps": outcomes, "groups": groups}


def _tests(
    tests: Sequence[str], target: Target, scratch: pathlib.Path, deadline: float
) -> dict[str, Any]:
    pairs = [test.split("::") for test in tests]
    kind = "Interpreted" if target.rehearse else "Real"
    selection = " or ".join(f"{kind}{name}Test" for _, name in pairs)
    selection = f"({selection}) and ({_REHEARSED_TESTS})" if target.rehearse else selection
    files = dict.fromkeys(f"tests/backends/{file}_test.py" for file, _ in pairs)
    command = [sys.executable, "-m", "pytest", *files, "-k", selection]
    # One line a test, so that a run that is stopped still tells which ones passed.
    command += ["-vv", "--tb=short", "-W", "ignore::DeprecationWarning"]
    # Processes can share a GPU, but not a TPU.
    if importlib.util.find_spec("xdist") and target.platform == "gpu":
        command += ["-p", "xdist.plugin", "-n", str(min(cores.usable(), 12))]
    # Warnings are errors, and a plugin that the machine happens to have may give one as it starts,
    # as pytest-benchmark does beside xdist.
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    log = scratch / "tests.log"
    with log.open("w") as output:
        status = supervise(command, environment, deadline, output=output, journal=log)
    text = log.read_text()
    passed = text.count("PASSED")
    if status == "finished" and not passed:
        status = "every test was skipped"
    return {
        "status": status,
        "passed": passed,
        "log": text[-(500 if status == "finished" else 50_000) :],
    }


def _entries(module: str, target: Target, scratch: pathlib.Path, deadline: float) -> dict[str, Any]:
    arguments = module, target.platform, "rehearse" if target.rehearse else "measure", str(scratch)
    command = [sys.executable, "-m", "benchmarks.accelerator.worker", *arguments, *target.operators]
    # Apart from JAX, PyTorch has the GPU's profiler and its own cuDNN to itself.
    environment = {"JAX_PLATFORMS": "cpu"} if module == "pytorch" else {}
    while True:
        before = worker.read(scratch)
        status = supervise(command, environment, deadline, journal=scratch / worker.JOURNAL)
        if status == OUT_OF_TIME:
            worker.withdraw_unfinished(scratch)
        if status in ("finished", OUT_OF_TIME) or worker.read(scratch) == before:
            about = scratch / f"{module}.json"
            return {"status": status, **(json.loads(about.read_text()) if about.exists() else {})}


def _networks(count: int, target: Target, scratch: pathlib.Path, deadline: float) -> dict[str, Any]:
    """The network race on so many cores. Every library sizes its pool by the affinity mask."""
    mask, path = sorted(os.sched_getaffinity(0))[:count], scratch / f"{count}.json"
    command = ["taskset", "--cpu-list", ",".join(map(str, mask)), sys.executable]
    command += ["-m", "benchmarks.networks", f"--only={_NETWORKS}", "--batch=1", "--noplain_jax"]
    command += ["--rivals=pytorch,onnxruntime", f"--output={path}"]
    command += ["--size=32", "--rounds=1"] * target.rehearse
    # PyTorch would obey a machine's own setting, whatever the mask.
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "PJRT_NPROC"), str(count))
    status = supervise(command, {"JAX_PLATFORMS": "cpu", **threads}, deadline)
    if status != "finished":
        return {"status": status}
    results = json.loads(path.read_text())
    for race in results["races"]:
        group = f"{race['workload']}, {table.heading(race)}, cores: {count}"
        for name, ms in race["ms"].items():
            worker.write(scratch, group, name, {"wall_ms": ms})
    return {"status": status, "mask": mask, **{k: results[k] for k in ("machine", "versions")}}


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
                return OUT_OF_TIME
            written = journal.stat().st_mtime if journal and journal.exists() else 0
            if journal and time.time() - max(started, written) > _PATIENCE:
                return "hung"
            time.sleep(0.1)
        return f"exit status {process.returncode}" if process.returncode else "finished"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
