"""How long a new process takes to answer, beside plain JAX: `python -m benchmarks.startup`.

Every figure comes from a process of its own. A first answer counts the import of jaxkernels. It
does not count that of JAX, which would hide the difference, or the making of random weights.
Inference is `jk.prepare`, and training is a jitted `jk.accelerate`.
"""

import argparse
import concurrent.futures
import dataclasses
import functools
import itertools
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

# JAX and jaxkernels are imported inside functions, so that each process imports them itself.

SMALL = "13 layers"
_SMALL_WIDTHS = (32, 32, 64, 64, 64, 128, 128, 128, 128, 256, 256, 256, 256)
_RESIZES = ("trivial", "pillow", "interpolate")


def in_new_process(function: Callable[..., Any], *arguments: Any, cache: str = "") -> Any:
    variables = {
        "JAX_PLATFORMS": "cpu",
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_ENABLE_COMPILATION_CACHE": str(bool(cache)),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    spawn = multiprocessing.get_context("spawn")
    with (
        mock.patch.dict(os.environ, variables),
        concurrent.futures.ProcessPoolExecutor(1, spawn) as pool,
    ):
        return pool.submit(function, *arguments).result()


def _small(net: Any, x: Any) -> Any:
    import jax

    for before, width in itertools.pairwise((3, *_SMALL_WIDTHS)):
        x = jax.nn.relu(net.batch_norm(net.conv(x, width, 3, 1 + (width != before))))
    return x.mean((1, 2))


def _load(name: str, train: bool) -> Any:
    from benchmarks.networks import workloads

    workloads.NETWORKS[SMALL] = workloads.Network(_small, None, (128, 128, 3))
    return workloads.load(name, workloads.NETWORKS[name].train_batch if train else 1, train=train)


def _seconds(function: Callable[..., Any], *arguments: Any) -> float:
    import jax

    start = time.perf_counter()
    jax.block_until_ready(function(*arguments))
    return time.perf_counter() - start


def _count_kernels() -> mock.Mock:
    from jaxkernels._src.native import compiler

    compiler.object_code = counted = mock.Mock(wraps=compiler.object_code)
    return counted


def first_answers(name: str, train: bool, ours: bool, resized: bool) -> tuple[float, int, float]:
    """Seconds to the first answer, the kernels compiled for it, and seconds at a new size."""
    import jax
    import numpy as np

    jax.devices()
    start = time.perf_counter()
    if ours:
        import jaxkernels as jk
    importing = time.perf_counter() - start

    from benchmarks.networks import workloads

    compiled = _count_kernels() if ours else mock.Mock()
    apply, params, x = _load(name, train)
    larger = np.pad(x, [*[(0, 0)] * (x.ndim - 3), (0, 32), (0, 32), (0, 0)])
    calls = [
        (image, workloads.labels(workloads.Workload(apply, params, image))) if train else (image,)
        for image in (x, larger)
    ]
    jax.clear_caches()  # Making the weights and labels has traced the layers.
    function = workloads.training_step(apply) if train else apply

    @functools.cache
    def bound() -> Callable[..., Any]:
        if ours and not train:
            return jk.prepare(function, params)
        return functools.partial(jax.jit(jk.accelerate(function) if ours else function), params)

    first = importing + _seconds(lambda: bound()(*calls[0]))
    return first, compiled.call_count, _seconds(bound(), *calls[1]) if resized else 0


def photos(resize: str, dtype: str, count: int) -> tuple[float, int]:
    """Seconds for each photo of a new size, and the kernels compiled for them all."""
    import jax
    import numpy as np

    import jaxkernels as jk

    functions: dict[str, Callable[..., Any]] = {
        "trivial": jax.jit(lambda x: x + 1),
        "pillow": functools.partial(jk.compat.pillow.resize, size=(224, 224)),
        "interpolate": lambda x: jk.interpolate(x, (224, 224), method="linear", antialias=True),
    }
    jax.devices()
    compiled, rng = _count_kernels(), np.random.default_rng(0)
    heights, widths = (rng.choice(np.arange(300, 1200), count, replace=False) for _ in range(2))
    images = (np.ones((*size, 3), dtype) for size in zip(heights, widths, strict=True))
    return sum(_seconds(functions[resize], x) for x in images) / count, compiled.call_count


def planned_for_many(name: str, threads: int) -> tuple[float, float]:
    """On two cores, the seconds of a call that was planned for `threads`, and for two."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    import jax

    import jaxkernels as jk
    from jaxkernels._src.native import target

    (apply, params, x), runs = _load(name, train=False), []
    for count in (threads, 2):
        planned = dataclasses.replace(target.current(), threads=count)
        jax.clear_caches()
        with mock.patch.object(target, "current", return_value=planned):
            runs.append(jk.prepare(apply, params).lower(x).compile())
    rounds = [[_seconds(run, x) for run in runs] for _ in range(30)]
    many, two = map(min, zip(*rounds, strict=True))
    return many, two


def _row(label: str, ours: float, beside: float, most: float, kernels: int | str = "") -> None:
    figures = f"{1e3 * ours:9.1f} {1e3 * beside:9.1f} {ours / beside:6.2f} {most:7} {kernels:>7}"
    print(f"{label:44} {figures}", flush=True)


def _network_rows(name: str, train: bool) -> None:
    cold, warm = [], []
    for ours in (True, False):
        with tempfile.TemporaryDirectory() as cache:
            cold.append(in_new_process(first_answers, name, train, ours, True, cache=cache))
            warm.append(in_new_process(first_answers, name, train, ours, False, cache=cache))
    label = f"{name}, {'training' if train else 'inference'}"
    _row(f"{label}: cold", cold[0][0], cold[1][0], 3, cold[0][1])
    _row(f"{label}: warm cache", warm[0][0], warm[1][0], 3, warm[0][1])
    _row(f"{label}: new size", cold[0][2], cold[1][2], 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="*", default=[SMALL], help="or names from the race")
    parser.add_argument("--photos", type=int, default=100, help="how many sizes; 0 for none")
    threads = 64 if sys.platform == "linux" else 0  # That row needs an affinity mask.
    parser.add_argument("--threads", type=int, default=threads, help="to plan for; 0 for no row")
    flags = parser.parse_args()
    print(f"{'':44} {'ours, ms':>9} {'beside':>9} {'ratio':>6} {'at most':>7} {'kernels':>7}")
    for name in flags.networks:
        for train in (False, True):
            _network_rows(name, train)
        if flags.threads:
            times = in_new_process(planned_for_many, name, flags.threads)
            _row(f"{name}: planned for {flags.threads} threads, on 2", times[0], times[1], 1.3)
    for dtype in ("uint8", "float32") if flags.photos else ():
        (trivial, _), *found = (in_new_process(photos, r, dtype, flags.photos) for r in _RESIZES)
        for resize, (seconds, kernels) in zip(_RESIZES[1:], found, strict=True):
            _row(f"a {dtype} photo of a new size: {resize}", seconds, trivial, 2, kernels)


if __name__ == "__main__":
    main()
