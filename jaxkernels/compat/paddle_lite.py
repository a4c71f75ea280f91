"""Paddle-Lite's operators, with its attribute names, defaults and quirks. Arrays are NCHW."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Bool, Float, Int, Ints
from jaxkernels._src.ops.activation import api as activations
from jaxkernels._src.ops.activation import spec as activation_spec
from jaxkernels._src.ops.deform_conv import api as deform_conv
from jaxkernels._src.ops.pool import api as pool
from jaxkernels._src.taps import filters
from jaxkernels._src.taps.table import Taps
from jaxkernels.compat import _engines, _resizing

__all__ = ["activation", "bilinear_interp", "deformable_conv", "nearest_interp", "pool2d"]

_NCHW: arguments.DataFormat = "channels_first"
_FUSED_ACT_TYPES = {0: "none", 1: "relu", 2: "relu6", 4: "leaky_relu"}
_ACT_TYPES = {1: "relu", 2: "relu6", 4: "leaky_relu", 5: "sigmoid", 6: "tanh", 7: "swish", 8: "exp"}


@arguments.unwrapping
@arguments.known_as(weight="filter", stride="strides", padding="paddings", dilation="dilations")
def deformable_conv(
    x: Array,
    offset: Array,
    mask: Array | None,
    filter: Array,
    bias: Array | None = None,
    *,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    dilations: Ints = (1, 1),
    groups: Int = 1,
    deformable_groups: Int = 1,
    modulated: Bool = True,
    act_type: Int = 0,
    leaky_relu_alpha: Float = 1.0,
) -> jax.Array:
    """Deformable convolution, sampling as Paddle-Lite's ARM kernel and `deform_conv2d` do.

    An axis of `n` pixels with `pads` in all gives `(n + pads - span) / stride + 1` outputs, where
    `span` is the size of the dilated kernel and the division rounds toward zero.

    Args:
      x: `(N, in, H, W)`.
      offset: `(N, deformable_groups * kh * kw * 2, out_h, out_w)`, with `dy` before `dx`.
      mask: `(N, deformable_groups * kh * kw, out_h, out_w)`. It is ignored, and may be `None`,
        when `modulated` is false.
      filter: `(out, in/groups, kh, kw)`, of `x`'s dtype.
      bias: `(out,)`.
      strides: for height and width.
      paddings: `(height, width)` or `(top, bottom, left, right)`.
      dilations: the distance between the kernel's taps, for height and width.
      groups: the number of channel groups with their own filters.
      deformable_groups: the number of channel groups with their own offsets and masks.
      modulated: multiply each sample by `mask` (DCN v2).
      act_type: 0 none, 1 relu, 2 relu6 or 4 leaky relu, as in `activation`, after the bias.
      leaky_relu_alpha: the slope of leaky relu.

    Returns:
      `(N, out, out_h, out_w)`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import paddle_lite
      >>> x = jnp.array([[[[10.0, 20.0, 40.0]]]])
      >>> offset = jnp.zeros((1, 2, 1, 3)).at[:, 1].set(0.5)  # Half a pixel to the right.
      >>> paddle_lite.deformable_conv(x, offset, None, jnp.ones((1, 1, 1, 1)), modulated=False)
      Array([[[[15., 30., 20.]]]], dtype=float32)
    """
    dtype = arguments.array_type("x", x)
    sizes, channels = arguments.image_shape("x", x, 2, channels_first=True)
    steps = arguments.integers("strides", strides, 2)
    gaps = arguments.integers("dilations", dilations, 2)
    groups = arguments.integer("groups", groups)
    offset_groups = arguments.integer("deformable_groups", deformable_groups)
    act = _act_name(act_type, _FUSED_ACT_TYPES)
    slope = arguments.scalar("leaky_relu_alpha", leaky_relu_alpha)
    kernel = _engines.kernel_extents(
        x, filter, bias, groups, weight_name="filter", groups_name="groups"
    )
    if arguments.array_type("filter", filter) != dtype:
        raise TypeError(f"filter has type {filter.dtype}, but must have x's type, {dtype}")
    if channels % offset_groups:
        raise ValueError(f"deformable_groups={offset_groups} must divide x's {channels} channels")
    options = f"filter's kernel {kernel}, {paddings=}, {strides=} and {dilations=}"
    outs, padding = _engines.explicit_padding(
        sizes, _engines.spans(kernel, gaps), steps, _padding_pairs(paddings), options
    )

    def check_field(name: str, field: Array, per_tap: int) -> None:
        arguments.array_type(name, field)
        shape = (x.shape[0], offset_groups * math.prod(kernel) * per_tap, *outs)
        if field.shape != shape:
            raise ValueError(
                f"{name} has shape {field.shape}, but must be {shape}: x's batch size, {per_tap} "
                f"for each tap of the {kernel} kernel in each of deformable_groups="
                f"{offset_groups}, and the output's extents"
            )

    check_field("offset", offset, 2)
    if not arguments.flag("modulated", modulated):
        mask = None
    elif mask is None:
        raise ValueError("mask is None, but modulated=True needs one; DCN v1 is modulated=False")
    else:
        check_field("mask", mask, 1)
    y = deform_conv.deform_conv2d(
        x,
        offset,
        filter,
        bias,
        mask=mask,
        stride=steps,
        padding=padding,
        dilation=gaps,
        groups=groups,
        activation="leaky_relu" if act == "leaky_relu" else None,
        negative_slope=slope,
        precision=jax.lax.Precision.HIGHEST,
        data_format=_NCHW,
    )
    # A fused relu would keep NaN, which Paddle-Lite turns into 0. Clipping later changes no bit.
    return activation(y, act_type) if act in ("relu", "relu6") else y


@arguments.unwrapping
@arguments.known_as(window="ksize", size="ksize", stride="strides", padding="paddings")
def pool2d(
    x: Array,
    *,
    pooling_type: Literal["max", "avg"],
    ksize: Ints,
    strides: Ints = (1, 1),
    paddings: Ints = (0, 0),
    global_pooling: Bool = False,
    exclusive: Bool = True,
    ceil_mode: Bool = False,
    adaptive: Bool = False,
) -> jax.Array:
    """Max or average pooling.

    An axis of `n` pixels with `pads` in all gives `(n + pads - ksize) / stride + 1` outputs. The
    division rounds toward zero, so a window larger than the input can still give one output.
    Windows are clipped to the image, and an empty one gives 0. A maximum propagates NaN.

    Args:
      x: `(N, C, H, W)`.
      pooling_type: `"max"` or `"avg"`.
      ksize: the window's height and width; with `adaptive`, the output's.
      strides: for height and width.
      paddings: `(height, width)` or `(top, bottom, left, right)`.
      global_pooling: pool each whole image to 1x1, whatever the other options say.
      exclusive: divide an average by the number of pixels in the window, without the padding.
      ceil_mode: add `stride - 1` to the numerator above. Unlike in PyTorch, no window is dropped.
      adaptive: use the windows of `adaptive_avg_pool`, and ignore `strides` and `paddings`.

    Returns:
      `(N, C, out_h, out_w)`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import paddle_lite
      >>> x = jnp.array([[[[1.0, 2.0, 3.0]]]])
      >>> paddle_lite.pool2d(x, pooling_type="avg", ksize=(1, 2), strides=2, paddings=(0, 1))
      Array([[[[1. , 2.5]]]], dtype=float32)
    """
    is_max = arguments.choice("pooling_type", pooling_type, ("max", "avg")) == "max"
    arguments.array_type("x", x, integers=is_max)
    sizes, _ = arguments.image_shape("x", x, 2, channels_first=True)
    divisor: Literal["valid", "window"]
    divisor = "valid" if arguments.flag("exclusive", exclusive) else "window"
    round_up = arguments.flag("ceil_mode", ceil_mode)
    adaptive = arguments.flag("adaptive", adaptive)
    if arguments.flag("global_pooling", global_pooling):
        whole = pool.global_max_pool if is_max else pool.global_avg_pool
        return whole(x, rank=2, data_format=_NCHW)
    window = arguments.integers("ksize", ksize, 2)
    if adaptive:
        adapt = pool.adaptive_max_pool if is_max else pool.adaptive_avg_pool
        return adapt(x, window, data_format=_NCHW)
    steps = arguments.integers("strides", strides, 2)
    pairs = [
        (low, high + (step - 1 if round_up else 0))
        for (low, high), step in zip(_padding_pairs(paddings), steps, strict=True)
    ]
    options = f"{ksize=}, {paddings=} and {strides=}"
    _, padding = _engines.explicit_padding(sizes, window, steps, pairs, options)
    if is_max:
        return pool.max_pool(x, window, stride=steps, padding=padding, data_format=_NCHW)
    return pool.avg_pool(
        x, window, stride=steps, padding=padding, divisor=divisor, data_format=_NCHW
    )


@arguments.unwrapping
def bilinear_interp(
    x: Array,
    *,
    out_h: Int = -1,
    out_w: Int = -1,
    scale: Float = 0.0,
    out_size: Ints | None = None,
    align_corners: Bool = True,
    align_mode: Int = 1,
) -> jax.Array:
    """Bilinear resizing, with Paddle-Lite's float32 coordinates.

    For `n` inputs and `o` outputs, the ratio `r` is `(n - 1) / (o - 1)` with `align_corners`, else
    `n / o`; it is 0 when `o` is 1, and never comes from `scale`.

    Args:
      x: `(N, C, H, W)`.
      out_h: the output's height, unless `scale` or `out_size` gives it.
      out_w: the output's width, likewise.
      scale: if positive, an extent `n` becomes `int(n * scale)`, with the product in float32.
      out_size: the output's height and width, which override the others. It cannot be traced.
      align_corners: map the first and last pixels onto each other. This overrides `align_mode`.
      align_mode: output `i` reads `max(r * (i + 0.5) - 0.5, 0)` in mode 0, and `r * i` in mode 1.

    Returns:
      `(N, C, out_h, out_w)`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import paddle_lite
      >>> paddle_lite.bilinear_interp(jnp.array([[[[0.0, 8.0]]]]), out_h=1, out_w=5)
      Array([[[[0., 2., 4., 6., 8.]]]], dtype=float32)
    """
    arguments.array_type("x", x)
    outs = _output_size(x, out_h, out_w, scale, out_size)
    aligned, mode = arguments.flag("align_corners", align_corners), _align_mode(align_mode)
    return _bilinear_interp(_Resize(outs, aligned, half_pixel=mode == 0 and not aligned), x)


@arguments.unwrapping
def nearest_interp(
    x: Array,
    *,
    out_h: Int = -1,
    out_w: Int = -1,
    scale: Float = 0.0,
    out_size: Ints | None = None,
    align_corners: Bool = True,
    align_mode: Int = 1,
) -> jax.Array:
    """Nearest-neighbour resizing, with the ratio `r` of `bilinear_interp`.

    Output `i` reads pixel `int(r * i)`, or `int(r * i + 0.5)` with `align_corners`. The product is
    float32, so it sometimes picks another pixel than exact arithmetic would.

    Args:
      x: `(N, C, H, W)`, of floats or integers.
      out_h: the output's height, unless `scale` or `out_size` gives it.
      out_w: the output's width, likewise.
      scale: as in `bilinear_interp`.
      out_size: as in `bilinear_interp`.
      align_corners: map the first and last pixels onto each other.
      align_mode: 0 or 1. It has no effect.

    Returns:
      `(N, C, out_h, out_w)`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import paddle_lite
      >>> paddle_lite.nearest_interp(jnp.array([[[[0, 1, 2]]]]), out_h=1, out_w=5)
      Array([[[[0, 1, 1, 2, 2]]]], dtype=int32)
    """
    arguments.array_type("x", x, integers=True)
    outs = _output_size(x, out_h, out_w, scale, out_size)
    _align_mode(align_mode)
    return _nearest_interp(_Resize(outs, arguments.flag("align_corners", align_corners)), x)


@arguments.unwrapping
def activation(
    x: Array | float,
    act_type: Int,
    *,
    threshold: Float = 6.0,
    scale: Float = 1.0,
) -> jax.Array:
    """An activation, by its number in Paddle-Lite. Relu and relu6 turn NaN into 0.

    Args:
      x: a float array of any shape, such as an image from `jaxkernels.layout.to_image2d`.
      act_type: 1 relu, 2 relu6, 4 leaky relu, 5 sigmoid, 6 tanh, 7 swish or 8 exp.
      threshold: where relu6 clips. It may be traced.
      scale: the slope of leaky relu, and the factor in swish's `x * sigmoid(scale * x)`. It may be
        traced.

    Returns:
      An array of `x`'s shape and dtype, computed in float32 or wider and rounded once.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import paddle_lite
      >>> paddle_lite.activation(jnp.array([-1.0, 3.0, 9.0, jnp.nan]), 2)
      Array([0., 3., 6., 0.], dtype=float32)
    """
    return _activation(
        _act_name(act_type, _ACT_TYPES),
        activation_spec.parse(x),
        arguments.scalar("threshold", threshold),
        arguments.scalar("scale", scale),
    )


def _act_name(act_type: object, names: dict[int, str]) -> str:
    number = arguments.static("act_type", act_type)
    if arguments.is_int(number) and number in names:
        return names[number]
    error = ValueError if arguments.is_int(number) else TypeError
    known = ", ".join(f"{key} ({name})" for key, name in names.items())
    raise error(f"act_type must be one of {known}; got {act_type!r}")


def _activate(name: str, x: jax.Array, threshold: jax.Array, scale: jax.Array) -> jax.Array:
    if name == "leaky_relu":
        return activations.leaky_relu(x, negative_slope=scale)
    if name == "swish":
        return activations.swish(x, beta=scale)
    if name in ("relu", "relu6"):
        x = jnp.where(jnp.isnan(x), 0, x)
        return activations.relu(x) if name == "relu" else activations.relu6(x, threshold=threshold)
    plain = {"sigmoid": activations.sigmoid, "tanh": activations.tanh, "exp": activations.exp}
    return plain[name](x)


_activation = dispatch.operator("activation", _activate)


def _padding_pairs(paddings: object) -> _engines.Pairs:
    items = arguments.static("paddings", paddings)
    count = len(items) if isinstance(items, list) else 2
    if count not in (2, 4):
        raise ValueError(
            f"paddings must be (height, width) or (top, bottom, left, right), got {paddings!r}"
        )
    pads = arguments.integers("paddings", paddings, count, minimum=0)
    return [(pad, pad) for pad in pads] if count == 2 else [(pads[0], pads[1]), (pads[2], pads[3])]


def _align_mode(align_mode: object) -> int:
    mode = arguments.integer("align_mode", align_mode, minimum=None)
    if mode not in (0, 1):
        raise ValueError(f"align_mode must be 0 or 1, got {mode}")
    return mode


def _output_size(
    x: Array, out_h: object, out_w: object, scale: object, out_size: object
) -> tuple[int, ...]:
    sizes, channels = arguments.image_shape("x", x, 2, channels_first=True)
    height = arguments.integer("out_h", out_h, minimum=None)
    width = arguments.integer("out_w", out_w, minimum=None)
    factor = arguments.real("scale", scale)
    if out_size is not None:
        outs = arguments.integers("out_size", out_size, 2)
    elif factor > 0:
        # The cap keeps the product finite; the size check below refuses it all the same.
        factor = min(factor, arguments.MAX_IMAGE_ELEMENTS)
        outs = tuple(int(np.float32(size) * np.float32(factor)) for size in sizes)
        if min(outs) < 1:
            raise ValueError(
                f"the output would be empty: {scale=} shrinks x's spatial extents {sizes} to {outs}"
            )
    elif min(height, width) > 0:
        outs = (height, width)
    else:
        raise ValueError(
            "no usable output size: give out_size, a positive scale, or positive out_h and out_w; "
            f"got {out_size=}, {scale=}, {out_h=}, {out_w=}"
        )
    cause = f"{out_size=}, {scale=}, {out_h=} and {out_w=}"
    arguments.check_image_size(f"the output of {cause}", outs, channels)
    for size, out in zip(sizes, outs, strict=True):
        arguments.check_table(f"x with {cause}", size, out, 2)
    return outs


@dataclasses.dataclass(frozen=True)
class _Resize:
    outs: tuple[int, ...]
    align_corners: bool
    half_pixel: bool = False


def _taps(bilinear: bool, spec: _Resize, size: int, out: int) -> Taps:
    # As in the C source, the ratio and the coordinate are floats, and the constant 0.5 a double.
    ends = int(spec.align_corners)
    ratio = float(np.float32(size - ends) / np.float32(out - ends)) if out > 1 else 0.0
    shift = 0.5 if spec.half_pixel else 0.0
    source = np.maximum(ratio * (np.arange(out) + shift) - shift, 0).astype(np.float32)
    if bilinear:
        return filters.centred(size, source, filters.LINEAR)
    return filters.nearest(size, np.floor(source.astype(np.float64) + 0.5 * ends))


def _resize(bilinear: bool, spec: _Resize, x: jax.Array) -> jax.Array:
    if spec.outs == x.shape[2:]:
        return x
    axes = enumerate(spec.outs, start=2)
    tables = {axis: _taps(bilinear, spec, x.shape[axis], out) for axis, out in axes}
    return _resizing.apply("bilinear_interp" if bilinear else "nearest_interp", x, tables)


_bilinear_interp = dispatch.operator("bilinear_interp", functools.partial(_resize, True))
_nearest_interp = dispatch.operator("nearest_interp", functools.partial(_resize, False))
