"""The sweep: each kernel with tiles around its default."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator import ours, workloads
from benchmarks.accelerator.entry import Entry
from benchmarks.accelerator.target import Target
from jaxkernels._src.deform_conv import gpu_kernels as deform_kernels
from jaxkernels._src.deform_conv import gpu_plan, pallas_tpu, tpu_plan
from jaxkernels._src.gpu_launch import Tile
from jaxkernels._src.pool import gpu_kernels as pool_kernels
from jaxkernels._src.pool import spec as pool_spec
from jaxkernels.bench._workload import Workload

describe, check_device = ours.describe, ours.check_device

# Each candidate multiplies some fields of a GPU kernel's default tile.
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
_TPU_SCALINGS = (1, 0.5, 2, 0.25)

# By name: a kernel's tiles, the default first, and a function of a tile, arrays and a cotangent.
_Kernels = dict[str, tuple[list[Any], Callable[..., Any]]]


def entries(target: Target) -> Iterator[Entry]:
    for name in workloads.SWEPT:
        workload = target.suite.get(name)
        if workload is None or not target.has_kernel(workload):
            continue
        family = _deform_kernels if workload.operator == "deform_conv2d" else _max_pool_kernels
        family = _tpu_kernels if target.platform == "tpu" else family
        for kernel_name, (tiles, kernel) in family(workload, target.rehearse).items():
            for tile in dict.fromkeys(tiles[: 3 if target.rehearse else None]):
                prepare = functools.partial(ours.runner, functools.partial(kernel, tile), name)
                label = f"tile {tile}{' (default)' * (tile == tiles[0])}"
                yield Entry(f"{name}, {kernel_name} kernel", label, prepare)


def _around(tile: Tile) -> list[Tile]:
    def scaled(scaling: dict[str, float]) -> Tile:
        changes = {field: max(int(getattr(tile, field) * by), 1) for field, by in scaling.items()}
        return dataclasses.replace(tile, **changes)

    return list(map(scaled, _SCALINGS))


def _tpu_kernels(workload: Workload, interpret: bool) -> _Kernels:
    default = tpu_plan.Plan(workloads.deform_spec(workload), workload.shapes["x"][0], interpret)

    def run(train: bool, pixels: int, arrays: Any, g: jax.Array) -> Any:
        plan = dataclasses.replace(default, largest_tile=pixels)
        x, weight, offset, mask = (arrays[k] for k in ("x", "weight", "offset", "mask"))
        fields = (a.reshape(len(x), plan.spec.pixels, -1) for a in (offset, mask))
        if not train:
            return pallas_tpu.forward(plan, x, weight, *fields)
        g = g.reshape(len(x), plan.spec.pixels, -1).astype(np.float32)
        return pallas_tpu.backward(plan, g, x, weight, *fields)

    tiles = [int(default.largest_tile * by) for by in _TPU_SCALINGS]
    passes = {"forward": False, "backward": True}
    return {name: (tiles, functools.partial(run, train)) for name, train in passes.items()}


def _deform_kernels(workload: Workload, interpret: bool) -> _Kernels:
    x = workloads.stand_in(workload, "x")
    plan = gpu_plan.Plan(workloads.deform_spec(workload), x.shape[0], x.dtype, interpret)

    def run(name: str, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        layer = deform_kernels.Layer(*(arrays[k] for k in ("x", "weight", "offset", "mask")))
        if name == "forward":
            return deform_kernels.forward(plan, layer, arrays["bias"], None, plan.dtype, tile)
        return getattr(deform_kernels, name)(plan, layer, g, tile)

    names = "forward", "input_gradient", "field_gradient", "weight_gradient"
    return {name: (_around(plan.tile(name)), functools.partial(run, name)) for name in names}


def _max_pool_kernels(workload: Workload, interpret: bool) -> _Kernels:
    x = workloads.stand_in(workload, "x")
    fixed = {"dilation": 1, "ceil_mode": False, "data_format": "channels_last"}
    spec = pool_spec.parse(x, **workload.options, **fixed)

    def run(train: bool, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        plan = pool_kernels.Plan(spec, interpret, tile)
        y, *winners = pool_kernels.maximum(plan, arrays["x"], find_winners=train)
        return pool_kernels.spread(plan, g, *winners) if train else y

    tiles = _around(pool_kernels.default_tile(x.shape[-1]))
    passes = {"forward": False, "forward and backward": True}
    return {name: (tiles, functools.partial(run, train)) for name, train in passes.items()}
