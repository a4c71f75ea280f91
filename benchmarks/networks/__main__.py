"""Races whole networks, written in plain JAX, against PyTorch, ONNX Runtime, OpenVINO and MNN.

Usage: python -m benchmarks.networks [flags]
"""

import functools
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from absl import app, flags

import jaxkernels as jk
from benchmarks import report, timing
from benchmarks.contestant import Contestant
from benchmarks.networks import rivals, table, workloads

flags.DEFINE_multi_enum(
    "suite",
    None,
    list(workloads.SUITES),
    "May be repeated. By default, convnets and transformers, or seven of them in a narrow type.",
)
flags.DEFINE_string("only", "", f"An expression to find in: {', '.join(workloads.NETWORKS)}.")
flags.DEFINE_multi_enum("mode", ["forward"], ["forward", "train"], "May be repeated.")
flags.DEFINE_multi_enum(
    "precision", ["float32"], ["float32", "bfloat16", "int8"], "May be repeated. No int8 training."
)
flags.DEFINE_multi_integer("batch", [1, 8], "Of inference; may be repeated.", lower_bound=1)
flags.DEFINE_integer("size", None, "Of each axis of an image, in place of the network's own.", 32)
timing.define_subset("rivals", rivals.NAMES, "Besides plain JAX. Only the first two train.")
flags.DEFINE_bool("plain_jax", True, "Race plain JAX too, in float32. It can take minutes.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS

_PRECISIONS = {"float32": None, "bfloat16": "bfloat16"}


def _inference(name: str, workload: workloads.Workload, precision: str) -> tuple[Contestant, None]:
    apply, params, x = workload
    if name == report.PLAIN:
        call = functools.partial(jax.jit(apply), params)
    elif precision == "int8":
        call = jk.quantize(apply, params, samples=workloads.samples(workload), tolerance=None)
    else:
        call = jk.prepare(apply, params, precision=_PRECISIONS[precision])
    return Contestant(name, lambda: jax.block_until_ready(call(x)), lambda y: {"y": y}), None


def _training(name: str, workload: workloads.Workload, precision: str) -> tuple[Contestant, int]:
    """Also returns the bytes of the step's temporary arrays."""
    step = workloads.training_step(workload.apply)
    step = step if name == report.PLAIN else jk.accelerate(step, precision=_PRECISIONS[precision])
    args = workload.params, workload.x, workloads.labels(workload)
    compiled = jax.jit(step).lower(*args).compile()
    entry = Contestant(
        name,
        lambda: jax.block_until_ready(compiled(*args)),
        lambda out: workloads.training_results(*out),
    )
    return entry, compiled.memory_analysis().temp_size_in_bytes


@functools.lru_cache(maxsize=1)
def _rivals(name: str, train: bool) -> rivals.Rivals:
    return rivals.Rivals(name, FLAGS.rivals, train=train)


def _race(row: report.Race) -> report.Race:
    (batch, *shape), precision, train = row["input"], row["precision"], row["mode"] == "train"
    workload = workloads.load(row["workload"], batch, train=train, example_shape=tuple(shape))
    makers = _rivals(row["workload"], train).makers(workload, precision)
    enter, exact = _training if train else _inference, precision == "float32"
    start = time.perf_counter()
    in_jax = [enter(report.OURS, workload, precision)]
    in_jax[0][0].run()
    compile_seconds = time.perf_counter() - start
    if FLAGS.plain_jax or not exact:
        in_jax.append(enter(report.PLAIN if exact else report.OURS_EXACT, workload, "float32"))
    field = [entry for entry, _ in in_jax]
    reference = field[0 if exact else 1]
    expected = reference.results(reference.run())
    measure = workloads.distance if exact else workloads.narrow_error
    errors = {entry.name: measure(entry, expected) for entry in field if entry is not reference}
    left_out = {}
    for name, make in makers.items():
        try:
            entry = make()
            errors[name] = measure(entry, expected)
            field.append(entry)
        except Exception as error:  # Each library has errors of its own.
            left_out[name] = f"{type(error).__name__}: {error}"[:300]
    if makers and len(left_out) == len(makers):
        raise RuntimeError(f"no rival is left, so our own result is in doubt: {left_out}")
    return {
        "distance" if exact else "error": errors,
        "left_out": left_out,
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": compile_seconds,
        "temporary_bytes": {entry.name: size for entry, size in in_jax},
    }


def _names(precision: str) -> Sequence[str]:
    if FLAGS.only and not FLAGS.suite:
        return list(workloads.NETWORKS)
    if precision != "float32" and not FLAGS.suite:
        return workloads.NARROW
    return [
        n for suite in FLAGS.suite or ("convnets", "transformers") for n in workloads.SUITES[suite]
    ]


def _plan() -> Iterator[dict[str, Any]]:
    """The races of one network follow each other, so that they share its rivals' models."""
    chosen = {p: timing.chosen(FLAGS.only, _names(p)) for p in FLAGS.precision}
    for name, mode in itertools.product(
        dict.fromkeys(itertools.chain(*chosen.values())), FLAGS.mode
    ):
        network = workloads.NETWORKS[name]
        *extents, channels = network.example_shape
        batches = [network.train_batch] if mode == "train" else FLAGS.batch
        for batch, precision in itertools.product(batches, chosen):
            if name in chosen[precision] and (mode, precision) != ("train", "int8"):
                shape = [batch, *(FLAGS.size or extent for extent in extents), channels]
                yield {"workload": name, "mode": mode, "precision": precision, "input": shape}


def _tables(races: Sequence[report.Race]) -> str:
    return f"{table.details(races)}\n\n{table.summary(races)}"


def main(argv: Sequence[str]) -> None:
    timing.set_up(argv)
    if not (plan := list(_plan())):
        raise app.UsageError("int8 is raced only with --mode=forward")
    timing.run("benchmarks.networks", rivals.packages(FLAGS.rivals), plan, _race, _tables)


if __name__ == "__main__":
    app.run(main)
