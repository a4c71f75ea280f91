"""Detection-sized work, most telling first, since a run that is short of time puts off the last."""

import functools
from typing import Any

import jax
import numpy as np

from benchmarks.layers import conv, deform, pool, rois, typed, warp
from jaxkernels._src.ops.conv import spec as conv_spec
from jaxkernels._src.ops.deform_conv import spec
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Arrays, Workload


def _double(method: str, x: tuple[int, ...]) -> Workload:
    return Workload("interpolate", {"x": x}, {"size": (2 * x[1], 2 * x[2]), "method": method})


_IN_BOTH_TYPES = {
    "deform 8x50x84x256": deform((8, 50, 84, 256)),
    "deform 8x200x336x64": deform((8, 200, 336, 64)),
    "max pool 8x200x336x64": pool("max", (8, 200, 336, 64)),
    "avg pool 8x200x336x64": pool("avg", (8, 200, 336, 64)),
    "conv3d 8x16x56x56x64": conv((8, 16, 56, 56, 64), padding=1),
    "bilinear x2 8x50x84x256": _double("linear", (8, 50, 84, 256)),
}
_IN_HALF = {
    "deform depthwise 8x100x168x128": deform((8, 100, 168, 128), groups=128),
    "deform 16x25x42x512": deform((16, 25, 42, 512)),
    "deform 8x100x168x128": deform((8, 100, 168, 128)),
    "nearest x2 8x50x84x256": _double("nearest", (8, 50, 84, 256)),
    "deform 8x100x168x48 to 27": deform((8, 100, 168, 48), 27),
}
# In float32: PyTorch would round their coordinates or their sums to a half type, and disagree.
_SAMPLERS = {
    "attention 4x100x134x256": _workload.attention(4, (100, 134), 256, None),
    "grid sample 8x100x168x64": warp((8, 100, 168, 64)),
    "roi align 2x100x168x256": rois((2, 100, 168, 256), 1024, sampling_ratio=2),
}


def _suite(half: str) -> dict[str, Workload]:
    return typed(half, _IN_BOTH_TYPES) | typed("float32", _IN_BOTH_TYPES) | typed(half, _IN_HALF)


# Every version of torchvision's kernel has float16.
GPU = typed("float32", _SAMPLERS) | _suite("float16")
# The TPU kernels pad each weight group to 128 channels, which a depthwise layer cannot afford.
TPU = {name: workload for name, workload in _suite("bfloat16").items() if "depthwise" not in name}

REHEARSAL = typed(
    "float32",
    {
        "deform 1x6x7x32": deform((1, 6, 7, 32)),
        "max pool 1x6x7x4": pool("max", (1, 6, 7, 4)),
        "attention 1x4x6x16": _workload.attention(1, (4, 6), 16, 3),
        "grid sample 1x6x7x4": warp((1, 6, 7, 4)),
        "roi align 1x6x7x4": rois((1, 6, 7, 4), 2, sampling_ratio=2),
        "conv3d 1x3x4x5x2": conv((1, 3, 4, 5, 2), padding=1),
        "bilinear x2 1x3x4x2": _double("linear", (1, 3, 4, 2)),
    },
)

# The workloads that also run on plain `lax`, where it has the operator.
HEADLINE = (
    *(f"{name} {half}" for name in _IN_BOTH_TYPES for half in ("float16", "bfloat16")),
    "deform 8x50x84x256 float32",
    *REHEARSAL,
)
ON_TRITON = (
    "deform 8x50x84x256 float16",
    "deform 8x200x336x64 float16",
    "attention 4x100x134x256 float32",
    "max pool 8x200x336x64 float16",
    "max pool 1x6x7x4 float32",
)
# The workloads whose tiles are swept.
SWEPT = (
    "deform 8x50x84x256 float16",
    "attention 4x100x134x256 float32",
    "deform 8x200x336x64 float16",
    "deform 8x50x84x256 bfloat16",
    "deform 8x200x336x64 bfloat16",
    "deform 8x50x84x256 float32",
    "max pool 8x200x336x64 float16",
    "deform 1x6x7x32 float32",
    "attention 1x4x6x16 float32",
    "max pool 1x6x7x4 float32",
)


def group(name: str, train: bool) -> str:
    return f"{name}, {'forward and backward' if train else 'forward'}"


def stand_in(workload: Workload, name: str) -> Any:
    """An argument's shape and type, without its memory."""
    return np.broadcast_to(np.zeros((), workload.dtype), workload.shapes[name])


def deform_spec(workload: Workload) -> spec.DeformSpec:
    x, offset, weight, mask = (stand_in(workload, k) for k in ("x", "offset", "weight", "mask"))
    defaults = {"stride": 1, "dilation": 1, "groups": 1, "activation": None, "precision": None}
    options = conv_spec.Options(**defaults | dict(workload.options))
    return spec.parse(2, x, offset, weight, None, mask, options, "channels_last")


@functools.lru_cache(maxsize=1)
def inputs(name: str) -> tuple[Arrays, Any]:
    """A workload's channels-last arrays, and a cotangent of its result."""
    workload = (GPU | TPU | REHEARSAL)[name]
    arrays = workload.arrays()
    if "offset" in arrays:
        # torchvision adds offsets to coordinates in float16, which holds quarters up to 512.
        arrays["offset"] = np.round(arrays["offset"] * 4) / 4
    for key in arrays.keys() & {"grid", "locations"}:
        # Every library then finds the same position, even where the gradient jumps.
        arrays[key] = np.round(arrays[key] * 1024) / 1024
    result = jax.eval_shape(workload.forward(), arrays)
    return arrays, _workload.cotangent(result.shape, workload.dtype)
