"""The rivals' entries: PyTorch in both memory formats, torchvision, and a plain convolution."""

import dataclasses
import functools
import importlib.metadata
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.accelerator import workloads
from benchmarks.accelerator.entry import Entry, Runner
from benchmarks.accelerator.target import Target
from benchmarks.contestant import Task
from benchmarks.rivals import pytorch
from jaxkernels._src import data_format
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Workload

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# It ignores the offsets, and so shows what they cost.
_PLAIN = "plain convolution"
# For each operator, its rivals with their memory formats.
_RIVALS = {
    "deform_conv2d": {"torchvision": "first", _PLAIN: "last"},
    "roi_align": {"torchvision": "first"},
    "deformable_attention": {"torch": "first"},
}
_BOTH_FORMATS = {"torch first": "first", "torch last": "last"}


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
        for rival, layout in _RIVALS.get(workload.operator, _BOTH_FORMATS).items():
            prepare = functools.partial(_runner, rival, layout, name, workload, train)
            yield Entry(workloads.group(name, train), rival, prepare)


def _runner(rival: str, layout: str, name: str, workload: Workload, train: bool) -> Runner:
    arrays, cotangent = workloads.inputs(name)
    if rival == _PLAIN:
        shapes = {key: workload.shapes[key] for key in ("x", "weight", "bias")}
        workload = dataclasses.replace(workload, operator="conv2d", shapes=shapes)
    task = Task.of(workload, arrays, cotangent if train else None)
    theirs = pytorch.contestant(rival, task, layout, _DEVICE)

    def channels_last(key: str, array: Any) -> Any:
        if key == "weight":
            return data_format.weight_to_channels_last(array, True)
        return data_format.to_channels_last(array, key in _workload.IMAGES and array.ndim > 3)

    def results(out: Any) -> dict[str, Any]:
        found = {} if rival == _PLAIN else theirs.results(out)
        return {key: channels_last(key, array) for key, array in found.items()}

    return Runner(theirs.run, lambda _: check_device(), results, _profile)


def _profile(work: Callable[[], None]) -> list[tuple[float, float]]:
    with torch.profiler.profile() as profile:
        work()
    return [
        (event.time_range.start * 1e3, event.time_range.end * 1e3)
        for event in profile.events()
        if event.device_type == torch.autograd.DeviceType.CUDA
    ]
