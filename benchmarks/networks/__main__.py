"""Races whole networks, written in plain JAX, against PyTorch, ONNX Runtime and OpenVINO on CPU.

Usage: python -m benchmarks.networks [flags]
"""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from absl import app, flags

import jaxkernels as jk
from benchmarks import report, timing
from benchmarks.contestant import Contestant
from benchmarks.networks import table, workloads

_ENGINES = ("onnxruntime", "openvino")
_RIVALS = ("pytorch", "torch_compile", *_ENGINES)

flags.DEFINE_multi_enum("suite", ["headline"], list(workloads.SUITES), "May be repeated.")
flags.DEFINE_string("only", "", f"An expression to find in: {', '.join(workloads.NETWORKS)}.")
flags.DEFINE_multi_enum("mode", ["forward"], ["forward", "train"], "May be repeated.")
flags.DEFINE_multi_integer("batch", [1, 8], "Of inference; may be repeated.", lower_bound=1)
flags.DEFINE_integer("size", None, "Of each axis of an image, in place of the network's own.", 32)
flags.DEFINE_list("rivals", list(_RIVALS), "Besides plain JAX. Only pytorch trains.")
flags.DEFINE_bool("plain_jax", True, "Race plain JAX too, which takes minutes on some networks.")
flags.adopt_module_key_flags(timing)
FLAGS = flags.FLAGS


def _rivals(
    name: str, workload: workloads.Workload, labels: jax.Array | None, versions: dict[str, str]
) -> Iterator[Contestant]:
    """Imports only those that the flags ask for, and adds them to `versions`."""
    chosen = set(FLAGS.rivals) if labels is None else set(FLAGS.rivals) & {"pytorch"}
    if not chosen:
        return
    from benchmarks.networks import pytorch
    from benchmarks.rivals.pytorch import versions as torch_versions

    versions |= torch_versions()
    model = pytorch.build(name, workload, train=labels is not None)
    if labels is not None:
        yield from pytorch.training(model, workload, labels)
        return
    if "pytorch" in chosen:
        yield from pytorch.eager(model, workload)
    if "torch_compile" in chosen:
        yield pytorch.compiled(model, workload)
    if engines := [engine for engine in _ENGINES if engine in chosen]:
        from benchmarks.rivals import onnx_engines

        versions |= onnx_engines.versions(engines)
        exported, inputs = pytorch.to_onnx(model, workload), {"x": pytorch.channels_first(workload)}
        for engine in engines:
            run = onnx_engines.ENGINES[engine](exported, inputs)
            yield Contestant(engine, run, pytorch.inference_results)


def _jax_contestant(
    name: str,
    function: Any,
    args: Sequence[Any],
    results: Callable[[Any], dict[str, Any]],
    train: bool,
) -> tuple[Contestant, int | None]:
    """Makes the first call. Also returns the bytes of a training step's temporary arrays."""
    entry = Contestant(name, lambda: jax.block_until_ready(function(*args)), results)
    entry.run()
    return entry, function.lower(
        *args
    ).compile().memory_analysis().temp_size_in_bytes if train else None


def _race(name: str, mode: str, batch: int, versions: dict[str, str]) -> dict[str, Any]:
    train = mode == "train"
    *extents, channels = workloads.NETWORKS[name].example_shape
    shape = (*(FLAGS.size or extent for extent in extents), channels)
    apply, params, x = workload = workloads.load(name, batch, train=train, example_shape=shape)
    labels = workloads.labels(workload) if train else None

    def results(out: Any) -> dict[str, Any]:
        return workloads.training_results(*out) if train else {"y": out}

    start = time.perf_counter()
    if train:
        plain, args = workloads.training_step(apply), (params, x, labels)
        in_jax = [_jax_contestant(report.OURS, jax.jit(jk.accelerate(plain)), args, results, train)]
    else:
        plain, args = apply, (params, x)
        in_jax = [_jax_contestant(report.OURS, jk.prepare(apply, params), (x,), results, train)]
    compile_seconds = time.perf_counter() - start
    if FLAGS.plain_jax:
        in_jax.append(_jax_contestant(report.PLAIN, jax.jit(plain), args, results, train))
    field = [*(entry for entry, _ in in_jax), *_rivals(name, workload, labels, versions)]
    return {
        "workload": name,
        "mode": mode,
        "input": x.shape,
        "distance": workloads.check_agreement(field),
        "ms": timing.fastest({entry.name: entry.run for entry in field}),
        "compile_s": compile_seconds,
        "temporary_bytes": {entry.name: size for entry, size in in_jax},
    }


def main(argv: Sequence[str]) -> None:
    if not set(FLAGS.rivals) <= set(_RIVALS):
        raise app.UsageError(f"--rivals takes only {', '.join(_RIVALS)}")
    names = timing.chosen(argv, FLAGS.only, [n for s in FLAGS.suite for n in workloads.SUITES[s]])
    timing.set_up()
    plan = [(n, "forward", batch) for batch in FLAGS.batch for n in names]
    plan += [(n, "train", workloads.NETWORKS[n].train_batch) for n in names]
    plan = [(name, mode, batch) for name, mode, batch in plan if mode in FLAGS.mode]
    races, versions = [], {}
    for number, (name, mode, batch) in enumerate(plan, start=1):
        races.append(race := _race(name, mode, batch, versions))
        line = f"[{number}/{len(plan)}] {name}, {table.heading(race)}: {report.standing(race)}"
        print(line, file=sys.stderr, flush=True)
        jax.clear_caches()
    timing.record("benchmarks.networks", versions, races)
    print(f"{table.details(races)}\n\n{table.summary(races)}")


if __name__ == "__main__":
    app.run(main)
