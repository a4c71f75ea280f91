"""The rivals' entries: PyTorch in both memory formats, torchvision, and a plain convolution."""

import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn import functional

from benchmarks.accelerator import workloads
from benchmarks.accelerator.entry import Entry, Runner
from benchmarks.accelerator.target import Target
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Workload

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def describe() -> dict[str, str]:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    return {
        "torch": str(torch.__version__),
        "torch device": _DEVICE,
        "torchvision": installed.get("torchvision", "missing"),
        "torch cudnn": str(torch.backends.cudnn.version()),
    }


def check_device() -> None:
    """Waits for the device, which raises if a failure has left it unusable."""
    if _DEVICE == "cuda":
        torch.cuda.synchronize()


def entries(target: Target) -> Iterator[Entry]:
    if _DEVICE == "cpu" and not target.rehearse:
        raise RuntimeError("this PyTorch cannot use the GPU")
    # JAX's default precision multiplies float32 as TF32, so the rivals may too.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cudnn.benchmark = True
    for (name, workload), train in itertools.product(target.suite.items(), (False, True)):
        if workload.operator == "deform_conv2d":
            rivals = {"torchvision": (_torchvision, False), "plain convolution": (_plain, True)}
        elif workload.operator == "roi_align":
            rivals = {"torchvision": (_roi_align, False)}
        elif workload.operator == "deformable_attention":
            rivals = {"torch": (_attention, False)}
        else:
            rivals = {"torch first": (_functional, False), "torch last": (_functional, True)}
        for rival, (function, channels_last) in rivals.items():
            forward = functools.partial(function, workload)
            prepare = functools.partial(
                _runner, forward, name, train, channels_last, function is not _plain
            )
            yield Entry(workloads.group(name, train), rival, prepare)


def _torchvision(workload: Workload, x: torch.Tensor, **others: torch.Tensor) -> Any:
    import torchvision  # Here, so that PyTorch still races without it.

    return torchvision.ops.deform_conv2d(x, **others, padding=workload.options["padding"])


def _roi_align(workload: Workload, x: Any, boxes: Any, batch_indices: Any) -> Any:
    import torchvision

    size, ratio = workload.options["size"], workload.options["sampling_ratio"]
    regions = torch.cat([batch_indices[:, None], boxes], 1)
    return torchvision.ops.roi_align(x, regions, size, sampling_ratio=ratio, aligned=True)


def _attention(workload: Workload, **arrays: torch.Tensor) -> Any:
    from benchmarks.rivals import pytorch  # It imports torchvision.

    return pytorch.attention(workload.options["spatial_shapes"], **arrays)


def _plain(workload: Workload, x: torch.Tensor, weight: Any, bias: Any, **_: Any) -> Any:
    return functional.conv2d(x, weight, bias, **workload.options)


def _functional(workload: Workload, x: torch.Tensor, **others: torch.Tensor) -> Any:
    options = dict(workload.options)
    if workload.operator == "conv3d":
        return functional.conv3d(x, **others, **options)
    if workload.operator == "grid_sample":
        return functional.grid_sample(x, **others, align_corners=False)
    if workload.operator == "interpolate":
        mode = {"linear": "bilinear", "nearest": "nearest"}[options["method"]]
        return functional.interpolate(x, options["size"], mode=mode)
    return getattr(functional, f"{workload.operator}2d")(x, options.pop("window"), **options)


def _to_channels_first(name: str, rank: int) -> list[int]:
    if name == "weight":
        return [rank - 1, rank - 2, *range(rank - 2)]
    is_image = name in _workload.IMAGES and rank > 3
    return [0, rank - 1, *range(1, rank - 1)] if is_image else list(range(rank))


def _runner(
    forward: Callable[..., Any], name: str, train: bool, channels_last: bool, comparable: bool
) -> Runner:
    def tensor(key: str, array: Any) -> torch.Tensor:
        moved = torch.tensor(array, device=_DEVICE).permute(_to_channels_first(key, array.ndim))
        if not channels_last or key not in (*_workload.IMAGES, "weight"):
            return moved.contiguous()
        layout = torch.channels_last if array.ndim == 4 else torch.channels_last_3d
        return moved.contiguous(memory_format=layout)

    arrays, cotangent = workloads.inputs(name)
    tensors = {key: tensor(key, array) for key, array in arrays.items()}
    moving = {key: t.requires_grad_(train) for key, t in _workload.floats(tensors).items()}
    g = tensor("y", cotangent)

    def call() -> dict[str, Any]:
        y = forward(**tensors)
        if not train:
            return {"y": y}
        gradients = torch.autograd.grad(y, list(moving.values()), g, allow_unused=True)
        return dict(zip(moving, gradients, strict=True), y=y)

    def results(out: dict[str, Any]) -> dict[str, Any]:
        def restored(key: str, value: torch.Tensor) -> Any:
            axes = _to_channels_first(key, value.ndim)
            return value.detach().movedim(list(range(value.ndim)), axes).cpu().numpy()

        return {key: restored(key, value) for key, value in out.items()} if comparable else {}

    return Runner(call, lambda _: check_device(), results, _profile)


def _profile(work: Callable[[], None]) -> list[tuple[float, float]]:
    with torch.profiler.profile() as profile:
        work()
    return [
        (event.time_range.start * 1e3, event.time_range.end * 1e3)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
