"""The networks in PyTorch, with the same weights: eager, compiled, and exported to ONNX."""

import copy
import io
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torchvision
from torch import nn
from torch._inductor import config as inductor_config
from torch.nn import functional

from benchmarks.contestant import Contestant
from benchmarks.networks import pytorch_layers, workloads
from benchmarks.networks.workloads import Params, Workload

# The order of a layer's weights in a `state_dict`.
_KERNELS = ("kernel", "transposed_kernel", "split_kernel", "merge_kernel")
_KINDS = (*_KERNELS, "embedding", "scale", "bias", "mean", "variance")
# Each way to run PyTorch, with its memory format.
_LAYOUTS = {"torch first": "first", "torch last": "last", "torch.compile": "last"}


class _Twin(nn.Module):
    """A network that is defined once, on PyTorch's layers."""

    def __init__(self, define: Callable[..., Any], params: Params):
        super().__init__()
        self.define, self.constants = define, {}
        self.layers = nn.ModuleList(nn.Module() for _ in params)
        self.kinds = [tuple(layer) for layer in params]
        for i, kind in _places(params):
            tensor = torch.tensor(_their_order(kind, np.asarray(params[i][kind])).copy())
            # Heads are no axis of PyTorch's weights.
            if kind in ("split_kernel", "bias"):
                tensor = tensor.flatten(0, 1 if tensor.ndim > 1 else 0)
            tensor = tensor.flatten(1) if kind == "merge_kernel" else tensor
            learned = kind not in ("mean", "variance")
            self.layers[i].register_parameter(kind, nn.Parameter(tensor, learned))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights = [
            {kind: getattr(layer, kind) for kind in kinds}
            for layer, kinds in zip(self.layers, self.kinds, strict=True)
        ]
        return self.define(pytorch_layers.Layers(iter(weights), self.constants), x)


def _places(params: Params) -> list[tuple[int, str]]:
    return [(i, kind) for i, layer in enumerate(params) for kind in _KINDS if kind in layer]


def _their_order(kind: str, array: np.ndarray) -> np.ndarray:
    """A view of our array, with PyTorch's axes."""
    if kind == "transposed_kernel":
        # `lax.conv_transpose` does not mirror its kernel, and PyTorch does.
        return np.moveaxis(np.flip(array, range(array.ndim - 2)), (-2, -1), (0, 1))
    if kind in ("split_kernel", "merge_kernel"):
        return array.transpose((1, 2, 0) if kind == "split_kernel" else (2, 0, 1))
    return np.moveaxis(array, (-1, -2), (0, 1)) if kind == "kernel" else array


def build(name: str, workload: Workload, *, train: bool) -> nn.Module:
    """Dropout and stochastic depth stay off in training."""
    network, x = workloads.NETWORKS[name], workload.x
    if not network.torchvision:
        model = _Twin(network.define, workload.params).eval()
        # The first call makes the masks and indices, which no compiler should see made.
        with torch.no_grad():
            model(torch.from_numpy(channels_first(x[:1])))
        return model
    model = torchvision.models.get_model(network.torchvision).eval()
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


def channels_first(x: Any) -> np.ndarray:
    return np.moveaxis(np.asarray(x), -1, 1).copy()


def inference_results(y: Any) -> dict[str, Any]:
    return {"y": np.moveaxis(np.asarray(y), 1, -1)}


def _in_layout(model: nn.Module, workload: Workload, layout: str) -> tuple[nn.Module, torch.Tensor]:
    x = torch.from_numpy(channels_first(workload.x))
    if layout == "first":
        return model, x
    last = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return copy.deepcopy(model).to(memory_format=last), x.clone(memory_format=last)


def _compiled(function: Callable[..., Any], *, freezing: bool) -> Callable[..., Any]:
    """Freezing treats the weights as constants, so it folds the norms and packs the kernels."""
    # Past a few shapes and models, PyTorch would stop compiling and run eagerly.
    torch.compiler.reset()
    inductor_config.freezing = freezing
    return torch.compile(function, fullgraph=True, dynamic=False)


def inference(
    model: nn.Module, workload: Workload, variant: str, precision: str = "float32"
) -> Contestant:
    """`variant` is a key of `_LAYOUTS`. In bfloat16 the whole model is converted."""
    model, x = _in_layout(model, workload, _LAYOUTS[variant])
    if precision == "bfloat16":
        model, x = copy.deepcopy(model).bfloat16(), x.bfloat16()
    call = _compiled(model, freezing=True) if variant == "torch.compile" else model
    run = torch.inference_mode()(lambda: call(x))
    return Contestant(variant, run, lambda y: inference_results(y.float()))


def to_onnx(model: nn.Module, x: np.ndarray) -> bytes:
    """A channels-first model whose input is `x`, and whose output is `y`."""
    file, names = io.BytesIO(), {"input_names": ["x"], "output_names": ["y"]}
    # It warns of each size that becomes a constant, as we want all to.
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(model, (torch.tensor(x),), file, opset_version=20, dynamo=False, **names)
    return file.getvalue()


def training(
    model: nn.Module, workload: Workload, variant: str, precision: str = "float32"
) -> Contestant:
    """`variant` is a key of `_LAYOUTS`. In bfloat16 the step runs under autocast."""
    target = torch.tensor(np.asarray(workloads.labels(workload)), dtype=torch.int64)
    model, x = _in_layout(model, workload, _LAYOUTS[variant])
    parameters = list(model.parameters())

    def loss_of(x: torch.Tensor) -> torch.Tensor:
        return functional.cross_entropy(model(x), target)

    call = _compiled(loss_of, freezing=False) if variant == "torch.compile" else loss_of

    def run() -> tuple[torch.Tensor, Sequence[torch.Tensor]]:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16"):
            loss = call(x)
        return loss.detach(), torch.autograd.grad(loss, parameters)

    def results(out: tuple[torch.Tensor, Sequence[torch.Tensor]]) -> dict[str, Any]:
        gradients = [
            {kind: np.empty(array.shape, array.dtype) for kind, array in layer.items()}
            for layer in workload.params
        ]
        for tensor, (i, kind) in zip(out[1], _places(workload.params), strict=True):
            view = _their_order(kind, gradients[i][kind])
            view[...] = tensor.numpy().reshape(view.shape)
        return workloads.training_results(out[0].numpy(), gradients)

    return Contestant(variant, run, results)
