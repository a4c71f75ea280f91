"""MNN's 3-D convolution, with its attribute names and its padding rules."""

from __future__ import annotations

from typing import Literal

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.ops.conv import api as conv
from jaxkernels.compat import _engines

__all__ = ["conv3d"]


@arguments.unwrapping
@arguments.known_as(stride="strides", padding="pads", dilation="dilates", groups="group")
def conv3d(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    pad_mode: Literal["CAFFE", "VALID", "SAME"] = "CAFFE",
    pads: Ints = (0, 0, 0),
    strides: Ints = (1, 1, 1),
    dilates: Ints = (1, 1, 1),
    group: Int = 1,
    relu: Bool = False,
    relu6: Bool = False,
) -> jax.Array:
    """MNN's `Convolution3D`.

    A float16 or bfloat16 `x` selects reduced precision: `weight` and `bias` are rounded to that
    dtype, the sums are float32, and the result is rounded once.

    Args:
      x: `(N, in, D, H, W)`. `jaxkernels.layout.from_nc4hw4` unpacks MNN's own layout.
      weight: `(out, in/group, kd, kh, kw)`; cast to `x`'s dtype.
      bias: `(out,)`.
      pad_mode: `"CAFFE"` pads both sides by `pads`, and `"VALID"` pads nothing. For `n` pixels,
        both give `(n + 2 * pad - span) / stride + 1` outputs, where `span` is the size of the
        dilated kernel and the division rounds toward zero. `"SAME"` gives `ceil(n / stride)`, and
        puts half of the padding that this needs in front; if it is negative, it crops.
      pads: for depth, height and width. Only `"CAFFE"` uses them.
      strides: for depth, height and width.
      dilates: the distance between the kernel's taps, on each axis.
      group: the number of independent channel groups.
      relu: clip the result below at 0.
      relu6: clip the result to `[0, 6]`, whatever `relu` says.

    Returns:
      `(N, out, D_out, H_out, W_out)`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import mnn
      >>> mnn.conv3d(jnp.ones((1, 1, 1, 1, 3)), jnp.ones((1, 1, 3, 3, 3)), pad_mode="SAME")
      Array([[[[[2., 3., 2.]]]]], dtype=float32)
    """
    dtype = arguments.array_type("x", x)
    sizes, _ = arguments.image_shape("x", x, 3, channels_first=True)
    mode = arguments.choice("pad_mode", pad_mode, ("CAFFE", "VALID", "SAME"))
    pads = arguments.integers("pads", pads, 3, minimum=0 if mode == "CAFFE" else None)
    steps = arguments.integers("strides", strides, 3)
    dilations = arguments.integers("dilates", dilates, 3)
    groups = arguments.integer("group", group)
    clip_below, clip_both = arguments.flag("relu", relu), arguments.flag("relu6", relu6)
    kernel = _engines.kernel_extents(
        x, weight, bias, groups, weight_name="weight", groups_name="group"
    )
    spans = _engines.spans(kernel, dilations)
    if mode == "SAME":
        pairs = list(map(_same_padding, sizes, spans, steps))
    else:
        pairs = [(pad, pad) if mode == "CAFFE" else (0, 0) for pad in pads]
    options = f"weight's kernel {kernel}, {pad_mode=}, {pads=}, {strides=} and {dilates=}"
    _, padding = _engines.explicit_padding(sizes, spans, steps, pairs, options)
    if dtype != arguments.accumulation_dtype(dtype):
        weight = weight.astype(dtype)
        bias = None if bias is None else bias.astype(dtype)
    return conv.conv3d(
        x,
        weight,
        bias,
        stride=steps,
        padding=padding,
        dilation=dilations,
        groups=groups,
        activation="relu6" if clip_both else "relu" if clip_below else None,
        precision=jax.lax.Precision.HIGHEST,
        data_format="channels_first",
    )


def _same_padding(size: int, span: int, stride: int) -> tuple[int, int]:
    total = (size - 1) // stride * stride + span - size
    low = _engines.c_divide(total, 2)
    return low, total - low
