"""The example models in PyTorch, in each memory format, with our weights under the same names."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torchvision
from flax import nnx
from torch import nn
from torch.nn import functional

from benchmarks.contestant import Contestant
from benchmarks.models import workloads
from docs.examples import deformable_resnet, resnet, unet3d

# Only the U-Net has arrays of rank 5, and ours are channels-last.
_WEIGHT_AXES = (4, 3, 0, 1, 2)


class _DeformConv(nn.Module):
    def __init__(self, ours: deformable_resnet.DeformConv):
        super().__init__()
        self.stride = ours.stride
        for name in ("weight", "offset_weight", "offset_bias"):
            setattr(self, name, nn.Parameter(torch.empty(getattr(ours, name).shape)))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = functional.conv2d(x, self.offset_weight, self.offset_bias, self.stride, 1)
        return torchvision.ops.deform_conv2d(
            x, y[:, :18], self.weight, stride=self.stride, padding=1, mask=2 * y[:, 18:].sigmoid()
        )


def _resnet(ours: resnet.ResNet18) -> nn.Module:
    model = torchvision.models.resnet18()
    for path, layer in nnx.iter_modules(ours):
        if isinstance(layer, deformable_resnet.DeformConv):
            model.set_submodule(resnet.torch_name(path), _DeformConv(layer))
    return model


def _conv(ours: unet3d.Conv) -> nn.Module:
    kernel, _, _, inputs, outputs = ours.weight.shape
    return nn.Conv3d(inputs, outputs, kernel, padding=kernel // 2)


def _upsample(ours: nnx.Module) -> nn.Module:
    if isinstance(ours, unet3d.Trilinear):
        return nn.Upsample(scale_factor=2, mode="trilinear")
    *_, outputs, inputs = ours.weight.shape
    return nn.ConvTranspose3d(inputs, outputs, 2, stride=2, bias=False)


class _UNetBlock(nn.Module):
    def __init__(self, ours: unet3d.Block):
        super().__init__()
        self.conv1, self.conv2 = _conv(ours.conv1), _conv(ours.conv2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.conv2(self.conv1(x).relu_()).relu_()


class _UNet(nn.Module):
    def __init__(self, ours: unet3d.UNet):
        super().__init__()
        self.encoder = nn.ModuleList(map(_UNetBlock, ours.encoder))
        self.upsample = nn.ModuleList(map(_upsample, ours.upsample))
        self.decoder = nn.ModuleList(map(_UNetBlock, ours.decoder))
        self.head = _conv(ours.head)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.encoder[0](x), []
        for block in self.encoder[1:]:
            skips.append(x)
            x = block(functional.max_pool3d(x, 2))
        for upsample, block in zip(self.upsample, self.decoder, strict=True):
            x = block(torch.cat([upsample(x), skips.pop()], 1))
        return self.head(x)


def _contestant(name: str, workload: workloads.Workload, layout: torch.memory_format) -> Contestant:
    x, target = torch.tensor(workload.x), torch.tensor(workload.target)
    if isinstance(workload.model, resnet.ResNet18):
        model, loss, target = _resnet(workload.model), functional.cross_entropy, target.long()
    else:
        model, loss = _UNet(workload.model), functional.binary_cross_entropy_with_logits
        x, target = x.movedim(-1, 1), target.movedim(-1, 1)
    weights = {}
    for path, variable in nnx.to_flat_state(nnx.state(workload.model)):
        weight = torch.tensor(np.asarray(variable[...]))
        weights[resnet.torch_name(path)] = (
            weight.permute(_WEIGHT_AXES) if weight.ndim == 5 else weight
        )
    model.load_state_dict(weights)
    model, x = model.to(memory_format=layout), x.clone(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), workloads.LEARNING_RATE, workloads.MOMENTUM)

    def run() -> torch.Tensor:
        optimizer.zero_grad()
        value = loss(model(x), target)
        value.backward()
        optimizer.step()
        return value.detach()

    def results(value: torch.Tensor) -> dict[str, Any]:
        gradients = {key: weight.grad.numpy() for key, weight in model.named_parameters()}
        return {"loss": value.numpy()} | {
            key: array.transpose(np.argsort(_WEIGHT_AXES)) if array.ndim == 5 else array
            for key, array in gradients.items()
        }

    return Contestant(name, run, results)


def contestants(workload: workloads.Workload) -> Iterator[Contestant]:
    last = torch.channels_last if workload.x.ndim == 4 else torch.channels_last_3d
    yield _contestant("torch first", workload, torch.contiguous_format)
    yield _contestant("torch last", workload, last)
