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
from jaxkernels._src.ops.deform_conv.gpu import fused
from jaxkernels._src.ops.deform_conv.gpu import plan as gpu_plan
from jaxkernels._src.ops.deform_conv.tpu import backend as pallas_tpu
from jaxkernels._src.ops.deform_conv.tpu import plan as tpu_plan
from jaxkernels._src.ops.deformable_attention import gpu as attention
from jaxkernels._src.ops.deformable_attention.spec import AttentionSpec
from jaxkernels._src.ops.pool import spec as pool_spec
from jaxkernels._src.ops.pool.gpu import kernels as pool_kernels
from jaxkernels._src.pallas.gpu.block import Tile
from jaxkernels._src.sampler.gpu import kernels as sampler_kernels
from jaxkernels.bench._workload import Workload

describe, check_device = ours.describe, ours.check_device

# What each candidate multiplies by: a GPU tile's rows, a fused product's output channels, and a
# TPU tile's pixels.
_ROW_SCALINGS = (1, 2, 4)
_OUTPUT_SCALINGS = (1, 0.5, 2)
_TPU_SCALINGS = (1, 0.5, 2, 0.25)

# By name: a kernel's tiles, the default first, and a function of a tile, arrays and a cotangent.
_Kernels = dict[str, tuple[list[Any], Callable[..., Any]]]


def entries(target: Target) -> Iterator[Entry]:
    on_gpu = {
        "deform_conv2d": _deform_kernels,
        "deformable_attention": _sampler_kernels,
        "max_pool": _max_pool_kernels,
    }
    for name in workloads.SWEPT:
        workload = target.suite.get(name)
        if workload is None or not target.has_kernel(workload):
            continue
        family = _tpu_kernels if target.platform == "tpu" else on_gpu[workload.operator]
        for kernel_name, (tiles, kernel) in family(workload, target.rehearse).items():
            for tile in dict.fromkeys(tiles[: 3 if target.rehearse else None]):
                prepare = functools.partial(ours.runner, functools.partial(kernel, tile), name)
                label = f"tile {tile}{' (default)' * (tile == tiles[0])}"
                yield Entry(f"{name}, {kernel_name} kernel", label, prepare)


def _around(tile: Tile) -> list[Tile]:
    return [dataclasses.replace(tile, rows=tile.rows * by) for by in _ROW_SCALINGS]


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

    def run(name: str, outputs: int, arrays: Any, g: jax.Array) -> Any:
        layer = gpu_plan.Layer(*(arrays[k] for k in ("x", "weight", "offset", "mask")))
        if name == "forward":
            return fused.forward(plan, layer, arrays["bias"], None, plan.dtype, outputs)
        if name == "weight_gradient":
            return fused.weight_gradient(plan, layer, g, outputs)
        return getattr(fused, name)(plan, layer, g)

    # Kernels with one candidate are timed too, to show where a training step's time goes.
    widths = [min(int(fused.OUTPUTS * by), plan.group_outputs) for by in _OUTPUT_SCALINGS]
    tiles = {"forward": widths, "weight_gradient": widths}
    tiles |= {"input_gradient": ["fixed"], "field_gradient": ["fixed"]}
    kernels = {name: (each, functools.partial(run, name)) for name, each in tiles.items()}
    return kernels if plan.is_fused else {}


def _sampler_kernels(workload: Workload, interpret: bool) -> _Kernels:
    spec = AttentionSpec(workload.options["spatial_shapes"])

    def run(name: str, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        value, locations, weights = (arrays[k] for k in ("value", "locations", "weights"))
        sampler = attention.sampler(spec, interpret, value, locations, weights)
        sampler = dataclasses.replace(sampler, tile=tile)
        if name == "forward":
            return sampler.sample(value, value.dtype)
        return sampler.input_gradient(value, g.reshape(*sampler.shape, -1))

    tiles = _around(sampler_kernels.default_tile(workload.shapes["value"][-1], workload.dtype))
    return {name: (tiles, functools.partial(run, name)) for name in ("forward", "input_gradient")}


def _max_pool_kernels(workload: Workload, interpret: bool) -> _Kernels:
    x = workloads.stand_in(workload, "x")
    fixed = {"dilation": 1, "ceil_mode": False, "data_format": "channels_last"}
    spec = pool_spec.parse(x, **workload.options, **fixed)

    def run(train: bool, tile: Tile, arrays: Any, g: jax.Array) -> Any:
        plan = pool_kernels.Plan(spec, interpret, tile)
        y, *argmax = pool_kernels.maximum(plan, arrays["x"], find_argmax=train)
        return pool_kernels.spread(plan, g, *argmax) if train else y

    tiles = _around(pool_kernels.default_tile(x.shape[-1], x.dtype))
    passes = {"forward": False, "forward and backward": True}
    return {name: (tiles, functools.partial(run, train)) for name, train in passes.items()}
