"""Races one training step of each example model against plain Flax and PyTorch, on CPU.

Usage: python -m benchmarks.models [flags]
"""

import sys
from collections.abc import Sequence
from typing import Any

import flax
from absl import app, flags

from benchmarks import report, timing
from benchmarks.contestant import check_agreement
from benchmarks.models import nnx_step, plain_flax, pytorch, workloads
from benchmarks.rivals.pytorch import VERSIONS
from jaxkernels.bench import _table

flags.DEFINE_string("only", "", f"An expression to find in: {'; '.join(workloads.MODELS)}.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS


def _race(name: str) -> dict[str, Any]:
    workload = workloads.MODELS[name]()
    # Built before our first step, which gives away the weights that they copy.
    rivals = [plain_flax.contestant(workload), *pytorch.contestants(workload)]
    ours, compile_seconds = nnx_step.contestant(report.OURS, workload.model, workload)
    field = [ours, *rivals]
    return {
        "workload": name,
        "input": workload.x.shape,
        "distance": check_agreement(field, workloads.tolerance),
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": compile_seconds,
    }


def _cells(race: report.Race) -> dict[str, str]:
    rival = report.best_rival(race)
    return {
        "model": race["workload"],
        "input": "x".join(map(str, race["input"])),
        "ms": f"{race['ms'][report.OURS]:.0f}",
        "over PyTorch": f"{report.speed(race, rival):.2f}x",
        "over plain Flax": f"{report.speed(race, report.PLAIN):.2f}x",
        "compile s": f"{race['compile_s']:.1f}",
        "largest distance": f"{max(race['distance'].values()):.1e}",
    }


def main(argv: Sequence[str]) -> None:
    names = timing.chosen(argv, FLAGS.only, workloads.MODELS)
    timing.set_up()
    races = []
    for number, name in enumerate(names, start=1):
        races.append(_race(name))
        times = ", ".join(f"{entry} {ms:.0f}" for entry, ms in races[-1]["ms"].items())
        print(f"[{number}/{len(names)}] {name}: {times}", file=sys.stderr, flush=True)
    timing.record("benchmarks.models", {"flax": flax.__version__, **VERSIONS}, races)
    print(_table.markdown([_cells(race) for race in races]))


if __name__ == "__main__":
    app.run(main)
