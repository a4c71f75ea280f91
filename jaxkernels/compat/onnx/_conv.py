"""Conv, ConvTranspose and DeformConv, at JAX's default precision."""

import math
from collections.abc import Sequence

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Int
from jaxkernels._src.ops.conv import api as core
from jaxkernels._src.ops.deform_conv.api import deform_conv2d, deform_conv3d
from jaxkernels.compat import _engines
from jaxkernels.compat.onnx import _attributes
from jaxkernels.compat.onnx._attributes import FORMAT


def conv(
    X: Array,
    W: Array,
    B: Array | None = None,
    *,
    auto_pad: object = "NOTSET",
    dilations: object = None,
    group: Int = 1,
    kernel_shape: object = None,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    rank = len(_kernel(X, W, kernel_shape))
    options = _attributes.sliding(rank, auto_pad, dilations, pads, strides)
    function = (core.conv1d, core.conv2d, core.conv3d)[rank - 1]
    return function(X, W, B, groups=group, data_format=FORMAT, **options)


def conv_transpose(
    X: Array,
    W: Array,
    B: Array | None = None,
    *,
    auto_pad: object = "NOTSET",
    dilations: object = None,
    group: Int = 1,
    kernel_shape: object = None,
    output_padding: object = None,
    output_shape: object = None,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    kernel = _kernel(X, W, kernel_shape)
    rank, sizes = len(kernel), X.shape[2:]
    options = _attributes.sliding(rank, auto_pad, dilations, pads, strides)
    padding, steps = options["padding"], options["stride"]
    extra = _attributes.per_axis("output_padding", output_padding, rank, 0)
    outs: Sequence[int] | None = None
    if output_shape is not None:
        outs = arguments.integers("output_shape", output_shape, rank)
    elif padding in ("SAME", "SAME_LOWER"):
        outs = [size * step for size, step in zip(sizes, steps, strict=True)]
    if outs is None:
        pairs = _attributes.pairs(pads, rank)
    else:
        spans = _engines.spans(kernel, options["dilation"])
        axes = zip(sizes, steps, spans, extra, outs, strict=True)
        totals = [(size - 1) * step + span + more - out for size, step, span, more, out in axes]
        # An `output_shape` larger than the full result extends it at the end only.
        lows = [(max(total, 0) + (padding != "SAME")) // 2 for total in totals]
        pairs = [(low, total - low) for low, total in zip(lows, totals, strict=True)]
    options["padding"] = [(low, high - e) for (low, high), e in zip(pairs, extra, strict=True)]
    function = (core.conv_transpose1d, core.conv_transpose2d, core.conv_transpose3d)[rank - 1]
    with arguments.known_as(padding="padding (from pads, output_padding and output_shape)"):
        return function(X, W, B, groups=group, data_format=FORMAT, **options)


def deform_conv(
    X: Array,
    W: Array,
    offset: Array,
    B: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: object = None,
    group: Int = 1,
    kernel_shape: object = None,
    offset_group: object = 1,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    kernel = _kernel(X, W, kernel_shape)
    rank = len(kernel)
    if rank == 1:
        raise ValueError(f"X has shape {X.shape}, but DeformConv needs 2 or 3 spatial axes")
    arguments.array_type("offset", offset)
    channels = arguments.integer("offset_group", offset_group) * math.prod(kernel) * rank
    if offset.shape[1:2] != (channels,):
        raise ValueError(
            f"offset has shape {offset.shape}, but must have {channels} channels for "
            f"{offset_group=} and a kernel of {kernel}"
        )
    return (deform_conv2d if rank == 2 else deform_conv3d)(
        X,
        offset,
        W,
        B,
        mask=mask,
        groups=group,
        data_format=FORMAT,
        **_attributes.sliding(rank, "NOTSET", dilations, pads, strides),
    )


def _kernel(X: Array, W: Array, kernel_shape: object) -> tuple[int, ...]:
    rank = len(_attributes.extents(X))
    arguments.array_type("W", W)
    if W.ndim != X.ndim:
        raise ValueError(f"W has shape {W.shape}, but must have {X.ndim} axes, as X has")
    kernel = tuple(W.shape[2:])
    if (
        kernel_shape is not None
        and arguments.integers("kernel_shape", kernel_shape, rank) != kernel
    ):
        raise ValueError(f"{kernel_shape=} must be the last extents of W, which are {kernel}")
    return kernel
