"""Races jaxkernels against plain JAX, PyTorch, torchvision, ONNX Runtime and OpenVINO on CPU.

Usage: python -m benchmarks.race [flags]
"""

import ctypes
import dataclasses
import importlib
import itertools
import json
import math
import os
import pathlib
import re
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

from benchmarks import report, suite
from benchmarks.contestant import Contestant, Task
from benchmarks.rivals import plain_jax
from jaxkernels.bench import _measure, _workload
from jaxkernels.bench._workload import Workload

_RIVALS = ("pytorch", "onnx_engines")

flags.DEFINE_multi_enum("suite", ["core"], list(suite.SUITES), "Workloads; may be repeated.")
flags.DEFINE_string("only", "", "An expression to find in 'SUITE WORKLOAD MODE FORMAT'.")
flags.DEFINE_multi_enum("mode", ["forward"], ["forward", "train"], "May be repeated.")
flags.DEFINE_multi_enum(
    "data_format", ["channels_last"], ["channels_last", "channels_first"], "May be repeated."
)
flags.DEFINE_list("rivals", list(_RIVALS), "Besides plain JAX; leave empty to race only that.")
flags.DEFINE_integer("rounds", 5, "How many turns each contestant gets.", lower_bound=1)
flags.DEFINE_bool("reuse_memory", True, "Make glibc keep freed memory, for every contestant.")
flags.DEFINE_string("output", None, "Write the results to this JSON file.")
FLAGS = flags.FLAGS

# Thread pools spin for a while after their work, which would slow the next contestant.
_PAUSE_S = 0.03
_TURN_MS = 50
# A contestant this many times slower than the leader needs no more turns.
_HOPELESS = 4


def _reuse_memory() -> None:
    """Without this, each result of 32 MB or more is timed with the page faults of a new mapping.

    The two engines keep their outputs in arenas of their own, and would alone be spared.
    """
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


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
    if plain := plain_jax.forward(task):
        call = jax.jit(_workload.with_gradients(plain) if program.backward else plain)
        field.append(_jax_contestant(report.PLAIN, task, call, *program.arguments))
    return field + [entry for rival in rivals for entry in rival.contestants(task)]


def _check_agreement(workload: Workload, field: Sequence[Contestant]) -> dict[str, float]:
    """Each contestant's distance from ours. A race between different results would be void."""
    ours = field[0].results(field[0].run())
    # Others round along the way in bfloat16, and keep float32 coordinates.
    allowed = 1e-3 if workload.dtype == "float32" else 0.25
    distances = {}
    for entry in field[1:]:
        theirs = entry.results(entry.run())
        distances[entry.name] = max(_distance(theirs[key], ours[key]) for key in ours)
        if not distances[entry.name] <= allowed:
            raise AssertionError(f"{entry.name} differs from ours by {distances[entry.name]:.1e}")
    return distances


def _distance(theirs: Any, ours: Any) -> float:
    """In norm, because a rounding may move a sample across a pixel, and its gradient with it."""
    theirs, ours = (np.asarray(array, np.float32) for array in (theirs, ours))
    if theirs.shape != ours.shape:
        return math.inf
    return float(np.abs(theirs - ours).sum(dtype=np.float64) / np.abs(ours).sum(dtype=np.float64))


def _fastest(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Each one's fastest call, over turns that are interleaved so that all share the noise."""
    best = dict.fromkeys(calls, math.inf)
    for turn, name in itertools.product(range(FLAGS.rounds), calls):
        leader = min((ms for n, ms in best.items() if n not in report.JAX), default=math.inf)
        if turn and name != report.OURS and best[name] > _HOPELESS * leader:
            continue
        time.sleep(_PAUSE_S)
        times = [_measure.milliseconds(calls[name])]
        while sum(times) < _TURN_MS or (len(times) < 2 and times[0] < 4 * _TURN_MS):
            times.append(_measure.milliseconds(calls[name]))
        best[name] = min(best[name], *times)
    return best


def _race(workload: Workload, mode: str, rivals: Sequence[Any]) -> dict[str, Any]:
    program = _measure.build(workload, backward=mode == "train")
    field = _contestants(program, rivals)
    return {
        "distance": _check_agreement(workload, field),
        "ms": _fastest({entry.name: entry.run for entry in field}),
        "compile_s": program.compile_seconds,
        "operations": program.operations,
        "moved_bytes": program.moved_bytes,
        "temporary_bytes": program.temporary_bytes,
    }


def _machine() -> dict[str, Any]:
    """The rates of a large matrix product and of a copy, which bound what any kernel can do."""
    square, vector = jnp.ones((1536, 1536)), jnp.ones(4 << 20)
    multiply, copy = jax.jit(jnp.matmul), jax.jit(jnp.negative)
    ms = _fastest({report.OURS: lambda: multiply(square, square).block_until_ready()})
    copy_ms = _fastest({report.OURS: lambda: copy(vector).block_until_ready()})
    names = re.findall(r"model name\s*: (.*)", pathlib.Path("/proc/cpuinfo").read_text())
    return {
        "cpu": names[0] if names else os.uname().machine,
        "cores": len(os.sched_getaffinity(0)),
        "matmul_gflops": 2 * len(square) ** 3 / ms[report.OURS] / 1e6,
        "copy_gb_per_s": 2 * vector.nbytes / copy_ms[report.OURS] / 1e6,
    }


def main(argv: Sequence[str]) -> None:
    if argv[1:] or not set(FLAGS.rivals) <= set(_RIVALS):
        raise app.UsageError(f"the race takes only flags, and --rivals only {', '.join(_RIVALS)}")
    logging.set_verbosity(logging.WARNING)
    if FLAGS.reuse_memory:
        _reuse_memory()
    jax.config.update("jax_platforms", "cpu")
    rivals = [importlib.import_module(f"benchmarks.rivals.{name}") for name in FLAGS.rivals]
    races = [
        (layout, mode, group, name)
        for layout, mode, group in itertools.product(FLAGS.data_format, FLAGS.mode, FLAGS.suite)
        for name in suite.SUITES[group]
        if re.search(FLAGS.only, f"{group} {name} {mode} {layout}")
    ]
    if not races:
        raise app.UsageError(f"--only={FLAGS.only!r} matches no workload of {FLAGS.suite}")
    rows = []
    for number, (layout, mode, group, name) in enumerate(races, start=1):
        workload = suite.SUITES[group][name]
        workload = dataclasses.replace(workload, channels_first=layout == "channels_first")
        row = {"workload": name, "suite": group, "mode": mode, "data_format": layout}
        rows.append(row | _race(workload, mode, rivals))
        print(f"[{number}/{len(races)}] {report.progress(rows[-1])}", file=sys.stderr, flush=True)
        jax.clear_caches()
    results = {
        "command": shlex.join(["python", "-m", "benchmarks.race", *sys.argv[1:]]),
        "machine": _machine(),
        "versions": {"jax": jax.__version__}
        | {k: v for r in rivals for k, v in r.VERSIONS.items()},
        "races": rows,
    }
    if FLAGS.output:
        pathlib.Path(FLAGS.output).write_text(json.dumps(results, indent=1) + "\n")
    print(report.markdown(results))


if __name__ == "__main__":
    app.run(main)
