"""Legal calls of `jk.compat`, each drawn as a call of the core and then translated.

They keep to where a framework agrees with `jk.reference`; each front end's own tests cover its
quirks.
"""

import functools
import math

import numpy as np
import property_draws as draws

from jaxkernels import compat

_with = functools.partial
_PLAIN = {"crop": False, "names": False}
_EPILOGUE = ("activation", "negative_slope", "precision")


def _call(function, arguments, name, core):
    """`core` is the same call of `jk.reference`'s `name`."""
    result = draws.reference_of(name)(**core)
    result = result[0] if isinstance(result, tuple) and name == "max_pool" else result
    first = result[0] if isinstance(result, tuple) else result
    return draws.Call(function, arguments, first.shape, lambda **_: result)


def _draw(d, name, **options):
    """Channels-first arguments of the core, less those that no front end has."""
    arguments = draws.channels_first(*draws.FAMILIES[name](d, **options))[0]
    return {key: value for key, value in arguments.items() if key not in _EPILOGUE}


def _renamed(core, *same, **names):
    return {name: core[name] for name in same} | {new: core[old] for new, old in names.items()}


def _image(d, sizes):
    x = d.array(d.batch, d.int(1, 3), *sizes)
    return {"x": x, "data_format": "channels_first"}


def _symmetric(d, name, rank):
    """A convolution whose padding is one int for each axis."""
    core = _draw(d, name, **_PLAIN)
    if "transpose" in name:
        return core | {"padding": tuple(map(min, core["padding"]))}
    core["padding"] = tuple(map(max, core["padding"]))
    if "deform" in name:
        axes = core["x"].shape[2:], core["weight"].shape[2:]
        axes = zip(*axes, core["stride"], core["padding"], core["dilation"], strict=True)
        outs = [(n + 2 * p - (k - 1) * gap - 1) // s + 1 for n, k, s, p, gap in axes]
        for field in ("offset", "mask"):
            if core[field] is not None:
                core[field] = d.field(*core[field].shape[:2], *outs[:rank])
    return core


def _window(d, rank):
    """A pool that every framework takes."""
    kernel = d.ints(rank, 1, 3)
    return _image(d, [k + d.int(0, 4) for k in kernel]) | {
        "window": kernel,
        "stride": d.ints(rank, 1, 3),
        "padding": tuple(d.int(0, k // 2) for k in kernel),
    }


def _resize(d, rank, method):
    sizes = d.ints(rank, 2, 6)
    # At other ratios, a framework's rounded coordinate may pick another nearest pixel.
    size = tuple(n * d.pick(2, 1, 4) if method == "nearest" else d.int(2, 9) for n in sizes)
    core = _image(d, sizes) | {"size": size, "method": method}
    if method == "nearest":
        return core | {"coordinates": "asymmetric", "rounding": "floor"}
    return core | {"coordinates": d.pick("half_pixel", "align_corners")}


def _unpool(d, rank):
    core, kernel, stride = _image(d, d.ints(rank, 1, 3)), d.ints(rank, 1, 3), d.ints(rank, 1, 3)
    shape = core["x"].shape
    size = tuple((n - 1) * s + k for n, k, s in zip(shape[2:], kernel, stride, strict=True))
    indices = d.array(*shape, dtype="int32") % math.prod(size)
    return core | {"indices": indices, "size": size}, kernel, stride


def _affine_grid(d):
    core = draws.FAMILIES["affine_grid"](d)[0]
    del core["dtype"]
    return core, core | {"size": (d.batch, 3, *core["size"])}


def _torch(name, d):
    rank = int(name[-2]) if name[-2].isdigit() else None
    base = name if "conv" in name or rank is None else name[:-2]
    if "conv" in name:
        core = _symmetric(d, name, rank)
        hidden = ("x", "data_format", "groups" if "deform" in name else "")
        given = {key: value for key, value in core.items() if key not in hidden}
    elif base in ("max_pool", "avg_pool"):
        core = _window(d, rank) | {"ceil_mode": d.flag()}
        given = _renamed(core, "stride", "padding", "ceil_mode", kernel_size="window")
        if base == "max_pool":
            given |= {"dilation": 1, "return_indices": d.flag()}
            base += "_with_indices" * given["return_indices"]
        else:
            given["count_include_pad"] = d.flag()
            core["divisor"] = "padded" if given["count_include_pad"] else "valid"
            if rank > 1:
                given["divisor_override"] = d.pick(None, 3)
                core["divisor"] = given["divisor_override"] or core["divisor"]
    elif base.startswith("adaptive"):
        core = _image(d, d.ints(rank, 1, 6)) | {"size": d.ints(rank, 1, 5)}
        given = {"output_size": core["size"]} | ({"return_indices": False} if "max" in name else {})
    elif base == "max_unpool":
        core, kernel, stride = _unpool(d, rank)
        given = {"indices": core["indices"], "kernel_size": kernel, "stride": stride, "padding": 0}
        given["output_size"] = d.pick(None, core["size"])
    elif name == "interpolate":
        method, rank = d.pick("linear", "nearest"), d.int(1, 3)
        core = _resize(d, rank, method)
        given = {"size": core["size"], "mode": ("", "", "bi", "tri")[rank] + method}
        given |= {"align_corners": core["coordinates"] == "align_corners", "antialias": False}
        if method == "nearest":
            scale = [o / n for o, n in zip(core["size"], core["x"].shape[2:], strict=True)]
            given = {"scale_factor": scale, "mode": method, "recompute_scale_factor": d.flag()}
    elif name == "grid_sample":
        core = _draw(d, name) | {"fill": 0}
        given = _renamed(core, "grid", "align_corners", padding_mode="boundary")
        given["mode"] = "bi" * (core["method"] != "nearest") + core["method"]
    elif name == "affine_grid":
        core, given = _affine_grid(d)
    else:
        core = _draw(d, name) | {"reduction": "avg"}
        given = _renamed(core, "spatial_scale", "aligned", output_size="size")
        given["boxes"] = np.hstack([np.float32(core["batch_indices"])[:, None], core["boxes"]])
        given["sampling_ratio"] = core["sampling_ratio"] or -1
    given |= {"input": core["x"]} if "x" in core else {}
    return _call(getattr(compat.torch, name), given, base, core)


_ONNX_INPUTS = ("X", "input", "theta", "W", "offset", "B", "mask", "I", "grid", "size", "rois")
_ONNX_INPUTS += ("batch_indices", "roi", "scales", "sizes")
_ONNX_ACTIVATIONS = {"Exp": "exp", "Tanh": "tanh", "Relu": "relu", "Sigmoid": "sigmoid"}
_ONNX_ACTIVATIONS |= {"LeakyRelu": "leaky_relu", "Swish": "swish"}
_ONNX_CONVOLUTIONS = {
    "Conv": "conv",
    "ConvTranspose": "conv_transpose",
    "DeformConv": "deform_conv",
}
ONNX_OPERATORS = (*_ONNX_ACTIVATIONS, *_ONNX_CONVOLUTIONS, "AffineGrid", "GridSample", "RoiAlign")
ONNX_OPERATORS += ("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool")
ONNX_OPERATORS += ("MaxUnpool", "Resize", "Upsample")


def _node(op_type):
    def run(**given):
        is_input = (*_ONNX_INPUTS, "output_shape" * (op_type == "MaxUnpool"))
        inputs = [given.pop(name) for name in is_input if name in given]
        return compat.onnx.run_node(op_type, inputs, given, opset=29)[0]

    run.__name__ = op_type
    return run


def _onnx(op_type, d):
    if op_type in _ONNX_ACTIVATIONS:
        name = _ONNX_ACTIVATIONS[op_type]
        core = draws.FAMILIES[name](d)[0]
        x = "input" if op_type in ("Exp", "Tanh") else "X"
        given = {x if key == "x" else "alpha": value for key, value in core.items()}
        return _call(_node(op_type), given, name, core)
    if op_type in _ONNX_CONVOLUTIONS:
        rank = d.int(2, 3)
        name = f"{_ONNX_CONVOLUTIONS[op_type]}{rank}d"
        core = _draw(d, name, **_PLAIN)
        given = _renamed(core, W="weight", B="bias", strides="stride", dilations="dilation")
        given |= {key: core[key] for key in ("offset", "mask", "output_padding") if key in core}
        given |= {"pads": np.ravel(core["padding"], "F").tolist(), "group": core["groups"]}
        given["kernel_shape"] = kernel = core["weight"].shape[2:]
        if op_type == "DeformConv":
            given["offset_group"] = core["offset"].shape[1] // (rank * math.prod(kernel))
        else:
            given["auto_pad"] = b"NOTSET"
    elif op_type.startswith("Global"):
        name = "global_max_pool" if "Max" in op_type else "global_avg_pool"
        core, given = _image(d, d.ints(d.int(1, 3), 1, 4)), {}
        core["rank"] = core["x"].ndim - 2
    elif op_type.endswith("Pool"):
        core, name = _window(d, d.int(1, 3)), "avg_pool"
        given = _renamed(core, kernel_shape="window", strides="stride")
        given |= {"pads": core["padding"] * 2, "ceil_mode": 0, "dilations": None}
        if op_type == "MaxPool":
            name, given["storage_order"] = "max_pool", d.int(0, 1)
        elif op_type == "LpPool":
            core, given["p"] = core | {"x": abs(core["x"]), "divisor": 1}, 1
        else:
            given["count_include_pad"] = d.int(0, 1)
            core["divisor"] = "window" if given["count_include_pad"] else "valid"
    elif op_type == "MaxUnpool":
        name, (core, kernel, stride) = "max_unpool", _unpool(d, d.int(1, 3))
        shape = core["x"].shape[:2]
        planes = np.arange(math.prod(shape)).reshape(*shape, *[1] * len(kernel))
        given = {"I": core["indices"] + planes * math.prod(core["size"]), "strides": stride}
        given |= {"kernel_shape": kernel, "output_shape": d.pick(None, (*shape, *core["size"]))}
    elif op_type == "Resize":
        rank = d.int(1, 3)
        name, core = "interpolate", _resize(d, rank, d.pick("linear", "nearest", "cubic"))
        given = _renamed(core, mode="method", coordinate_transformation_mode="coordinates")
        given |= {"roi": None, "scales": None, "sizes": core["size"], "axes": range(-rank, 0)}
        given |= {"nearest_mode": b"floor", "cubic_coeff_a": -0.75, "extrapolation_value": 0.0}
        if core["method"] == "nearest":
            given |= {"scales": np.divide(core["size"], core["x"].shape[2:]), "sizes": None}
    elif op_type == "Upsample":
        name, core = "interpolate", _resize(d, d.int(1, 3), "nearest")
        core["method"] = d.pick("linear", "nearest")
        scales = np.divide(core["size"], core["x"].shape[2:])
        given = {"scales": np.float32([1, 1, *scales]), "mode": core["method"]}
    elif op_type == "GridSample":
        name, core = "grid_sample", _draw(d, "grid_sample") | {"fill": 0}
        given = _renamed(core, "grid", "align_corners", mode="method", padding_mode="boundary")
    elif op_type == "AffineGrid":
        name, (core, given) = "affine_grid", _affine_grid(d)
        core["dtype"] = core["theta"].dtype
    else:
        name, core = "roi_align", _draw(d, "roi_align") | {"reduction": "avg", "aligned": True}
        given = _renamed(core, "batch_indices", "spatial_scale", rois="boxes", mode="reduction")
        given |= dict(zip(("output_height", "output_width"), core["size"], strict=True))
        given["sampling_ratio"] = core["sampling_ratio"] or 0
    return _call(_node(op_type), given | ({"X": core["x"]} if "x" in core else {}), name, core)


def _paddle_lite(function, d):
    if function == "deformable_conv":
        name, core = "deform_conv2d", _draw(d, "deform_conv2d", **_PLAIN)
        given = _renamed(core, "offset", "mask", "bias", "groups", filter="weight")
        given |= _renamed(core, strides="stride", dilations="dilation")
        taps = math.prod(core["weight"].shape[2:])
        given["deformable_groups"] = core["offset"].shape[1] // (2 * taps)
        given |= {"paddings": sum(core["padding"], ()), "modulated": core["mask"] is not None}
        given |= {"act_type": 4, "leaky_relu_alpha": 1.0}
    elif function == "pool2d":
        core, kind = _window(d, 2), d.pick("max", "avg")
        name = f"{kind}_pool"
        given = _renamed(core, ksize="window", strides="stride", paddings="padding")
        given |= {"pooling_type": kind, "exclusive": True, "ceil_mode": False, "adaptive": False}
        core |= {"divisor": "valid"} if kind == "avg" else {}
    elif function == "activation":
        act_type, name = d.pick((1, "relu"), (2, "relu6"), (5, "sigmoid"), (7, "swish"))
        core = {"x": d.array(*d.ints(d.int(0, 3), 1, 4), scale=5)}
        given = {"act_type": act_type, "threshold": 6.0, "scale": 1.0}
    else:
        name, core = "interpolate", _resize(d, 2, function[:-7].removeprefix("bi"))
        given = dict(zip(("out_h", "out_w"), core["size"], strict=True))
        given |= {"scale": 0.0, "out_size": d.pick(None, core["size"]), "align_mode": 0}
        given["align_corners"] = core["coordinates"] == "align_corners"
    return _call(getattr(compat.paddle_lite, function), given | {"x": core["x"]}, name, core)


def _mnn(d):
    core = _symmetric(d, "conv3d", 3)
    if core["bias"] is not None:
        core["bias"] = core["bias"].astype(core["x"].dtype)
    given = _renamed(core, "x", "weight", "bias", pads="padding", strides="stride", group="groups")
    given |= {"dilates": core["dilation"], "pad_mode": "CAFFE", "relu": False, "relu6": d.flag()}
    core["activation"] = "relu6" if given["relu6"] else None
    return _call(compat.mnn.conv3d, given, "conv3d", core)


FRONT_ENDS = {
    **{f"torch.{name}": _with(_torch, name) for name in compat.torch.__all__},
    **{f"onnx.{name}": _with(_onnx, name) for name in ONNX_OPERATORS},
    **{f"paddle_lite.{name}": _with(_paddle_lite, name) for name in compat.paddle_lite.__all__},
    "mnn.conv3d": _mnn,
}
