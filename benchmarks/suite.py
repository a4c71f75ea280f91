"""The workloads of the CPU race. Shapes are channels-last."""

import dataclasses

from benchmarks.layers import CLIFFS, HALF, LAYERS, conv, deform, pool, rois, typed, upsample, warp
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import ACTIVATIONS, Workload


def _resize(method: str, x: tuple[int, ...], *size: int) -> Workload:
    # The pixel that PyTorch's "nearest" picks.
    pixel = {"coordinates": "asymmetric", "rounding": "floor"} if method == "nearest" else {}
    return Workload("interpolate", {"x": x}, {"size": size, "method": method, **pixel})


CORE = {
    "deform 1x112x112x32": deform((1, 112, 112, 32)),
    "deform 2x64x64x128": deform((2, 64, 64, 128)),
    "deform 2x32x32x256": deform((2, 32, 32, 256)),
    "conv3d 1x16x56x56x64": conv((1, 16, 56, 56, 64)),
    "conv3d 1x48x48x48x32": conv((1, 48, 48, 48, 32)),
    "conv3d 1x4x14x14x256": conv((1, 4, 14, 14, 256)),
    "conv3d depthwise 2x8x28x28x96": conv((2, 8, 28, 28, 96), groups=96),
    "max pool 8x112x112x64": pool("max", (8, 112, 112, 64)),
    "avg pool 8x112x112x64": pool("avg", (8, 112, 112, 64)),
    "bilinear x2 2x64x64x256": _resize("linear", (2, 64, 64, 256), 128, 128),
    "nearest x2 2x64x64x256": _resize("nearest", (2, 64, 64, 256), 128, 128),
}

# The core's neighbours, with nothing round about them.
ODD = {
    "deform 1x101x77x48 to 27": deform((1, 101, 77, 48), 27),
    "deform 3x25x42x200": deform((3, 25, 42, 200)),
    "conv3d 1x13x51x45x56": conv((1, 13, 51, 45, 56)),
    "conv3d 2x21x33x37x24 to 40": conv((2, 21, 33, 37, 24), 40),
    "conv3d 3x3x9x11x200": conv((3, 3, 9, 11, 200)),
    "conv3d depthwise 1x13x39x41x54": conv((1, 13, 39, 41, 54), groups=54),
    "max pool 5x97x113x72": pool("max", (5, 97, 113, 72)),
    "avg pool 5x97x113x72": pool("avg", (5, 97, 113, 72)),
    "bilinear x2 3x45x51x100": _resize("linear", (3, 45, 51, 100), 90, 102),
    "nearest x2 3x45x51x100": _resize("nearest", (3, 45, 51, 100), 90, 102),
}

WIDE = {
    "conv3d stem 3x7x7 1x16x112x112x3": conv((1, 16, 112, 112, 3), 64, (3, 7, 7), stride=(1, 2, 2)),
    "conv3d stride 2 1x16x56x56x64": conv((1, 16, 56, 56, 64), 128, stride=2),
    "conv3d 1x1x1 1x8x56x56x256": conv((1, 8, 56, 56, 256), 64, 1),
    "conv3d 8 groups 1x8x28x28x128": conv((1, 8, 28, 28, 128), groups=8),
    "deform stride 2 2x64x64x128": deform((2, 64, 64, 128), stride=2),
    "deform 16 offset groups 1x64x64x128": deform((1, 64, 64, 128), offset_groups=16),
    "deform depthwise 1x56x56x128": deform((1, 56, 56, 128), groups=128),
    "max pool 3-D 2x16x56x56x64": pool("max", (2, 16, 56, 56, 64), 2),
    "max pool 13x13 8x20x20x512": pool("max", (8, 20, 20, 512), 13, 1),
    "global avg pool 8x56x56x256": Workload(
        "global_avg_pool", {"x": (8, 56, 56, 256)}, {"rank": 2}
    ),
    "global max pool 8x56x56x256": Workload(
        "global_max_pool", {"x": (8, 56, 56, 256)}, {"rank": 2}
    ),
    "adaptive avg pool 8x60x60x256 to 7": Workload(
        "adaptive_avg_pool", {"x": (8, 60, 60, 256)}, {"size": (7, 7)}
    ),
    "bilinear 8x224x224x32 to 96": _resize("linear", (8, 224, 224, 32), 96, 96),
    "bilinear 2x65x65x128 to 150x111": _resize("linear", (2, 65, 65, 128), 150, 111),
    "cubic x2 2x64x64x64": _resize("cubic", (2, 64, 64, 64), 128, 128),
    "trilinear x2 1x24x24x24x32": _resize("linear", (1, 24, 24, 24, 32), 48, 48, 48),
    **{f"{name} 16M": Workload(name, {"x": (16, 128, 128, 64)}) for name in ACTIVATIONS},
}
WIDE |= typed(
    "bfloat16",
    CORE | WIDE,
    "deform 2x32x32x256",
    "conv3d 1x4x14x14x256",
    "max pool 8x112x112x64",
    "bilinear x2 2x64x64x256",
    "swish 16M",
)

_POOLED = (8, 56, 56, 64)

PORTING = {
    "conv2d 8x56x56x64": conv(_POOLED),
    "conv2d stride 2 8x28x28x128": conv((8, 28, 28, 128), 256, stride=2),
    "conv_transpose2d 4x4 4x32x32x128": upsample((4, 32, 32, 128), 64, 4),
    "conv_transpose3d 2x2x2 1x24x24x24x64": upsample((1, 24, 24, 24, 64), 32, 2),
    "deform 3-D 1x8x32x32x32": deform((1, 8, 32, 32, 32)),
    "max pool with indices 8x112x112x64": dataclasses.replace(
        pool("max", (8, 112, 112, 64), 2), operator="max_pool_with_indices"
    ),
    "max unpool 8x56x56x64": Workload(
        "max_unpool", {"x": _POOLED, "indices": _POOLED}, {"size": (112, 112)}
    ),
    "grid sample 4x96x128x64": warp((4, 96, 128, 64)),
    "affine grid 16x256x256": Workload("affine_grid", {"theta": (16, 2, 3)}, {"size": (256, 256)}),
    "roi align 256 boxes, ratio 2": rois((2, 50, 68, 256), 256, sampling_ratio=2),
    "roi align 256 boxes, adaptive": rois((2, 50, 68, 256), 256),
    "attention 300 queries": _workload.attention(2, (64, 96), 256, 300),
    "attention a query a pixel": _workload.attention(1, (48, 64), 256, None),
}

# Grey and colour images.
FEW_CHANNELS = {
    "grid sample 4x384x512x3": warp((4, 384, 512, 3)),
    "grid sample 4096x28x28x1": warp((4096, 28, 28, 1)),
    "grid sample 3-D 1x96x96x96x1": warp((1, 96, 96, 96, 1)),
    "RAFT lookup 3072x48x64x1 at 9x9": warp((3072, 48, 64, 1), 9, 9),
    "max pool 8x512x512x1": pool("max", (8, 512, 512, 1)),
    "max pool 8x224x224x3": pool("max", (8, 224, 224, 3), 2),
    "avg pool 8x512x512x1": pool("avg", (8, 512, 512, 1), 2),
    "avg pool 11x11 4x256x256x3": pool("avg", (4, 256, 256, 3), 11, 1),
    "bilinear 8x480x640x3 to 224": _resize("linear", (8, 480, 640, 3), 224, 224),
    "bilinear x4 8x128x128x1": _resize("linear", (8, 128, 128, 1), 512, 512),
    "cubic x2 4x256x256x3": _resize("cubic", (4, 256, 256, 3), 512, 512),
    "nearest x2 8x256x256x3": _resize("nearest", (8, 256, 256, 3), 512, 512),
}

SUITES = {
    "layers": LAYERS,
    "half": HALF,
    "cliffs": CLIFFS,
    "core": CORE,
    "odd": ODD,
    "wide": WIDE,
    "porting": PORTING,
    "few_channels": FEW_CHANNELS,
}
