"""For each operator and opset: the function that runs it, and the attributes that exist.

A version that only added element types has no entry, since every opset accepts the newest types.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

from jaxkernels._src import arguments
from jaxkernels.compat.onnx import _activation, _conv, _pool, _resize, _sampling

Operator: TypeAlias = Callable[..., Any]

OPSETS = range(7, 30)

# Each function applies from its opset until the next one's.
OPERATORS: dict[str, dict[int, Operator]] = {
    "AffineGrid": {20: _sampling.affine_grid},
    "AveragePool": {7: _pool.average_pool},
    "Conv": {7: _conv.conv},
    "ConvTranspose": {7: _conv.conv_transpose},
    "DeformConv": {19: _conv.deform_conv},
    "Exp": {7: _activation.exp},
    "GlobalAveragePool": {7: _pool.global_average_pool},
    "GlobalMaxPool": {7: _pool.global_max_pool},
    "GridSample": {16: _sampling.grid_sample_16, 20: _sampling.grid_sample},
    "LeakyRelu": {7: _activation.leaky_relu},
    "LpPool": {7: _pool.lp_pool},
    "MaxPool": {7: _pool.max_pool},
    "MaxUnpool": {9: _pool.max_unpool},
    "Relu": {7: _activation.relu},
    "Resize": {10: _resize.resize_10, 11: _resize.resize},
    "RoiAlign": {10: _sampling.roi_align_10, 16: _sampling.roi_align},
    "Sigmoid": {7: _activation.sigmoid},
    "Swish": {24: _activation.swish},
    "Tanh": {7: _activation.tanh},
    "Upsample": {7: _resize.upsample_7, 9: _resize.upsample},
}
# Attributes that came later, with a default that keeps the earlier meaning.
_ADDED = {
    "AveragePool": {"ceil_mode": 10, "dilations": 19},
    "LpPool": {"ceil_mode": 18, "dilations": 18},
    "MaxPool": {"storage_order": 8, "ceil_mode": 10, "dilations": 10},
    "Resize": {"antialias": 18, "axes": 18, "keep_aspect_ratio_policy": 18},
}
# Values of an attribute that only some opsets have.
_VALUES = {
    ("GridSample", "mode"): {
        **dict.fromkeys(("bilinear", "bicubic"), range(16, 20)),
        **dict.fromkeys(("linear", "cubic"), range(20, OPSETS.stop)),
    },
    ("Resize", "mode"): {"cubic": range(11, OPSETS.stop)},
    ("Resize", "coordinate_transformation_mode"): {
        "tf_half_pixel_for_nn": range(11, 13),
        "half_pixel_symmetric": range(19, OPSETS.stop),
    },
}


def parse_opset(opset: object) -> int:
    number = arguments.integer("opset", opset, minimum=None)
    if number not in OPSETS:
        raise ValueError(f"opset must be from {OPSETS[0]} to {OPSETS[-1]}, got {number}")
    return number


def operator(op_type: str, opset: int) -> Operator:
    versions = OPERATORS[op_type]
    if opset < min(versions):
        raise ValueError(f"{op_type} exists from opset {min(versions)} on, but got {opset=}")
    return versions[max(since for since in versions if since <= opset)]


def is_added_later(op_type: str, attribute: str, opset: int) -> bool:
    return _ADDED.get(op_type, {}).get(attribute, opset) > opset


def check_value(op_type: str, attribute: str, value: object, opset: int) -> None:
    """Refuses a value from another opset. The operator itself refuses those that none has."""
    if (values := _VALUES.get((op_type, attribute))) is None:
        return
    name = str(arguments.static(attribute, value)).lower()
    if opset not in (opsets := values.get(name, OPSETS)):
        raise ValueError(
            f"{op_type} has {attribute}={name!r} at opsets {opsets[0]} to {opsets[-1]}, but not at "
            f"{opset}; pass the model's own as opset"
        )


def most_outputs(op_type: str, opset: int) -> int:
    return 2 if op_type == "MaxPool" and opset >= 8 else 1
