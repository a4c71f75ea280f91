"""Tests and races the GPU or TPU kernels, races the CPU's on many cores, and writes one file."""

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

from benchmarks.accelerator import report, stages, target

_OUTPUT = flags.DEFINE_string(
    "output", None, "By default ./accelerator-results.json. If it exists, the run goes on from it."
)
_STAGES = flags.DEFINE_list("stages", list(stages.NAMES), "Those to run, in this order.")
_AGAIN = flags.DEFINE_bool("again", False, "Discard the file's results of these stages first.")
_BUDGET = flags.DEFINE_float("budget", 450, "Seconds for all stages together.", lower_bound=1)
_REHEARSE = flags.DEFINE_enum(
    "rehearse",
    None,
    target.PLATFORMS,
    "Interpret this platform's kernels on the CPU, at tiny shapes: checks this command only.",
    case_sensitive=False,
)
_REHEARSAL = "REHEARSAL on a CPU, in the interpreter. Its times say nothing about any accelerator."


def _device() -> list[str]:
    """Its platform and kind. Asked in another process, so that this one never holds the device."""
    script = "import jax; print(jax.default_backend(), jax.devices()[0].device_kind)"
    answer = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60)
    return answer.strip().split(maxsplit=1)


def _results(path: pathlib.Path, kind: str, device: str) -> dict[str, Any]:
    """Those of an earlier run, or none yet."""
    new = {
        "kind": kind,
        "device": device,
        "date": datetime.date.today().isoformat(),
        "python": sys.version.split()[0],
        "precision": "default: float32 products may use TF32, or bfloat16 on a TPU, for everyone",
        "stages": {},
    }
    results = json.loads(path.read_text()) if path.exists() else new
    if (results.get("kind"), results.get("device")) != (kind, device):
        raise app.UsageError(f"{path} is of another device or kind of run; give another --output")
    return results


def main(argv: Sequence[str]) -> int:
    chosen, rehearse = _STAGES.value, _REHEARSE.value is not None
    if argv[1:] or not set(chosen) <= set(stages.NAMES):
        raise app.UsageError(f"give only flags, and as --stages only {','.join(stages.NAMES)}")
    deadline = time.monotonic() + _BUDGET.value
    if rehearse:
        os.environ.update(JAX_PLATFORMS="cpu", CUDA_VISIBLE_DEVICES="")
    platform, device = (
        (_REHEARSE.value, f"interpreted {_REHEARSE.value}") if rehearse else _device()
    )
    if platform not in target.PLATFORMS and chosen != ["cpu"]:
        raise app.UsageError("JAX has no GPU or TPU here; try --stages=cpu or --rehearse=gpu")
    default = f"accelerator-{'rehearsal' if rehearse else 'results'}.json"
    path = pathlib.Path(_OUTPUT.value or default)
    path.parent.mkdir(parents=True, exist_ok=True)
    results = _results(path, _REHEARSAL if rehearse else "measurement", device)
    found, measured = results["stages"], target.Target(platform, rehearse)
    for stage in chosen if _AGAIN.value else ():
        found.pop(stage, None)
    for stage in chosen:
        with tempfile.TemporaryDirectory() as scratch:
            earlier = found.get(stage, {})
            for so_far in stages.run(stage, earlier, pathlib.Path(scratch), deadline, measured):
                found[stage] = so_far | {"faults": report.faults(**so_far)}
                path.write_text(json.dumps(results, indent=1) + "\n")
    shown = {stage: found[stage] for stage in chosen if stage in found}
    faults = [f"{stage}: {fault}" for stage, each in shown.items() for fault in each["faults"]]
    tables = [line for each in shown.values() for line in report.table(each["groups"])]
    print(*tables, *faults, f"Wrote {path}: {results['kind']}", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    app.run(main)
