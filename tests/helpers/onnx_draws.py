"""Seeded random nodes of every operator, with the attributes that `onnx.defs` gives its opset."""

import math
import random

import numpy as np
import onnx
from onnx_graphs import Node


class _Draw(random.Random):
    def __init__(self, op_type, opset, seed):
        super().__init__(f"{op_type} {opset} {seed}")
        self.numbers = np.random.default_rng(self.getrandbits(32))
        self.op_type, self.opset = op_type, opset
        self.schema = onnx.defs.get_schema(op_type, opset)

    def chance(self, probability):
        return self.random() < probability

    def ints(self, rank, low, high):
        return [self.randint(low, high) for _ in range(rank)]

    def normal(self, *shape):
        return self.numbers.standard_normal(shape, np.float32)

    def image(self, sizes, channels=None):
        return self.normal(self.randint(1, 2), channels or self.randint(1, 2), *sizes)

    def some(self, **attributes):
        """Those that the opset has, less a few, so that defaults are drawn too."""
        known = self.schema.attributes
        return {k: v for k, v in attributes.items() if k in known and self.chance(0.75)}

    def padding(self, kernel):
        if self.chance(0.35):
            return {"auto_pad": self.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
        return self.some(auto_pad="NOTSET", pads=[self.randrange(k) for k in kernel * 2])

    def extents(self, kernel, attributes):
        """Of an input that the window fits."""
        dilations = attributes.get("dilations", [1] * len(kernel))
        return [
            (k - 1) * gap + self.randint(1, 6) for k, gap in zip(kernel, dilations, strict=True)
        ]


def _window(d, rank):
    kernel = d.ints(rank, 1, 3)
    attributes = d.some(strides=d.ints(rank, 1, 4), dilations=d.ints(rank, 1, d.randint(1, 2)))
    return kernel, attributes


def _activation(d):
    return [3 * d.normal(*d.ints(d.randint(1, 3), 1, 5))], d.some(alpha=d.uniform(-1, 2))


def _global_pool(d):
    return [d.image(d.ints(d.randint(1, 3), 1, 4))], {}


def _pool(d):
    kernel, attributes = _window(d, d.randint(1, 3))
    attributes |= d.padding(kernel) | {"kernel_shape": kernel}
    attributes |= d.some(ceil_mode=int(d.chance(0.7)), count_include_pad=int(d.chance(0.7)))
    attributes |= d.some(storage_order=d.randint(0, 1), p=d.randint(1, 3))
    x = d.image(d.extents(kernel, attributes))
    if d.op_type == "MaxPool" and d.opset >= 12 and d.chance(0.2):
        x = (30 * x).astype(np.int8)
    return [x], attributes, d.randint(1, len(d.schema.outputs))


def _unpool(d):
    rank = d.randint(1, 3)
    kernel, x = d.ints(rank, 2, 3), d.image(d.ints(rank, 2, 4))
    attributes = d.some(strides=d.ints(rank, 2, 3), pads=d.ints(rank, 0, 1) + [0] * rank)
    axes = x.shape[2:], attributes.get("strides", [1] * rank), attributes.get("pads", [0] * rank)
    outs = [(n - 1) * s + k - p for n, s, p, k in zip(*axes, kernel, strict=False)]
    given = [np.int64([*x.shape[:2], *np.add(outs, d.ints(rank, 0, 1))])] if d.chance(0.5) else []
    count = math.prod(given[0] if given else [*x.shape[:2], *outs])
    places = d.numbers.choice(count, x.shape, replace=False)
    return [x, places, *given], attributes | {"kernel_shape": kernel}


def _convolution(d, rank):
    """The kernel, the attributes, and the input and output channels of a group."""
    kernel, attributes = _window(d, rank)
    attributes |= d.some(group=d.randint(1, 2), kernel_shape=kernel)
    return kernel, attributes, attributes.get("group", 1), *d.ints(2, 1, 2)


def _conv(d):
    kernel, attributes, groups, ins, outs = _convolution(d, d.randint(1, 3))
    x = d.image(d.extents(kernel, attributes), groups * ins)
    inputs = [x, d.normal(groups * outs, ins, *kernel), d.normal(groups * outs)]
    return inputs[: d.randint(2, 3)], attributes | d.padding(kernel)


def _conv_transpose(d):
    rank = d.randint(1, 3)
    kernel, attributes, groups, ins, outs = _convolution(d, rank)
    sizes, strides = d.ints(rank, 3, 4), attributes.get("strides", [1] * rank)
    attributes |= d.padding(kernel) | d.some(output_padding=[d.randrange(s) for s in strides])
    if d.chance(0.4):
        axes = zip(sizes, strides, kernel, attributes.get("dilations", [1] * rank), strict=True)
        attributes["output_shape"] = [
            (n - 1) * s + (k - 1) * gap + d.randint(-1, s) for n, s, k, gap in axes
        ]
    inputs = [d.image(sizes, groups * ins), d.normal(groups * ins, outs, *kernel)]
    return [*inputs, d.normal(groups * outs)][: d.randint(2, 3)], attributes


def _deform_conv(d):
    kernel, attributes, groups, ins, outs = _convolution(d, 2)
    attributes |= d.some(pads=d.ints(4, 0, 2), offset_group=d.choice([1, ins, groups]))
    x, pads = d.image(d.extents(kernel, attributes), groups * ins), attributes.get("pads", [0] * 4)
    reach = np.subtract(kernel, 1) * attributes.get("dilations", 1) + 1
    sizes = (np.add(pads[:2], pads[2:]) + x.shape[2:] - reach) // attributes.get("strides", 1) + 1
    taps = attributes.get("offset_group", 1) * math.prod(kernel)
    inputs = [x, d.normal(groups * outs, ins, *kernel), d.normal(len(x), 2 * taps, *sizes)]
    inputs += [d.choice([None, d.normal(groups * outs)]), d.normal(len(x), taps, *sizes)]
    return inputs[: d.randint(3, 5)], attributes


def _scales(d, rank, least):
    common = [s for s in (0.3, 0.5, 0.6, 0.7, 0.9, 1, 1.05, 1.2, 1.5, 2, 3) if s >= least]
    return [d.choice([*common, d.uniform(least, 3)]) for _ in range(rank)]


def _upsample(d):
    rank = d.randint(2, 3)
    x = d.image(d.ints(rank, 4, 30 if rank == 2 else 6))
    scales = [1.0, 1.0, *map(float, _scales(d, rank, 1 if d.op_type == "Upsample" else 0.3))]
    attributes = d.some(mode=d.choice(["nearest", "linear", "linear"]))
    if "scales" in d.schema.attributes:
        return [x], attributes | {"scales": np.float32(scales).tolist()}
    return [x, np.float32(scales)], attributes


def _resize(d):
    if d.opset == 10:
        return _upsample(d)
    coordinates = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
    coordinates += ["tf_crop_and_resize"]
    coordinates += ["tf_half_pixel_for_nn"] * (d.opset < 13)
    coordinates += ["half_pixel_symmetric"] * (d.opset >= 19)
    attributes = d.some(
        mode=d.choice(["nearest", "linear", "linear", "cubic", "cubic"]),
        coordinate_transformation_mode=d.choice(coordinates),
        nearest_mode=d.choice(["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]),
        cubic_coeff_a=d.choice([-0.5, -0.75]),
        extrapolation_value=10.0,
    )
    mode = attributes.get("mode", "nearest")
    if mode != "nearest":
        attributes |= d.some(antialias=d.randint(0, 1))
    if mode == "cubic" or attributes.get("antialias"):
        attributes |= d.some(exclude_outside=d.randint(0, 1))
    rank = 2 if mode == "cubic" else d.randint(2, 3)
    sizes = d.ints(rank, 4, 30 if rank == 2 else 6)
    x = d.image(sizes)
    if d.chance(0.5):
        attributes |= d.some(axes=d.choice([range(2, 2 + rank), range(-rank, 0)]))
    lead = 0 if "axes" in attributes else 2
    # Opset 11 has no optional `roi` and `scales`, and takes empty tensors instead.
    roi = omitted = np.float32([]) if d.opset < 13 else None
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        starts, ends = (d.numbers.uniform(low, low + 0.5, rank) for low in (-0.2, 0.7))
        roi = np.float32([*[0] * lead, *starts, *[1] * lead, *ends])
    if d.chance(0.5):
        return [x, roi, np.float32([1] * lead + _scales(d, rank, 0.3))], attributes
    if not lead:
        policy = d.choice(["stretch", "not_larger", "not_smaller"])
        attributes |= d.some(keep_aspect_ratio_policy=policy)
    outs = [d.randint(2 if "axes" in attributes else 1, 2 * n) for n in sizes]
    return [x, roi, omitted, np.int64([*x.shape[:lead], *outs])], attributes


def _grid_sample(d):
    rank = d.randint(2, 3) if d.opset >= 20 else 2
    modes = ["linear", "cubic"] if d.opset >= 20 else ["bilinear", "bicubic"]
    attributes = d.some(
        mode=d.choice(["nearest", *modes[: 4 - rank]]),
        padding_mode=d.choice(["zeros", "border", "reflection"]),
        align_corners=d.randint(0, 1),
    )
    x = d.image(d.ints(rank, 1, 6))
    return [x, d.normal(len(x), *d.ints(rank, 1, 4), rank)], attributes


def _affine_grid(d):
    rank, batch = d.randint(2, 3), d.randint(1, 2)
    size = np.int64([batch, 3, *d.ints(rank, 1, 5)])
    return [d.normal(batch, rank, rank + 1), size], d.some(align_corners=d.randint(0, 1))


def _roi_align(d):
    x, corners = d.image(d.ints(2, 3, 8)), d.numbers.uniform(-2, 6, (4, 2))
    boxes = np.float32(np.hstack([corners, corners + d.numbers.uniform(0, 6, (4, 2))]))
    attributes = d.some(
        coordinate_transformation_mode=d.choice(["half_pixel", "output_half_pixel"]),
        mode=d.choice(["avg", "avg", "max"]),
        output_height=d.randint(1, 3),
        output_width=d.randint(1, 3),
        sampling_ratio=d.randint(0, 3),
        spatial_scale=d.choice([0.5, 1.0, 1.25]),
    )
    return [x, boxes, np.int64(d.ints(4, 0, len(x) - 1))], attributes


_FAMILIES = {
    **dict.fromkeys(("Relu", "LeakyRelu", "Sigmoid", "Tanh", "Swish", "Exp"), _activation),
    **dict.fromkeys(("GlobalMaxPool", "GlobalAveragePool"), _global_pool),
    **dict.fromkeys(("MaxPool", "AveragePool", "LpPool"), _pool),
    "MaxUnpool": _unpool,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "DeformConv": _deform_conv,
    "Upsample": _upsample,
    "Resize": _resize,
    "GridSample": _grid_sample,
    "AffineGrid": _affine_grid,
    "RoiAlign": _roi_align,
}


def versions():
    """Each operator's name with the first opset of each of its versions, from opset 7 on."""
    schemas = onnx.defs.get_all_schemas_with_history()
    ours = (s for s in schemas if s.name in _FAMILIES and not s.domain and not s.deprecated)
    return sorted({(s.name, max(s.since_version, 7)) for s in ours})


def draw(op_type, opset, seed):
    inputs, attributes, *outputs = _FAMILIES[op_type](_Draw(op_type, opset, seed))
    attributes = {k: list(v) if isinstance(v, range) else v for k, v in attributes.items()}
    return Node(op_type, inputs, attributes, opset, *outputs)
