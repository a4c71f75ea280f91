"""Times a training step of stock Flax models on CPU, with and without our convolution.

Usage: python -m benchmarks.flax_keyword [flags]
"""

from collections.abc import Sequence
from typing import Any

import flax
from absl import app, flags

import jaxkernels as jk
from benchmarks import report, timing
from benchmarks.contestant import Contestant, check_agreement
from benchmarks.models import nnx_step, plain_flax, workloads
from jaxkernels.bench import _table

_MODELS = ("ResNet-18", "U-Net, trilinear", "U-Net, transposed")


def contestant(name: str, workload: workloads.Workload) -> tuple[Contestant, float]:
    """The stock model's step, with the keyword if `name` is ours, and the seconds it compiled."""
    model, workload = plain_flax.stock(workload)
    if name == report.OURS:
        model.set_attributes(conv_general_dilated=jk.conv_general_dilated)
    return nnx_step.contestant(name, model, workload)


def _race(name: str) -> dict[str, Any]:
    workload = workloads.MODELS[name]()
    field, seconds = zip(*(contestant(side, workload) for side in report.JAX), strict=True)
    return {
        "workload": name,
        "distance": check_agreement(field, workloads.tolerance)[report.PLAIN],
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": dict(zip(report.JAX, seconds, strict=True)),
    }


def _cells(race: report.Race) -> dict[str, str]:
    return {
        "model": race["workload"],
        "stock ms": f"{race['ms'][report.PLAIN]:.0f}",
        "keyword ms": f"{race['ms'][report.OURS]:.0f}",
        "speed-up": f"{report.speed(race, report.PLAIN):.2f}x",
        "stock compile s": f"{race['compile_s'][report.PLAIN]:.1f}",
        "keyword compile s": f"{race['compile_s'][report.OURS]:.1f}",
        "largest distance": f"{race['distance']:.1e}",
    }


def main(argv: Sequence[str]) -> None:
    names = timing.chosen(argv, flags.FLAGS.only, _MODELS)
    timing.set_up()
    races = list(map(_race, names))
    timing.record("benchmarks.flax_keyword", {"flax": flax.__version__}, races)
    print(_table.markdown(list(map(_cells, races))))


if __name__ == "__main__":
    flags.DEFINE_string("only", "", f"An expression to find in: {'; '.join(_MODELS)}.")
    flags.adopt_module_key_flags(timing)
    app.run(main)
