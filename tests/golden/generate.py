"""Writes the .npz files beside this script, from PyTorch and torchvision in float64.

Run `python tests/golden/generate.py` with both installed. Each file is one operator. For each case
it holds the options in jaxkernels' spelling, the channels-first inputs, a cotangent, the output and
the gradient of every input. Inputs are multiples of 1/64, so float32 holds them exactly.
"""

import collections
import json
import pathlib

import numpy as np
import torch
import torchvision
from torch.nn import functional

_rng = np.random.default_rng(0)
_files = collections.defaultdict(dict)


def _random(*shape, steps=16):
    return np.round(_rng.standard_normal(shape) * steps) / steps


def _record(operator, case, options, compute, **arrays):
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in arrays.items()}
    y = compute(**tensors)
    cotangent = _random(*y.shape)
    y.backward(torch.tensor(cotangent))
    entries = {
        "options": json.dumps(options),
        "cotangent": cotangent.astype(np.float32),
        "output": y.detach().numpy(),
        **{f"input.{name}": array.astype(np.float32) for name, array in arrays.items()},
        **{f"gradient.{name}": tensor.grad.numpy() for name, tensor in tensors.items()},
    }
    _files[operator] |= {f"{case}/{key}": value for key, value in entries.items()}


def _conv3d(case, kernel, channels, **options):
    _record(
        "conv3d",
        case,
        options,
        lambda x, weight, bias: functional.conv3d(x, weight, bias, **options),
        x=_random(2, channels, 4, 5, 6),
        weight=_random(4, channels // options.get("groups", 1), *kernel),
        bias=_random(4),
    )


def _deform_conv2d(case, kernel, outs, *, groups, offset_groups, steps, masked, **options):
    field = offset_groups * kernel[0] * kernel[1]
    _record(
        "deform_conv2d",
        case,
        options | {"groups": groups},
        lambda x, **arrays: torchvision.ops.deform_conv2d(x, **arrays, **options),
        x=_random(2, 6, 4, 5),
        offset=2 * _random(2, 2 * field, *outs, steps=steps),
        weight=_random(6, 6 // groups, *kernel),
        bias=_random(6),
        **({"mask": _random(2, field, *outs)} if masked else {}),
    )


def _unary(operator, case, options, compute, shape, steps=16):
    _record(operator, case, options, compute, x=_random(*shape, steps=steps))


def _convolutions():
    _conv3d("dense", (3, 3, 3), 2, padding=1)
    _conv3d("grouped", (2, 1, 3), 4, stride=(1, 2, 2), padding=(1, 0, 2), dilation=2, groups=2)
    _conv3d("depthwise_same", (2, 3, 2), 2, padding="same", groups=2)

    plain = {"groups": 1, "offset_groups": 1, "masked": False}
    grouped = {"groups": 2, "offset_groups": 3, "masked": True}
    _deform_conv2d("v1", (3, 3), (4, 5), **plain, steps=64, padding=1)
    _deform_conv2d(
        "v2", (2, 3), (3, 1), **grouped, steps=64, stride=2, padding=(1, 0), dilation=(1, 2)
    )
    # Every sample lies on a whole coordinate, where the derivative is one-sided.
    _deform_conv2d("whole_offsets", (2, 2), (3, 4), **grouped, steps=2)


def _pools():
    for rank, size in enumerate([(11,), (7, 8), (4, 5, 6)], start=1):
        shape, case, window, outs = (1, 2, *size), f"rank{rank}", (3, 2, 3)[:rank], (3, 5, 7)[:rank]
        shared = {"stride": 2, "padding": 1, "ceil_mode": rank < 3}

        def call(name, *args, rank=rank, **kwargs):
            return lambda x: getattr(functional, f"{name}{rank}d")(x, *args, **kwargs)

        # Coarse values, so that maxima tie.
        options = shared | {"dilation": (2, 1, 1)[:rank]}
        pool = call("max_pool", window, **options)
        _unary("max_pool", case, options | {"window": window}, pool, shape, steps=1)
        pool = call("adaptive_max_pool", outs)
        _unary("adaptive_max_pool", case, {"size": outs}, pool, shape, steps=1)
        _unary("adaptive_avg_pool", case, {"size": outs}, call("adaptive_avg_pool", outs), shape)
        divisor, spelling = [
            ("valid", {"count_include_pad": False}),
            ("padded", {}),
            (7, {"divisor_override": 7}),
        ][rank - 1]
        pool = call("avg_pool", window, **shared, **spelling)
        _unary("avg_pool", case, shared | {"window": window, "divisor": divisor}, pool, shape)

    shape = (2, 2, 3, 4)
    rank = {"rank": 2}
    _unary(
        "global_max_pool", "image", rank, lambda x: functional.adaptive_max_pool2d(x, 1), shape, 1
    )
    _unary("global_avg_pool", "image", rank, lambda x: functional.adaptive_avg_pool2d(x, 1), shape)


def _interpolations():
    corners = {"coordinates": "align_corners"}
    for mode, spatial, resize, options in [
        ("nearest", (5, 7), {"size": (8, 3)}, {"coordinates": "asymmetric", "rounding": "floor"}),
        ("nearest-exact", (5, 7), {"size": (8, 3)}, {}),
        ("linear", (7,), {"scale": (1.5,)}, {}),
        ("bilinear", (5, 7), {"size": (8, 3)}, corners),
        ("bilinear", (9, 7), {"size": (4, 9)}, {"antialias": True}),
        ("trilinear", (3, 4, 5), {"size": (5, 1, 4)}, {}),
        ("bicubic", (5, 7), {"scale": (1.7, 0.6)}, {}),
        ("bicubic", (5, 7), {"size": (8, 3)}, corners),
        ("bicubic", (9, 7), {"size": (4, 9)}, {"antialias": True}),
    ]:
        (method,) = (name for name in ("nearest", "linear", "cubic") if name in mode)
        flags = {"align_corners": options == corners or None, "antialias": "antialias" in options}

        def compute(x, mode=mode, resize=resize, flags=flags):
            return functional.interpolate(x, resize.get("size"), resize.get("scale"), mode, **flags)

        case = "_".join([mode, *(name for name, value in flags.items() if value)])
        _unary(
            "interpolate", case, resize | options | {"method": method}, compute, (1, 2, *spatial)
        )


def _activations():
    # Odd multiples of 1/8 miss 0, where PyTorch's leaky_relu has the other derivative.
    x = np.arange(-79, 80, 2) / 8
    for name in ("relu", "relu6", "leaky_relu", "sigmoid", "tanh", "swish", "exp"):
        function = {"swish": functional.silu, "exp": torch.exp}.get(name) or getattr(
            functional, name
        )
        _record(name, "sweep", {}, lambda x, function=function: function(x), x=x)


if __name__ == "__main__":
    _convolutions()
    _pools()
    _interpolations()
    _activations()
    made_by = f"torch {torch.__version__}, torchvision {torchvision.__version__}"
    for operator, entries in _files.items():
        path = pathlib.Path(__file__).with_name(f"{operator}.npz")
        np.savez_compressed(path, made_by=made_by, **entries)
