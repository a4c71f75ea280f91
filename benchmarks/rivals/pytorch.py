"""PyTorch and torchvision, in each memory format."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.contestant import Contestant, Task
from jaxkernels.bench import _workload


def contestants(task: Task) -> Iterator[Contestant]:
    operator, dtype = task.workload.operator, task.workload.dtype
    if (operator, dtype) == ("deform_conv2d", "bfloat16") or operator == "deform_conv3d":
        return  # torchvision has no such CPU kernel.
    if operator in ("deform_conv2d", "roi_align"):
        # torchvision copies its arguments to the default format.
        yield contestant("torchvision", task, "first")
    else:
        yield from (contestant(f"torch {layout}", task, layout) for layout in task.layouts)


def contestant(name: str, task: Task, layout: str, device: str = "cpu") -> Contestant:
    def tensor(key: str, array: Any) -> torch.Tensor:
        dtype = torch.int64 if "indices" in key else getattr(torch, task.workload.dtype)
        formats = {4: torch.channels_last, 5: torch.channels_last_3d}
        moves = layout == "last" and key in (*_workload.IMAGES, "weight")
        memory_format = formats[array.ndim] if moves else torch.contiguous_format
        room = torch.empty(array.shape, dtype=dtype, device=device, memory_format=memory_format)
        return room.copy_(torch.tensor(array, device=device))

    forward = _forward(task)
    cotangent = None if task.cotangent is None else tensor("y", task.cotangent)
    inputs = {key: tensor(key, array) for key, array in task.arrays.items()}
    moving = {
        k: v.requires_grad_(cotangent is not None) for k, v in _workload.floats(inputs).items()
    }

    def run() -> dict[str, torch.Tensor]:
        y = forward(**inputs)
        if cotangent is None:
            return {"y": y}
        gradients = torch.autograd.grad(y, list(moving.values()), cotangent)
        return {"y": y, **dict(zip(moving, gradients, strict=True))}

    return Contestant(
        name, run, lambda out: {k: v.detach().float().cpu().numpy() for k, v in out.items()}
    )


def _forward(task: Task) -> Callable[..., torch.Tensor]:
    operator, options, rank = task.workload.operator, task.workload.options, task.rank
    geometry = {"stride": task.per_axis("stride", 1), "padding": task.per_axis("padding", 0)}
    if operator in ("roi_align", "deform_conv2d"):
        from torchvision import ops  # Here, so that PyTorch still races on a GPU without it.
    if operator == "deformable_attention":
        return functools.partial(_attention, options["spatial_shapes"])
    if operator == "affine_grid":
        size = [task.output_shape[0], 1, *options["size"]]
        return lambda theta: functional.affine_grid(theta, size, align_corners=False)
    if operator == "roi_align":
        return lambda x, boxes, batch_indices: ops.roi_align(
            x,
            torch.cat([batch_indices[:, None], boxes], 1),
            options["size"],
            sampling_ratio=options.get("sampling_ratio", -1),
            aligned=True,
        )
    if operator == "max_pool_with_indices":
        return lambda x: functional.max_pool2d(
            x, options["window"], **geometry, return_indices=True
        )[0]
    function: Callable[..., torch.Tensor]
    if operator == "deform_conv2d":
        function = functools.partial(ops.deform_conv2d, **geometry)
    elif operator.startswith("conv"):
        convolve = getattr(functional, operator)
        geometry["dilation"] = task.per_axis("dilation", 1)
        function = functools.partial(convolve, **geometry, groups=options.get("groups", 1))
    elif operator == "grid_sample":
        function = functools.partial(functional.grid_sample, align_corners=False)
    elif operator == "max_unpool":
        function = functools.partial(functional.max_unpool2d, kernel_size=2)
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


def _attention(
    shapes: Any, value: torch.Tensor, locations: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """One `grid_sample` for each level, with the heads as images."""
    batch, _, heads, depth = value.shape
    levels = value.permute(0, 2, 3, 1).flatten(0, 1).split([h * w for h, w in shapes], dim=-1)
    grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
    factors = weights.transpose(1, 2).flatten(0, 1)[:, None].unbind(3)
    parts = [
        (
            functional.grid_sample(level.unflatten(-1, shape), grid, align_corners=False) * factor
        ).sum(-1)
        for level, shape, grid, factor in zip(levels, shapes, grids, factors, strict=True)
    ]
    return (
        functools.reduce(torch.add, parts)
        .view(batch, heads * depth, -1)
        .transpose(1, 2)
        .contiguous()
    )
