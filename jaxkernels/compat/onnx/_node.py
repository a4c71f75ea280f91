"""Checks a node against its operator's signature, and runs it.

An operator's positional parameters are its inputs, and its keyword-only ones its attributes. One
with several outputs returns a function for each, so that only those asked for are computed.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxkernels._src import arguments
from jaxkernels.compat import _names
from jaxkernels.compat.onnx import _activation, _conv, _pool, _resize, _sampling

_OPERATORS: dict[str, Callable[..., Any]] = {
    "AffineGrid": _sampling.affine_grid,
    "AveragePool": _pool.average_pool,
    "Conv": _conv.conv,
    "ConvTranspose": _conv.conv_transpose,
    "DeformConv": _conv.deform_conv,
    "Exp": _activation.exp,
    "GlobalAveragePool": _pool.global_average_pool,
    "GlobalMaxPool": _pool.global_max_pool,
    "GridSample": _sampling.grid_sample,
    "LeakyRelu": _activation.leaky_relu,
    "LpPool": _pool.lp_pool,
    "MaxPool": _pool.max_pool,
    "MaxUnpool": _pool.max_unpool,
    "Relu": _activation.relu,
    "Resize": _resize.resize,
    "RoiAlign": _sampling.roi_align,
    "Sigmoid": _activation.sigmoid,
    "Swish": _activation.swish,
    "Tanh": _activation.tanh,
}
# The inputs and attributes that each of the core's arguments can come from.
_SOURCES = {
    "x": ("X", "input"),
    "weight": ("W",),
    "bias": ("B",),
    "boxes": ("rois",),
    "indices": ("I",),
    "window": ("kernel_shape",),
    "stride": ("strides",),
    "padding": ("pads", "output_shape", "output_padding"),
    "dilation": ("dilations",),
    "groups": ("group",),
    "size": ("output_height", "output_width", "output_shape"),
}


def run_node(
    op_type: str,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    *,
    num_outputs: arguments.Int = 1,
) -> tuple[jax.Array, ...]:
    """Runs one ONNX node. An unknown operator, attribute or attribute value is refused by name.

    Args:
      op_type: the operator's name, such as `"Resize"`.
      inputs: arrays in ONNX's order, with `None` for an omitted one. Those that decide a shape
        (`roi`, `scales`, `sizes`, `size` and `output_shape`) cannot be traced.
      attributes: by name, as `onnx.helper.get_attribute_value` returns them.
      num_outputs: 2 to get `MaxPool`'s indices too.

    Returns:
      A tuple of `num_outputs` arrays.
    """
    if not isinstance(op_type, str) or op_type not in _OPERATORS:
        raise ValueError(f"op_type must be one of {', '.join(_OPERATORS)}; got {op_type!r}")
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list or tuple of arrays, got {type(inputs).__name__}")
    if not isinstance(attributes, Mapping):
        raise TypeError(f"attributes must map names to values, got {type(attributes).__name__}")
    operator = _OPERATORS[op_type]
    signature = inspect.signature(operator)
    _check_signature(op_type, signature, inputs, attributes)
    count, most = arguments.integer("num_outputs", num_outputs), 2 if op_type == "MaxPool" else 1
    if count > most:
        raise ValueError(f"num_outputs must be at most {most} for {op_type}, got {count}")
    names = {
        core: " or ".join(own)
        for core, sources in _SOURCES.items()
        if (own := [name for name in sources if name in signature.parameters])
    }
    with _names.known_as(**names):
        outputs = operator(*inputs, **attributes)
        return (outputs,) if most == 1 else tuple(compute() for compute in outputs[:count])


def _check_signature(
    op_type: str, signature: inspect.Signature, inputs: Sequence[Any], attributes: Mapping[str, Any]
) -> None:
    parameters = signature.parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    places = [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY]
    for name in attributes:
        if name not in known:
            raise ValueError(f"{op_type} has no attribute {name!r}; it has {known or 'none'}")
    if len(inputs) > len(places):
        raise ValueError(f"inputs has {len(inputs)} entries, but {op_type} takes {places}")
    given = {**dict(zip(places, inputs, strict=False)), **attributes}
    for p in parameters:
        if p.default is p.empty and given.get(p.name) is None:
            kind = "attribute" if p.name in known else "input"
            raise ValueError(f"{op_type} needs the {kind} {p.name}")
