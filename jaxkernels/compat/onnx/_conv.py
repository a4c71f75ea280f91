"""Conv, ConvTranspose and DeformConv, at JAX's default precision."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array
from jaxkernels._src.conv import api as core
from jaxkernels._src.conv import transposed_api as transposed
from jaxkernels._src.deform_conv.api import deform_conv2d, deform_conv3d
from jaxkernels.compat import _engines
from jaxkernels.compat.onnx import _attributes


def conv(
    X: Array,
    W: Array,
    B: Array | None = None,
    *,
    auto_pad: object = "NOTSET",
    dilations: object = None,
    group: object = 1,
    kernel_shape: object = None,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    rank = len(_kernel(X, W, kernel_shape))
    options = _attributes.sliding(rank, auto_pad, dilations, pads, strides)
    return _run(core.conv2d, core.conv3d, X, W, B, group, options)


def conv_transpose(
    X: Array,
    W: Array,
    B: Array | None = None,
    *,
    auto_pad: object = "NOTSET",
    dilations: object = None,
    group: object = 1,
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
        lows = [(total + (padding != "SAME")) // 2 for total in totals]
        pairs = [(low, total - low) for low, total in zip(lows, totals, strict=True)]
    options["padding"] = [(low, high - e) for (low, high), e in zip(pairs, extra, strict=True)]
    return _run(transposed.conv_transpose2d, transposed.conv_transpose3d, X, W, B, group, options)


def deform_conv(
    X: Array,
    W: Array,
    offset: Array,
    B: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: object = None,
    group: object = 1,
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
        groups=arguments.integer("group", group),
        data_format=_attributes.FORMAT,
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


def _run(
    image: Callable[..., jax.Array],
    volume: Callable[..., jax.Array],
    X: Array,
    W: Array,
    B: Array | None,
    group: object,
    options: dict[str, Any],
) -> jax.Array:
    if X.ndim == 3:
        # A signal is an image of one row.
        row = {"stride": 1, "dilation": 1, "padding": (0, 0)}
        options = {k: v if isinstance(v, str) else (row[k], *v) for k, v in options.items()}
        try:
            return _run(image, volume, X[:, :, None], W[:, :, None], B, group, options)[:, :, 0]
        except ValueError as error:
            error.add_note(f"X {X.shape} and W {W.shape} are run as images of one row.")
            raise
    groups = arguments.integer("group", group)
    function = image if X.ndim == 4 else volume
    return function(X, W, B, groups=groups, data_format=_attributes.FORMAT, **options)
