"""Tests the GPU or TPU kernels, races them and sweeps their tiles, and writes one results file."""

import datetime
import json
import os
import pathlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from typing import Any

from absl import app, flags

from benchmarks.accelerator import report, stages, target, worker

_OUTPUT = flags.DEFINE_string("output", None, "By default ./accelerator-results.json.")
_BUDGET = flags.DEFINE_float("budget", 450, "Seconds for all stages together.", lower_bound=1)
_REHEARSE = flags.DEFINE_enum(
    "rehearse",
    None,
    target.PLATFORMS,
    "Interpret this platform's kernels on the CPU, at tiny shapes: checks this command only.",
    case_sensitive=False,
)
_REHEARSAL = "REHEARSAL on a CPU, in the interpreter. Its times say nothing about any accelerator."


def _platform() -> str:
    """Asked in another process, so that this one never holds the device."""
    command = [sys.executable, "-c", "import jax; print(jax.default_backend())"]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=60).stdout.strip()


def main(argv: Sequence[str]) -> int:
    if argv[1:]:
        raise app.UsageError(f"unexpected arguments: {argv[1:]}")
    start, platform = time.monotonic(), _REHEARSE.value
    rehearse = platform is not None
    if rehearse:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    elif (platform := _platform()) not in target.PLATFORMS:
        raise app.UsageError(f"JAX runs on {platform!r}, not on a GPU or TPU; try --rehearse=gpu")
    default = f"accelerator-{'rehearsal' if rehearse else 'results'}.json"
    path = pathlib.Path(_OUTPUT.value or default)
    path.parent.mkdir(parents=True, exist_ok=True)
    results: dict[str, Any] = {
        "kind": _REHEARSAL if rehearse else "measurement",
        "date": datetime.date.today().isoformat(),
        "python": sys.version.split()[0],
        "precision": "default: float32 products may use TF32, or bfloat16 on a TPU, for everyone",
        "stages": {},
    }
    with tempfile.TemporaryDirectory() as directory:
        scratch = pathlib.Path(directory)
        budget = _BUDGET.value - (time.monotonic() - start)
        for stage, outcome in stages.run_all(scratch, budget, target.Target(platform, rehearse)):
            groups = worker.read(scratch)
            results["stages"][stage] = outcome
            results["machine"] = groups.pop("machine", {})
            results |= {"faults": report.faults(results["stages"], groups), "groups": groups}
            path.write_text(json.dumps(results, indent=1) + "\n")
    print(*report.table(results["groups"]), *results["faults"], sep="\n")
    print(f"Wrote {path}: {results['kind']}")
    return bool(results["faults"])


if __name__ == "__main__":
    app.run(main)
