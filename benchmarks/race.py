"""Races jaxkernels against plain JAX, PyTorch, torchvision, ONNX Runtime and OpenVINO on CPU.

Usage: python -m benchmarks.race [flags]
"""

import dataclasses
import importlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from absl import app, flags

from benchmarks import report, suite, timing
from benchmarks.contestant import Contestant, Task, check_agreement, for_rivals
from benchmarks.rivals import plain_jax
from jaxkernels.bench import _measure, _workload

# Each module of rivals, with the packages that it races.
_RIVALS = {"pytorch": ("torch", "torchvision"), "onnx_engines": ("onnxruntime", "openvino")}

flags.DEFINE_multi_enum("suite", ["layers"], list(suite.SUITES), "Workloads; may be repeated.")
flags.DEFINE_string("only", "", "An expression to find in 'SUITE WORKLOAD MODE FORMAT'.")
flags.DEFINE_multi_enum("mode", ["forward"], ["forward", "train"], "May be repeated.")
flags.DEFINE_multi_enum(
    "data_format", ["channels_last"], ["channels_last", "channels_first"], "May be repeated."
)
timing.define_subset("rivals", _RIVALS, "Besides plain JAX; leave empty to race only that.")
flags.DEFINE_bool("plain_jax", True, "Race plain JAX too, which takes minutes on some layers.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS


def _jax_contestant(name: str, task: Task, call: Callable[..., Any], *args: Any) -> Contestant:
    def results(out: Any) -> dict[str, Any]:
        named = {"y": jax.tree.leaves(out)[0]} | ({} if task.cotangent is None else out[1])
        return {key: for_rivals(task.workload, key, array) for key, array in named.items()}

    return Contestant(name, lambda: jax.block_until_ready(call(*args)), results)


def _contestants(program: _measure.Program) -> list[Contestant]:
    task = Task.of(program.workload, *program.arguments)
    field = [_jax_contestant(report.OURS, task, program.compiled, *program.arguments)]
    if FLAGS.plain_jax and (plain := plain_jax.forward(task)):
        call = jax.jit(_workload.with_gradients(plain) if program.backward else plain)
        field.append(_jax_contestant(report.PLAIN, task, call, *program.arguments))
    rivals = (importlib.import_module(f"benchmarks.rivals.{name}") for name in FLAGS.rivals)
    return field + [entry for rival in rivals for entry in rival.contestants(task)]


def _race(row: report.Race) -> report.Race:
    workload = dataclasses.replace(
        suite.SUITES[row["suite"]][row["workload"]],
        channels_first=row["data_format"] == "channels_first",
    )
    program = _measure.build(workload, backward=row["mode"] == "train")
    field = _contestants(program)
    # Others round along the way in bfloat16, and keep float32 coordinates.
    allowed = 1e-3 if workload.dtype == "float32" else 0.25
    return {
        "distance": check_agreement(field, lambda _: allowed),
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": program.compile_seconds,
        "temporary_bytes": program.temporary_bytes,
    }


def _tables(races: Sequence[report.Race]) -> str:
    return f"{report.details(races)}\n\n{report.summary(races)}"


def main(argv: Sequence[str]) -> None:
    timing.set_up(argv)
    rows = {
        f"{group} {name} {mode} {layout}": {
            "workload": name,
            "suite": group,
            "operator": workload.operator,
            "mode": mode,
            "data_format": layout,
        }
        for layout, mode, group in itertools.product(FLAGS.data_format, FLAGS.mode, FLAGS.suite)
        for name, workload in suite.SUITES[group].items()
    }
    plan = [rows[name] for name in timing.chosen(FLAGS.only, rows)]
    packages = [package for rival in FLAGS.rivals for package in _RIVALS[rival]]
    timing.run("benchmarks.race", packages, plan, _race, _tables)


if __name__ == "__main__":
    app.run(main)
