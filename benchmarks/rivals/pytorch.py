"""PyTorch and torchvision, in each memory format."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torchvision
from torch.nn import functional

from benchmarks.contestant import Contestant, Task

VERSIONS = {"torch": str(torch.__version__), "torchvision": str(torchvision.__version__)}


def contestants(task: Task) -> Iterator[Contestant]:
    deformable = task.workload.operator == "deform_conv2d"
    if deformable and task.workload.dtype == "bfloat16":
        return  # torchvision has no such CPU kernel.
    # torchvision copies its arguments to the default format.
    for layout in ("first",) if deformable else task.layouts:
        yield _contestant("torchvision" if deformable else f"torch {layout}", task, layout)


def _contestant(name: str, task: Task, layout: str) -> Contestant:
    def tensor(array: Any) -> torch.Tensor:
        result = torch.tensor(array, dtype=getattr(torch, task.workload.dtype))
        formats = {4: torch.channels_last, 5: torch.channels_last_3d} if layout == "last" else {}
        return result.to(memory_format=formats.get(array.ndim, torch.contiguous_format))

    forward = _forward(task)
    cotangent = None if task.cotangent is None else tensor(task.cotangent)
    inputs = {k: tensor(v).requires_grad_(cotangent is not None) for k, v in task.arrays.items()}

    def run() -> dict[str, torch.Tensor]:
        y = forward(**inputs)
        if cotangent is None:
            return {"y": y}
        gradients = torch.autograd.grad(y, list(inputs.values()), cotangent)
        return {"y": y, **dict(zip(inputs, gradients, strict=True))}

    return Contestant(
        name, run, lambda out: {k: v.detach().float().numpy() for k, v in out.items()}
    )


def _forward(task: Task) -> Callable[..., torch.Tensor]:
    operator, options, rank = task.workload.operator, task.workload.options, task.rank
    geometry = {"stride": task.per_axis("stride", 1), "padding": task.per_axis("padding", 0)}
    function: Callable[..., torch.Tensor]
    if operator == "deform_conv2d":
        function = functools.partial(torchvision.ops.deform_conv2d, **geometry)
    elif operator == "conv3d":
        function = functools.partial(functional.conv3d, **geometry, groups=options.get("groups", 1))
    elif operator in ("max_pool", "avg_pool"):
        pool = getattr(functional, f"{operator}{rank}d")
        function = functools.partial(pool, kernel_size=options["window"], **geometry)
    elif operator.endswith("_pool"):
        pool = getattr(functional, f"{operator.replace('global', 'adaptive')}{rank}d")
        function = functools.partial(pool, output_size=task.output_shape[2:])
    elif operator == "interpolate":
        method = options["method"]
        mode = method if method == "nearest" else {2: "bi", 3: "tri"}[rank] + method
        function = functools.partial(functional.interpolate, size=options["size"], mode=mode)
    else:
        special = {"swish": functional.silu, "exp": torch.exp}
        function = special.get(operator) or getattr(functional, operator)
    return lambda x, **others: function(x, **others)
