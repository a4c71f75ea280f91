"""Records the ONNX models that PyTorch exports for calls of our operators, and PyTorch's results.

It needs torch, torchvision and onnxscript.

PYTHONPATH=tests/helpers python tests/golden/front_ends/generate_onnx_exports.py
"""

import io
import os
import pathlib

import numpy as np
import onnx
import support
import torch
import torchvision

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # The exporter may import ONNX Runtime.

_OPSETS = (9, 11, 13, 17, 23)
# Later ones go through `torch.export`.
_LAST_TORCHSCRIPT_OPSET = 20
_BOXES = np.float32([[1, 0.5, 1, 6, 4.5], [0, -2, 0, 3.5, 3]])
_SIGNAL, _IMAGE, _VOLUME = {"x": (1, 2, 9)}, {"x": (2, 2, 7, 10)}, {"x": (1, 2, 4, 5, 6)}

# The first opset at which PyTorch can export the call, the call, and its arrays or their shapes.
_CASES = {
    "conv": (9, "F.conv2d(x, w, b, 2, 1, 1, 2)", {**_IMAGE, "w": (4, 1, 3, 3), "b": (4,)}),
    "conv_signal": (9, "F.conv1d(x, w, padding='same')", {**_SIGNAL, "w": (3, 2, 4)}),
    "conv_transpose": (9, "F.conv_transpose2d(x, w, None, 2, 1, 1)", {**_IMAGE, "w": (2, 3, 3, 3)}),
    "deform_conv": (
        23,
        "ops.deform_conv2d(x, offset, w, None, 2, mask=mask)",
        {**_IMAGE, "offset": (2, 8, 3, 5), "w": (3, 2, 2, 2), "mask": (2, 4, 3, 5)},
    ),
    "max_pool": (11, "F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)", _IMAGE),
    "avg_pool": (9, "F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)", _IMAGE),
    "avg_pool_overhangs": (11, "F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)", _IMAGE),
    "avg_pool_of_efficientnet": (11, "F.avg_pool2d(x, 1280, ceil_mode=True)", _IMAGE),
    "global_pool": (9, "F.adaptive_avg_pool2d(F.leaky_relu(x, 0.2), 1)", _IMAGE),
    "nearest": (9, "F.interpolate(x, scale_factor=1.2)", _IMAGE),
    "nearest_size": (11, "F.interpolate(x, (2, 18))", {"x": (1, 1, 14, 14)}),
    "bilinear": (11, "F.interpolate(x, scale_factor=0.9, mode='bilinear')", _IMAGE),
    "bilinear_copies": (11, "F.interpolate(x, scale_factor=1.05, mode='bilinear')", _IMAGE),
    "bilinear_aligned": (11, "F.interpolate(x, None, 0.7, 'bilinear', True)", _IMAGE),
    "bicubic": (11, "F.interpolate(x, (9, 4), mode='bicubic')", _IMAGE),
    "antialias": (23, "F.interpolate(x, (3, 4), mode='bilinear', antialias=True)", _IMAGE),
    "grid_sample": (17, "F.grid_sample(x, g, align_corners=False)", {**_IMAGE, "g": (2, 3, 4, 2)}),
    "affine_warp": (
        23,
        "F.grid_sample(x, F.affine_grid(theta, (2, 2, 3, 4), True), 'bicubic', 'border', True)",
        {**_IMAGE, "theta": (2, 2, 3)},
    ),
    "roi_align": (11, "ops.roi_align(x, boxes, (2, 3), 0.5, 2)", {**_IMAGE, "boxes": _BOXES}),
    "roi_align_aligned": (
        17,
        "ops.roi_align(x, boxes, 2, 1, 2, True)",
        {**_IMAGE, "boxes": _BOXES},
    ),
    "roi_align_adaptive": (11, "ops.roi_align(x, boxes, 2)", {**_IMAGE, "boxes": _BOXES}),
    "conv_volume": (9, "F.conv3d(x, w, None, 1, 'same', 2)", {**_VOLUME, "w": (3, 2, 2, 3, 2)}),
    "conv_transpose_signal": (
        9,
        "F.conv_transpose1d(x, w, None, 3, 2, 2, 2, 2)",
        {**_SIGNAL, "w": (2, 2, 3)},
    ),
    "conv_transpose_volume": (
        9,
        "F.conv_transpose3d(x, w, None, 2)",
        {**_VOLUME, "w": (2, 1, 2, 2, 2)},
    ),
    "max_pool_dilated": (11, "F.max_pool1d(x, 3, 2, 1, 2, ceil_mode=True)", _SIGNAL),
    "max_pool_volume": (9, "F.max_pool3d(x, 2, return_indices=True)", _VOLUME),
    "avg_pool_volume": (11, "F.avg_pool3d(x, 3, 2, 1, ceil_mode=True)", _VOLUME),
    "adaptive_pools": (
        9,
        "F.adaptive_max_pool2d(x, (7, 5)) + F.adaptive_avg_pool2d(x, (1, 5))",
        _IMAGE,
    ),
    "lp_pool": (9, "F.lp_pool2d(x, 2, 3, 2)", _IMAGE),
    "activations": (9, "F.relu(x) + F.silu(x) + x.tanh() * x.exp()", _SIGNAL),
    "linear": (
        11,
        "F.interpolate(F.conv1d(x, w), None, 1.7, 'linear')",
        {**_SIGNAL, "w": (3, 2, 2)},
    ),
    "trilinear": (11, "F.interpolate(x, (7, 3, 6), mode='trilinear')", _VOLUME),
    "bicubic_antialias": (23, "F.interpolate(x, (3, 4), mode='bicubic', antialias=True)", _IMAGE),
    "grid_sample_volume": (
        23,
        "F.grid_sample(x, g, 'nearest', 'reflection', False)",
        {**_VOLUME, "g": (1, 2, 3, 2, 3)},
    ),
}


class _Call(torch.nn.Module):
    def __init__(self, source, names):
        super().__init__()
        scope = {"F": torch.nn.functional, "ops": torchvision.ops}
        self.function = eval(f"lambda {', '.join(names)}: {source}", scope)

    def forward(self, *tensors):
        return self.function(*tensors)


def _export(module, tensors, names, opset):
    options = {"input_names": names, "opset_version": opset, "verbose": False}
    if opset <= _LAST_TORCHSCRIPT_OPSET:
        torch.onnx.export(module, tensors, file := io.BytesIO(), dynamo=False, **options)
        return onnx.load_from_string(file.getvalue())
    model = torch.onnx.export(module, tensors, dynamo=True, **options).model_proto
    # These hold stack traces, with the paths of the machine that exports.
    graph = model.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        part.ClearField("metadata_props")
    graph.ClearField("value_info")
    return model


def main():
    entries = {}
    for name, (first, source, items) in _CASES.items():
        arrays = {k: support.random(v) if isinstance(v, tuple) else v for k, v in items.items()}
        module, tensors = _Call(source, arrays).eval(), tuple(map(torch.tensor, arrays.values()))
        results = module(*tensors)
        results = results if isinstance(results, tuple) else (results,)
        entries |= {f"{name}/input/{key}": array for key, array in arrays.items()}
        entries |= {f"{name}/result/{i}": y.numpy() for i, y in enumerate(results)}
        for opset in _OPSETS[_OPSETS.index(first) :]:
            model = _export(module, tensors, list(arrays), opset)
            entries[f"{name}/model/{opset}"] = np.frombuffer(model.SerializeToString(), np.uint8)
    np.savez_compressed(pathlib.Path(__file__).with_name("onnx_exports.npz"), **entries)


if __name__ == "__main__":
    main()
