"""The networks in PyTorch, with the same weights: eager, compiled, and exported to ONNX."""

import copy
import io
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import torchvision
from torch import nn
from torch._inductor import config as inductor_config
from torch.nn import functional

from benchmarks.contestant import Contestant
from benchmarks.networks import architectures, workloads
from benchmarks.networks.workloads import Params, Workload

# The order of a layer's weights in a `state_dict`.
_KINDS = ("kernel", "transposed_kernel", "scale", "bias", "mean", "variance")


class _UNet(nn.Module):
    def __init__(self, rank: int, channels: int):
        super().__init__()
        conv, upsample = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
        widths = {2: architectures.UNET_2D_WIDTHS, 3: architectures.UNET_3D_WIDTHS}[rank]

        def layer(inputs: int, width: int) -> list[nn.Module]:
            first = conv(inputs, width, 3, padding=1, bias=False)
            if rank == 2:
                return [first, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
            return [first, nn.InstanceNorm3d(width, affine=True), nn.LeakyReLU(inplace=True)]

        def block(inputs: int, width: int) -> nn.Module:
            return nn.Sequential(*layer(inputs, width), *layer(width, width))

        self.pool = getattr(nn, f"MaxPool{rank}d")(2)
        self.encoder = nn.ModuleList(map(block, (channels, *widths), widths))
        self.decoder = nn.ModuleList(
            nn.ModuleList([upsample(inputs, width, 2, 2), block(2 * width, width)])
            for inputs, width in itertools.pairwise(reversed(widths))
        )
        self.head = conv(widths[0], architectures.UNET_CLASSES, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skips = self.encoder[0](x), []
        for block in self.encoder[1:]:
            skips.append(x)
            x = block(self.pool(x))
        for upsample, block in self.decoder:
            x = block(torch.cat([skips.pop(), upsample(x)], 1))
        return self.head(x)


def _places(params: Params) -> list[tuple[int, str]]:
    return [(i, kind) for i, layer in enumerate(params) for kind in _KINDS if kind in layer]


def _their_order(kind: str, array: np.ndarray) -> np.ndarray:
    """A view of our array, with PyTorch's axes."""
    if kind == "transposed_kernel":
        # `lax.conv_transpose` does not mirror its kernel, and PyTorch does.
        return np.moveaxis(np.flip(array, range(array.ndim - 2)), (-2, -1), (0, 1))
    return np.moveaxis(array, (-1, -2), (0, 1)) if kind == "kernel" else array


def build(name: str, workload: Workload, *, train: bool) -> nn.Module:
    """Dropout and stochastic depth stay off in training."""
    known_as, x = workloads.NETWORKS[name].torchvision, workload.x
    model = torchvision.models.get_model(known_as) if known_as else _UNet(x.ndim - 2, x.shape[-1])
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d | nn.BatchNorm3d):
            module.train(train)
    tensors = model.parameters() if train else model.state_dict().values()
    floats = (tensor.detach() for tensor in tensors if tensor.is_floating_point())
    for tensor, (i, kind) in zip(floats, _places(workload.params), strict=True):
        array = _their_order(kind, np.asarray(workload.params[i][kind]))
        # ConvNeXt's scales have two more axes of size 1.
        tensor.squeeze().numpy()[...] = array.squeeze()
    return model


def channels_first(workload: Workload) -> np.ndarray:
    return np.moveaxis(np.asarray(workload.x), -1, 1).copy()


def inference_results(y: Any) -> dict[str, Any]:
    return {"y": np.moveaxis(np.asarray(y), 1, -1)}


def _in_layout(model: nn.Module, workload: Workload, layout: str) -> tuple[nn.Module, torch.Tensor]:
    x = torch.from_numpy(channels_first(workload))
    if layout == "first":
        return model, x
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return copy.deepcopy(model).to(memory_format=last), x.clone(memory_format=last)


def _inference(name: str, model: Any, x: torch.Tensor) -> Contestant:
    return Contestant(name, torch.inference_mode()(lambda: model(x)), inference_results)


def eager(model: nn.Module, workload: Workload) -> Iterator[Contestant]:
    for layout in ("first", "last"):
        yield _inference(f"torch {layout}", *_in_layout(model, workload, layout))


def compiled(model: nn.Module, workload: Workload) -> Contestant:
    """Freezing treats the weights as constants, so it folds the norms and packs the kernels."""
    model, x = _in_layout(model, workload, "last")
    # Past a few shapes and models, PyTorch would stop compiling and run eagerly.
    torch.compiler.reset()
    inductor_config.freezing = True
    return _inference("torch.compile", torch.compile(model, fullgraph=True, dynamic=False), x)


def to_onnx(model: nn.Module, workload: Workload) -> bytes:
    """A channels-first model whose input is `x`."""
    file, x = io.BytesIO(), torch.from_numpy(channels_first(workload))
    torch.onnx.export(model, (x,), file, input_names=["x"], opset_version=20, dynamo=False)
    return file.getvalue()


def training(model: nn.Module, workload: Workload, labels: Any) -> Iterator[Contestant]:
    target = torch.tensor(np.asarray(labels), dtype=torch.int64)

    def results(out: tuple[torch.Tensor, Sequence[torch.Tensor]]) -> dict[str, Any]:
        gradients = [
            {kind: np.empty(array.shape, array.dtype) for kind, array in layer.items()}
            for layer in workload.params
        ]
        for tensor, (i, kind) in zip(out[1], _places(workload.params), strict=True):
            _their_order(kind, gradients[i][kind]).squeeze()[...] = tensor.squeeze().numpy()
        return workloads.training_results(out[0].numpy(), gradients)

    def contestant(layout: str) -> Contestant:
        module, x = _in_layout(model, workload, layout)
        parameters = list(module.parameters())

        def run() -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
            loss = functional.cross_entropy(module(x), target)
            return loss.detach(), torch.autograd.grad(loss, parameters)

        return Contestant(f"torch {layout}", run, results)

    return map(contestant, ("first", "last"))
