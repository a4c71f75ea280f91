"""This library's entries: the race of its implementations, and the sweep of tile sizes."""

import dataclasses
import functools
import itertools
import pathlib
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from benchmarks.gpu import workloads
from benchmarks.gpu.entry import Entry, Runner
from jaxkernels._src import conv_spec
from jaxkernels._src.deform_conv import gpu_kernels as deform_kernels
from jaxkernels._src.deform_conv import gpu_plan
from jaxkernels._src.deform_conv import spec as deform_spec
from jaxkernels._src.gpu_launch import Tile
from jaxkernels._src.pool import gpu_kernels as pool_kernels
from jaxkernels._src.pool import spec as pool_spec
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Workload

# For each platform that has kernels, how its profile names the lines that hold device work.
DEVICE_LINES = {"gpu": "Stream"}

# Each candidate multiplies some fields of a kernel's default tile.
_SCALINGS: tuple[dict[str, float], ...] = (
    {},
    {"stages": 2},
    {"pixels": 2},
    {"warps": 2},
    {"warps": 0.5},
    {"channels": 0.5},
    {"outputs": 0.5},
    {"pixels": 0.5},
    {"pixels": 2, "warps": 2},
    {"channels": 2},
    {"stages": 3},
)

# By name: a kernel's default tile, and the kernel as a function of a tile, arrays and a cotangent.
_Kernels = dict[str, tuple[Tile, Callable[..., Any]]]


def describe() -> dict[str, str]:
    device = jax.devices()[0]
    runtime = device.client.platform_version
    return {"card": device.device_kind, "jax": jax.__version__, "runtime": runtime}


def check_device() -> None:
    """Raises if a failure has left the device unusable."""
    (jax.numpy.ones(1) + 1).block_until_ready()


def race(suite: Mapping[str, Workload], rehearse: bool) -> Iterator[Entry]:
    for (name, workload), train in itertools.product(suite.items(), (False, True)):
        contestants = {"xla": workload}
        if workload.operator in workloads.HAS_KERNELS:
            kernel = "interpret_gpu" if rehearse else "pallas"
            options = {**workload.options, "implementation": kernel}
            contestants[kernel] = dataclasses.replace(workload, options=options)
        for contestant, variant in contestants.items():
            prepare = functools.partial(_runner, _pass(variant, train), name)
            yield Entry(workloads.group(name, train), contestant, prepare)


def sweep(suite: Mapping[str, Workload], rehearse: bool) -> Iterator[Entry]:
    for name in filter(suite.__contains__, workloads.SWEPT):
        workload = suite[name]
        family = _deform_kernels if workload.operator == "deform_conv2d" else _max_pool_kernels
        for kernel_name, (default, kernel) in family(workload, rehearse).items():
            tiles = (_scaled(default, scaling) for scaling in _SCALINGS[: 3 if rehearse else None])
            for tile in dict.fromkeys(tiles):
                prepare = functools.partial(_runner, functools.partial(kernel, tile), name)
                label = f"{tile}{' (default)' * (tile == default)}"
                yield Entry(f"{name}, {kernel_name} kernel", label, prepare)


def _scaled(tile: Tile, scaling: dict[str, float]) -> Tile:
    changes = {field: max(int(getattr(tile, field) * by), 1) for field, by in scaling.items()}
    return dataclasses.replace(tile, **changes)


def _deform_kernels(workload: Workload, interpret: bool) -> _Kernels:
    x, offset, weight, mask = (_stand_in(workload, k) for k in ("x", "offset", "weight", "mask"))
    groups = workload.options.get("groups", 1)
    options = conv_spec.Options(1, workload.options["padding"], 1, groups, None)
    spec = deform_spec.parse(2, x, offset, weight, None, mask, options, "channels_last")
    plan = gpu_plan.Plan(spec, x.shape[0], x.dtype, interpret)

    def run(name: str, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        layer = deform_kernels.Layer(*(arrays[k] for k in ("x", "weight", "offset", "mask")))
        if name == "forward":
            return deform_kernels.forward(plan, layer, arrays["bias"], None, plan.dtype, tile)
        return getattr(deform_kernels, name)(plan, layer, g, tile)

    names = "forward", "input_gradient", "field_gradient", "weight_gradient"
    return {name: (plan.tile(name), functools.partial(run, name)) for name in names}


def _max_pool_kernels(workload: Workload, interpret: bool) -> _Kernels:
    x = _stand_in(workload, "x")
    fixed = {"dilation": 1, "ceil_mode": False, "data_format": "channels_last"}
    spec = pool_spec.parse(x, **workload.options, **fixed)

    def run(train: bool, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        plan = pool_kernels.Plan(spec, interpret, tile)
        y, *winners = pool_kernels.maximum(plan, arrays["x"], find_winners=train)
        return pool_kernels.spread(plan, g, *winners) if train else y

    default = pool_kernels.default_tile(x.shape[-1])
    passes = {"forward": False, "forward and backward": True}
    return {name: (default, functools.partial(run, train)) for name, train in passes.items()}


def _stand_in(workload: Workload, name: str) -> Any:
    return np.broadcast_to(np.zeros((), workload.dtype), workload.shapes[name])


def _pass(workload: Workload, train: bool) -> Callable[..., dict[str, jax.Array]]:
    def run(arrays: Any, cotangent: jax.Array) -> dict[str, jax.Array]:
        if not train:
            return {"y": workload.forward()(arrays)}
        y, gradients = _workload.with_gradients(workload.forward())(arrays, cotangent)
        return {"y": y, **gradients}

    return run


def _runner(function: Callable[..., Any], workload_name: str) -> Runner:
    def results(out: Any) -> dict[str, Any]:
        named = out if isinstance(out, dict) else dict(enumerate(jax.tree.leaves(out)))
        return {str(name): np.asarray(array) for name, array in named.items()}

    call = functools.partial(jax.jit(function), *jax.device_put(workloads.inputs(workload_name)))
    return Runner(call, jax.block_until_ready, results, _profile)


def _profile(work: Callable[[], None]) -> list[tuple[float, float]]:
    prefix = DEVICE_LINES.get(jax.default_backend(), "")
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
