"""This library's entries in the race: its XLA forms and its kernels, beside plain `lax`."""

import functools
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator import workloads
from benchmarks.accelerator.entry import Entry, Runner
from benchmarks.accelerator.target import Target
from benchmarks.contestant import Task
from benchmarks.rivals import plain_jax
from jaxkernels.bench import _workload

# For each platform that has kernels, how its profile names the lines that hold device work.
_DEVICE_LINES = {"gpu": "Stream", "tpu": "XLA Ops"}


def describe() -> dict[str, str]:
    device = jax.devices()[0]
    runtime = device.client.platform_version
    return {"card": device.device_kind, "jax": jax.__version__, "runtime": runtime}


def check_device() -> None:
    """Raises if a failure has left the device unusable."""
    (jax.numpy.ones(1) + 1).block_until_ready()


def entries(target: Target) -> Iterator[Entry]:
    for (name, workload), train in itertools.product(target.suite.items(), (False, True)):
        yield entry("xla", workload.forward(), name, train)
        if target.has_kernel(workload):
            yield entry(target.implementation, target.on_kernels(workload), name, train)
        if name in workloads.HEADLINE and (plain := plain_jax.forward(Task.of(workload))):
            yield entry("lax", plain, name, train)


def entry(contestant: str, forward: Callable[..., Any], workload_name: str, train: bool) -> Entry:
    def run(arrays: Any, cotangent: jax.Array) -> dict[str, jax.Array]:
        if not train:
            return {"y": forward(arrays)}
        y, gradients = _workload.with_gradients(forward)(arrays, cotangent)
        return {"y": y, **gradients}

    prepare = functools.partial(runner, run, workload_name)
    return Entry(workloads.group(workload_name, train), contestant, prepare)


def runner(function: Callable[..., Any], workload_name: str) -> Runner:
    def results(out: Any) -> dict[str, Any]:
        named = out if isinstance(out, dict) else dict(enumerate(jax.tree.leaves(out)))
        return {str(name): np.asarray(array) for name, array in named.items()}

    call = functools.partial(jax.jit(function), *jax.device_put(workloads.inputs(workload_name)))
    return Runner(call, jax.block_until_ready, results, _profile)


def _profile(work: Callable[[], None]) -> list[tuple[float, float]]:
    prefix = _DEVICE_LINES.get(jax.default_backend(), "")
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            work()
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        return [
            (event.start_ns, event.start_ns + event.duration_ns)
            for plane in jax.profiler.ProfileData.from_file(str(path)).planes
            if plane.name.startswith("/device:")
            for line in plane.lines
            if line.name.startswith(prefix)
            for event in line.events
        ]
