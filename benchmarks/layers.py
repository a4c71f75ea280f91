"""Short ways to write a workload; the convolutions of published networks; and hard ones.

Shapes are channels-last.
"""

import dataclasses
from typing import Any

from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Workload


def conv(x: tuple[int, ...], out: int | None = None, kernel: Any = 3, **options: Any) -> Workload:
    """Padded to keep the size, unless `options` say otherwise."""
    kernel = (kernel,) * (len(x) - 2) if isinstance(kernel, int) else kernel
    padding = tuple(extent // 2 * options.get("dilation", 1) for extent in kernel)
    return _workload.convolution(x, out or x[-1], kernel, **{"padding": padding} | options)


def depthwise(x: tuple[int, ...], kernel: int, **options: Any) -> Workload:
    return conv(x, kernel=kernel, groups=x[-1], **options)


def deform(x: tuple[int, ...], out: int | None = None, **options: Any) -> Workload:
    return _workload.deformable(x, out or x[-1], (3,) * (len(x) - 2), padding=1, **options)


def upsample(x: tuple[int, ...], out: int, kernel: int) -> Workload:
    return conv(x, out, kernel, stride=2, padding=(kernel - 1) // 2, transposed=True)


def pool(kind: str, x: tuple[int, ...], window: int = 3, stride: int = 2) -> Workload:
    options = {"window": (window,) * (len(x) - 2), "stride": stride, "padding": (window - 1) // 2}
    return Workload(f"{kind}_pool", {"x": x}, options)


def warp(x: tuple[int, ...], *points: int) -> Workload:
    return Workload("grid_sample", {"x": x, "grid": (x[0], *(points or x[1:-1]), len(x) - 2)})


def rois(x: tuple[int, ...], count: int, **options: Any) -> Workload:
    shapes = {"x": x, "boxes": (count, 4), "batch_indices": (count,)}
    return Workload("roi_align", shapes, {"size": (7, 7), **options})


def typed(dtype: str, workloads: dict[str, Workload], *names: str) -> dict[str, Workload]:
    """Those with these names, or all, in a type that their new names end with."""
    return {
        f"{name} {dtype}": dataclasses.replace(workloads[name], dtype=dtype)
        for name in names or workloads
    }


LAYERS = {
    "ResNet stem 7x7/2 8x224x224x3": conv((8, 224, 224, 3), 64, 7, stride=2),
    "ResNet 3x3 8x56x56x64": conv((8, 56, 56, 64)),
    "ResNet 3x3 8x28x28x128": conv((8, 28, 28, 128)),
    "ResNet 3x3 8x14x14x256": conv((8, 14, 14, 256)),
    "ResNet 3x3 8x7x7x512": conv((8, 7, 7, 512)),
    "ResNet 3x3/2 8x28x28x128 to 256": conv((8, 28, 28, 128), 256, stride=2),
    "ResNet 1x1 8x56x56x64 to 256": conv((8, 56, 56, 64), 256, 1),
    "ResNet 1x1 8x14x14x1024 to 256": conv((8, 14, 14, 1024), 256, 1),
    "ResNeXt 32 groups 8x56x56x128": conv((8, 56, 56, 128), groups=32),
    "ResNeXt 32 groups 8x28x28x256": conv((8, 28, 28, 256), groups=32),
    "DeepLab rate 6 2x33x33x320 to 256": conv((2, 33, 33, 320), 256, dilation=6),
    "ConvNeXt depthwise 7x7 8x56x56x96": depthwise((8, 56, 56, 96), 7),
    "ConvNeXt depthwise 7x7 8x14x14x384": depthwise((8, 14, 14, 384), 7),
    "MobileNet depthwise 3x3/2 8x112x112x96": depthwise((8, 112, 112, 96), 3, stride=2),
    "MobileNet depthwise 3x3 8x28x28x192": depthwise((8, 28, 28, 192), 3),
    "HRNet 3x3 8x64x48x18": conv((8, 64, 48, 18)),
    "HRNet 3x3 8x64x48x32": conv((8, 64, 48, 32)),
    "ViT patches 16x16 8x224x224x3": conv((8, 224, 224, 3), 384, 16, stride=16, padding=0),
    "CenterNet transposed 4x4/2 4x32x32x128": upsample((4, 32, 32, 128), 64, 4),
    "nnU-Net stem 1x64x64x64x1": conv((1, 64, 64, 64, 1), 32),
    "nnU-Net 3x3x3 1x48x48x48x32": conv((1, 48, 48, 48, 32)),
    "nnU-Net 3x3x3 1x32x40x40x60 to 30": conv((1, 32, 40, 40, 60), 30),
    "nnU-Net 3x3x3 2x4x6x6x320": conv((2, 4, 6, 6, 320)),
    "nnU-Net transposed 2x2x2/2 1x24x24x24x64": upsample((1, 24, 24, 24, 64), 32, 2),
    "3-D ResNet 3x3x3 1x16x56x56x64": conv((1, 16, 56, 56, 64)),
    "3-D ResNet 3x3x3 1x8x28x28x128": conv((1, 8, 28, 28, 128)),
    "V-Net 5x5x5 1x32x32x32x32": conv((1, 32, 32, 32, 32), kernel=5),
    "R(2+1)D 3x1x1 1x16x56x56x144 to 64": conv((1, 16, 56, 56, 144), 64, (3, 1, 1)),
    "X3D depthwise 3x3x3 1x16x56x56x54": depthwise((1, 16, 56, 56, 54), 3),
    "CenterNet deformable 2x64x64x128 to 64": deform((2, 64, 64, 128), 64),
    "EDVR deformable 8 offset groups 2x64x64x64": deform((2, 64, 64, 64), offset_groups=8),
}

HALF = typed(
    "bfloat16",
    LAYERS,
    "ResNet 3x3 8x28x28x128",
    "ResNet 1x1 8x14x14x1024 to 256",
    "MobileNet depthwise 3x3 8x28x28x192",
)

CLIFFS = {
    "rate 36 8x65x65x512 to 32": conv((8, 65, 65, 512), 32, dilation=36),
    "rate 36 2x16x16x16x256": conv((2, 16, 16, 16, 256), dilation=36),
    "transposed 7x7 512x1x1x256": conv((512, 1, 1, 256), 128, 7, padding=0, transposed=True),
    "7x7 of 7x7 512x7x7x128": conv((512, 7, 7, 128), 256, 7, padding=0),
    "blur 11x11 4x256x256x3": depthwise((4, 256, 256, 3), 11),
    "blur 131x131 1x160x160x3": depthwise((1, 160, 160, 3), 131),
    "depthwise 31x31 2x28x28x128": depthwise((2, 28, 28, 128), 31),
    "one output 4x128x128x64": conv((4, 128, 128, 64), 1),
}
