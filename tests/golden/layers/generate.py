"""Writes layers.npz: what `jaxkernels.nnx`'s layers must give, from PyTorch in float64.

It needs torchvision and transformers. Each case holds the layer's options, its parameters and
inputs in Flax's layout, a cotangent, the output and every gradient. Values are multiples of 1/64,
so that float32 and bfloat16 hold them exactly.
"""

import json
import pathlib

import numpy as np
import torch
import torchvision
import transformers
from torch.nn import functional
from transformers.models.deformable_detr import modeling_deformable_detr as detr

_rng = np.random.default_rng(0)
_entries = {}
_LEVELS = [(5, 3), (2, 4)]


def _random(*shape, scale=1.0):
    return np.round(_rng.standard_normal(shape) * scale * 64).clip(-255, 255) / 64


def _record(case, options, compute, parameters, inputs):
    tensors = {n: torch.tensor(a, requires_grad=True) for n, a in (parameters | inputs).items()}
    y = compute(tensors)
    cotangent = _random(*y.shape)
    y.backward(torch.tensor(cotangent))
    entries = {
        "options": json.dumps(options),
        "cotangent": cotangent.astype(np.float32),
        "output": y.detach().numpy(),
        **{f"parameter.{name}": array.astype(np.float32) for name, array in parameters.items()},
        **{f"input.{name}": array.astype(np.float32) for name, array in inputs.items()},
        **{f"gradient.{name}": tensor.grad.numpy() for name, tensor in tensors.items()},
    }
    _entries.update({f"{case}/{key}": value for key, value in entries.items()})


def _deform_conv(case, kernel_size, *, strides, padding, dilation, groups, offset_groups, masked):
    taps = offset_groups * kernel_size[0] * kernel_size[1]
    window = {"stride": strides, "padding": padding, "dilation": dilation}

    def compute(t):
        x = t["inputs"].permute(0, 3, 1, 2)
        weight, predictor = (t[name].permute(3, 2, 0, 1) for name in ("kernel", "offset_kernel"))
        predicted = functional.conv2d(x, predictor, t["offset_bias"], **window)
        offset, mask = predicted[:, : 2 * taps], 2 * predicted[:, 2 * taps :].sigmoid()
        y = torchvision.ops.deform_conv2d(
            x, offset, weight, t["bias"], mask=mask if masked else None, **window
        )
        return y.permute(0, 2, 3, 1)

    options = {
        "in_features": 4,
        "out_features": 6,
        "kernel_size": kernel_size,
        "strides": strides,
        "padding": padding,
        "kernel_dilation": dilation,
        "feature_group_count": groups,
        "offset_groups": offset_groups,
        "modulated": masked,
    }
    parameters = {
        "kernel": _random(*kernel_size, 4 // groups, 6),
        "bias": _random(6),
        "offset_kernel": _random(*kernel_size, 4, taps * (2 + masked), scale=0.2),
        "offset_bias": _random(taps * (2 + masked)),
    }
    _record(case, options, compute, parameters, {"inputs": _random(2, 5, 6, 4)})


def _attention_layer(features, heads, points):
    config = transformers.DeformableDetrConfig(d_model=features, num_feature_levels=len(_LEVELS))
    layer = detr.DeformableDetrMultiscaleDeformableAttention(config, heads, points)
    detr.DeformableDetrPreTrainedModel(config)._init_weights(layer)
    return layer


def _attention(case, coordinates):
    layer = _attention_layer(12, 3, 2).double()
    real = _rng.random((2, 23)) < 0.8

    def compute(t):
        weights = {}
        for name, _ in layer.named_parameters():
            module, kind = name.split(".")
            weights[name] = t[name] if kind == "bias" else t[f"{module}.kernel"].T
        call = {
            "attention_mask": torch.tensor(real),
            "encoder_hidden_states": t["value"],
            "reference_points": t["reference_points"],
            "spatial_shapes": torch.tensor(_LEVELS),
            "spatial_shapes_list": _LEVELS,
        }
        return torch.func.functional_call(layer, weights, t["query"], call)[0]

    parameters = {}
    for name, linear in layer.named_children():
        if isinstance(linear, torch.nn.Linear):
            parameters[f"{name}.kernel"] = _random(*linear.weight.T.shape, scale=0.3)
            parameters[f"{name}.bias"] = _random(linear.out_features)
    inputs = {
        "query": _random(2, 4, 12),
        "reference_points": _rng.integers(65, size=(2, 4, len(_LEVELS), coordinates)) / 64,
        "value": _random(2, 23, 12),
    }
    options = {"features": 12, "num_heads": 3, "num_levels": len(_LEVELS), "num_points": 2}
    _record(case, options, compute, parameters, inputs)
    _entries.update({f"{case}/fixed.spatial_shapes": _LEVELS, f"{case}/fixed.value_mask": real})


if __name__ == "__main__":
    _deform_conv(
        "v2", (3, 3), strides=1, padding=1, dilation=1, groups=1, offset_groups=1, masked=True
    )
    grouped = {"strides": (2, 1), "padding": (0, 2), "dilation": (1, 2), "groups": 2}
    _deform_conv("v2_grouped", (2, 3), **grouped, offset_groups=4, masked=True)
    _deform_conv("v1_grouped", (3, 2), **grouped, offset_groups=2, masked=False)
    _attention("points", 2)
    _attention("boxes", 4)
    for heads in (3, 8):
        bias = _attention_layer(4 * heads, heads, 4).sampling_offsets.bias
        _entries[f"initial_offsets/{heads}"] = bias.detach().numpy()
    versions = (f"{m.__name__} {m.__version__}" for m in (torch, torchvision, transformers))
    np.savez_compressed(
        pathlib.Path(__file__).with_name("layers.npz"), made_by=", ".join(versions), **_entries
    )
