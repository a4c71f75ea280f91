"""Races jaxkernels against plain JAX, PyTorch, torchvision, ONNX Runtime and OpenVINO on CPU.

Usage: python -m benchmarks.race [flags]
"""

import dataclasses
import importlib
import itertools
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from absl import app, flags

from benchmarks import report, suite, timing
from benchmarks.contestant import Contestant, Task, check_agreement
from benchmarks.rivals import plain_jax
from jaxkernels.bench import _measure, _workload
from jaxkernels.bench._workload import Workload

_RIVALS = ("pytorch", "onnx_engines")

flags.DEFINE_multi_enum("suite", ["layers"], list(suite.SUITES), "Workloads; may be repeated.")
flags.DEFINE_string("only", "", "An expression to find in 'SUITE WORKLOAD MODE FORMAT'.")
flags.DEFINE_multi_enum("mode", ["forward"], ["forward", "train"], "May be repeated.")
flags.DEFINE_multi_enum(
    "data_format", ["channels_last"], ["channels_last", "channels_first"], "May be repeated."
)
flags.DEFINE_list("rivals", list(_RIVALS), "Besides plain JAX; leave empty to race only that.")
flags.DEFINE_bool("plain_jax", True, "Race plain JAX too, which takes minutes on some layers.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS


def _for_rivals(workload: Workload, name: str, array: Any) -> Any:
    """One of our arguments or results, channels-first and at least 32 bits wide."""
    array = np.asarray(array)
    array = array if array.itemsize >= 4 else array.astype(np.float32)
    stays = workload.channels_first or "x" not in workload.shapes
    return np.ascontiguousarray(array if stays else _workload.to_channels_first(name, array))


def _jax_contestant(name: str, task: Task, call: Callable[..., Any], *args: Any) -> Contestant:
    def results(out: Any) -> dict[str, Any]:
        named = {"y": jax.tree.leaves(out)[0]} | ({} if task.cotangent is None else out[1])
        return {key: _for_rivals(task.workload, key, array) for key, array in named.items()}

    return Contestant(name, lambda: jax.block_until_ready(call(*args)), results)


def _contestants(program: _measure.Program, rivals: Sequence[Any]) -> list[Contestant]:
    workload, arrays = program.workload, program.arguments[0]
    task = Task(
        workload,
        {name: _for_rivals(workload, name, arrays[name]) for name in workload.shapes},
        _for_rivals(workload, "y", program.arguments[1]) if program.backward else None,
        _for_rivals(workload, "y", np.empty(program.output.shape, np.float32)).shape,
    )
    field = [_jax_contestant(report.OURS, task, program.compiled, *program.arguments)]
    if FLAGS.plain_jax and (plain := plain_jax.forward(task)):
        call = jax.jit(_workload.with_gradients(plain) if program.backward else plain)
        field.append(_jax_contestant(report.PLAIN, task, call, *program.arguments))
    return field + [entry for rival in rivals for entry in rival.contestants(task)]


def _race(workload: Workload, mode: str, rivals: Sequence[Any]) -> dict[str, Any]:
    program = _measure.build(workload, backward=mode == "train")
    field = _contestants(program, rivals)
    # Others round along the way in bfloat16, and keep float32 coordinates.
    allowed = 1e-3 if workload.dtype == "float32" else 0.25
    return {
        "distance": check_agreement(field, lambda _: allowed),
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": program.compile_seconds,
        "temporary_bytes": program.temporary_bytes,
    }


def main(argv: Sequence[str]) -> None:
    if argv[1:] or not set(FLAGS.rivals) <= set(_RIVALS):
        raise app.UsageError(f"the race takes only flags, and --rivals only {', '.join(_RIVALS)}")
    timing.set_up()
    rivals = [importlib.import_module(f"benchmarks.rivals.{name}") for name in FLAGS.rivals]
    races = [
        (layout, mode, group, name)
        for layout, mode, group in itertools.product(FLAGS.data_format, FLAGS.mode, FLAGS.suite)
        for name in suite.SUITES[group]
        if re.search(FLAGS.only, f"{group} {name} {mode} {layout}")
    ]
    if not races:
        raise app.UsageError(f"--only={FLAGS.only!r} matches no workload of {FLAGS.suite}")
    versions = {k: v for rival in rivals for k, v in rival.versions().items()}
    results, rows = timing.Results("benchmarks.race", versions), []
    for number, (layout, mode, group, name) in enumerate(races, start=1):
        workload = suite.SUITES[group][name]
        workload = dataclasses.replace(workload, channels_first=layout == "channels_first")
        row = {"workload": name, "suite": group, "operator": workload.operator}
        rows.append(row := row | {"mode": mode, "data_format": layout})
        if results.wants(row):
            results.add(row, race := _race(workload, mode, rivals))
            line = f"[{number}/{len(races)}] {report.progress(row | race)}"
            print(line, file=sys.stderr, flush=True)
            jax.clear_caches()
    print(f"{report.details(results.of(rows))}\n\n{report.summary(results.of(rows))}")


if __name__ == "__main__":
    app.run(main)
