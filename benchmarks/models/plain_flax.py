"""The example models from Flax's own layers, channels-last as Flax prefers.

Each layer copies the weights of one of ours, and has its name.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks import report
from benchmarks.contestant import Contestant, Task
from benchmarks.models import nnx_step
from benchmarks.models.workloads import Workload
from benchmarks.rivals import plain_jax
from docs.examples import deformable_resnet, resnet, unet3d
from jaxkernels.bench import _workload


def _channels_last(weight: nnx.Param) -> jax.Array:
    return weight[...].transpose(2, 3, 1, 0)


def _conv(kernel: jax.Array, bias: jax.Array | None = None, stride: int = 1) -> nnx.Conv:
    *size, inputs, outputs = kernel.shape
    return nnx.Conv(
        inputs,
        outputs,
        size,
        stride,
        padding=size[0] // 2,
        use_bias=bias is not None,
        kernel_init=lambda *_: kernel.copy(),
        bias_init=lambda *_: bias.copy(),
        rngs=nnx.Rngs(0),
    )


class _DeformConv(nnx.Module):
    def __init__(self, ours: deformable_resnet.DeformConv):
        self.kernel = nnx.Param(_channels_last(ours.weight))
        self.offset = _conv(_channels_last(ours.offset_weight), ours.offset_bias[...], ours.stride)

    def __call__(self, x: jax.Array) -> jax.Array:
        y, options = self.offset(x), {"stride": self.offset.strides, "padding": 1}
        task = Task(_workload.Workload("deform_conv2d", {}, options), {}, None, y.shape)
        fields = {"offset": y[..., :18], "mask": 2 * nnx.sigmoid(y[..., 18:])}
        return plain_jax.forward(task)({"x": x, "weight": self.kernel[...], "bias": 0, **fields})


def _layer(ours: nnx.Module) -> nnx.Module:
    if isinstance(ours, deformable_resnet.DeformConv):
        return _DeformConv(ours)
    if isinstance(ours, resnet.Conv):
        return _conv(_channels_last(ours.weight), stride=ours.stride)
    if isinstance(ours, unet3d.Conv):
        return _conv(ours.weight[...], ours.bias[...])
    if isinstance(ours, unet3d.Transposed):
        *size, outputs, inputs = ours.weight.shape
        options = {"padding": "VALID", "transpose_kernel": True, "use_bias": False}
        layer = nnx.ConvTranspose(inputs, outputs, size, size, **options, rngs=nnx.Rngs(0))
        layer.kernel[...] = ours.weight[...].copy()
        return layer
    if isinstance(ours, unet3d.Trilinear):
        return _Trilinear()
    layer = nnx.clone(jax.tree.map(jnp.copy, ours))
    if isinstance(layer, nnx.BatchNorm):
        layer.axis = -1
    return layer


class _ResNetBlock(nnx.Module):
    def __init__(self, ours: resnet.Block):
        self.conv1, self.bn1 = _layer(ours.conv1), _layer(ours.bn1)
        self.conv2, self.bn2 = _layer(ours.conv2), _layer(ours.bn2)
        self.downsample = nnx.List(map(_layer, ours.downsample))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.bn2(self.conv2(nnx.relu(self.bn1(self.conv1(x)))))
        for layer in self.downsample:
            x = layer(x)
        return nnx.relu(x + y)


class _ResNet(nnx.Module):
    def __init__(self, ours: resnet.ResNet18):
        self.conv1, self.bn1, self.fc = map(_layer, (ours.conv1, ours.bn1, ours.fc))
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nnx.List(map(_ResNetBlock, stage))
            for stage in (ours.layer1, ours.layer2, ours.layer3, ours.layer4)
        )

    def __call__(self, x: jax.Array) -> jax.Array:
        x = nnx.relu(self.bn1(self.conv1(x)))
        x = nnx.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        for block in (*self.layer1, *self.layer2, *self.layer3, *self.layer4):
            x = block(x)
        return self.fc(x.mean((1, 2)))


class _Trilinear(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, *extents, channels = x.shape
        return jax.image.resize(x, (batch, *(2 * n for n in extents), channels), "trilinear")


class _UNetBlock(nnx.Module):
    def __init__(self, ours: unet3d.Block):
        self.conv1, self.conv2 = _layer(ours.conv1), _layer(ours.conv2)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.conv2(nnx.relu(self.conv1(x))))


class _UNet(nnx.Module):
    def __init__(self, ours: unet3d.UNet):
        self.encoder = nnx.List(map(_UNetBlock, ours.encoder))
        self.upsample = nnx.List(map(_layer, ours.upsample))
        self.decoder = nnx.List(map(_UNetBlock, ours.decoder))
        self.head = _layer(ours.head)

    def __call__(self, x: jax.Array) -> jax.Array:
        x, skips = self.encoder[0](x), []
        for block in self.encoder[1:]:
            skips.append(x)
            x = block(nnx.max_pool(x, (2, 2, 2), (2, 2, 2)))
        for upsample, block in zip(self.upsample, self.decoder, strict=True):
            x = block(jnp.concatenate([upsample(x), skips.pop()], axis=-1))
        return self.head(x)


def _as_ours(results: dict[str, Any]) -> dict[str, Any]:
    """Under our names, and with the ResNet's kernels channels-first."""
    return {
        name.replace("kernel", "weight").replace("offset.", "offset_"): (
            array.transpose(3, 2, 0, 1) if array.ndim == 4 else array
        )
        for name, array in results.items()
    }


def stock(workload: Workload) -> tuple[nnx.Module, Workload]:
    """The workload's model in Flax's layers, and the workload with channels-last input."""
    if isinstance(workload.model, resnet.ResNet18):
        channels_last = dataclasses.replace(workload, x=np.moveaxis(workload.x, 1, -1))
        return _ResNet(workload.model), channels_last
    return _UNet(workload.model), workload


def contestant(workload: Workload) -> Contestant:
    entry, _ = nnx_step.contestant(report.PLAIN, *stock(workload))
    return dataclasses.replace(entry, results=lambda value: _as_ours(entry.results(value)))
