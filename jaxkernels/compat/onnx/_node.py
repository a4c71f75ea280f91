"""Checks a node against its operator's signature, and runs it.

An operator's positional parameters are its inputs, and its keyword-only ones its attributes. One
with several outputs returns a function for each, so that only those asked for are computed.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Int
from jaxkernels.compat.onnx import _versions

# What ONNX calls our operators' arguments. `x` is each operator's first input.
_NAMES = {
    "weight": "W",
    "bias": "B",
    "boxes": "rois",
    "indices": "I",
    "window": "kernel_shape",
    "stride": "strides",
    "padding": "pads",
    "dilation": "dilations",
    "groups": "group",
}


def run_node(
    op_type: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    num_outputs: Int = 1,
    opset: Int,
) -> tuple[jax.Array, ...]:
    """Runs a single ONNX node whose operator this library has. It is not a graph runner.

    The operators are Conv, ConvTranspose, DeformConv, MaxPool, AveragePool, LpPool, GlobalMaxPool,
    GlobalAveragePool, MaxUnpool, Resize, Upsample, GridSample, AffineGrid, RoiAlign, Relu,
    LeakyRelu, Sigmoid, Tanh, Swish and Exp. Any other, such as Gemm, raises `ValueError`, as does
    an attribute or an attribute's value that the opset does not have.

    Args:
      op_type: the operator's name, such as `"Resize"`.
      inputs: arrays in ONNX's order, with `None` for an omitted one. Those that decide a shape
        (`roi`, `scales`, `sizes`, `size` and `output_shape`) cannot be traced. Under
        `jax.export`, a list of sizes may repeat the input's symbolic batch size.
      attributes: by name, as `onnx.helper.get_attribute_value` returns them.
      num_outputs: 2 to get `MaxPool`'s indices too.
      opset: the version of the default domain in the model's `opset_import`, from 7 to 29. It is
        required, since an older `RoiAlign` looks the same as a new one, but samples half a pixel
        away.

    Returns:
      A tuple of `num_outputs` arrays.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([[[0.0, 10.0]]])
      >>> (y,) = jk.compat.onnx.run_node("Resize", [x, [1, 1, 2]], {"mode": "linear"}, opset=10)
      >>> y.tolist()
      [[[0.0, 5.0, 10.0, 10.0]]]
    """
    if not isinstance(op_type, str) or op_type not in _versions.OPERATORS:
        raise ValueError(
            f"op_type must be one of {', '.join(_versions.OPERATORS)}; got {op_type!r}. "
            "run_node runs these operators alone, not whole graphs"
        )
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list or tuple of arrays, got {type(inputs).__name__}")
    if not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must map names to values, got {type(attributes).__name__}")
    version = _versions.parse_opset(opset)
    operator = _versions.operator(op_type, version)
    signature = inspect.signature(operator)
    _check_signature(op_type, version, signature, inputs, attributes)
    count = arguments.integer("num_outputs", num_outputs)
    if count > (most := _versions.most_outputs(op_type, version)):
        raise ValueError(
            f"num_outputs must be at most {most} for {op_type} at opset {version}, got {count}"
        )
    with arguments.known_as(x=next(iter(signature.parameters)), **_NAMES):
        outputs = operator(*map(arguments.unwrapped, inputs), **attributes)
        if isinstance(outputs, tuple):
            return tuple(compute() for compute in outputs[:count])
        return (outputs,)


def _check_signature(
    op_type: str,
    opset: int,
    signature: inspect.Signature,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
) -> None:
    parameters = signature.parameters.values()
    places = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    known = [
        p.name
        for p in parameters
        if p.kind is p.KEYWORD_ONLY and not _versions.is_added_later(op_type, p.name, opset)
    ]
    for name, value in attributes.items():
        if name not in known:
            raise ValueError(
                f"{op_type} has no attribute {name!r} at opset {opset}; it has {known or 'none'}"
            )
        _versions.check_value(op_type, name, value, opset)
    if len(inputs) > len(places):
        raise ValueError(
            f"inputs has {len(inputs)} entries, but {op_type} takes {places} at opset {opset}"
        )
    given = {**dict(zip(places, inputs, strict=False)), **attributes}
    for p in parameters:
        if p.default is p.empty and given.get(p.name) is None:
            kind = "attribute" if p.name in known else "input"
            raise ValueError(f"{op_type} needs the {kind} {p.name} at opset {opset}")
