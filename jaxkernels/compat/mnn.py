"""MNN's 3-D convolution, with its attribute names and its padding rules."""

import jax

from jaxkernels._src import arguments
from jaxkernels._src.conv import api as conv
from jaxkernels.compat import _engines, _names

__all__ = ["conv3d"]


@_names.known_as(stride="strides", padding="pads", dilation="dilates")
def conv3d(
    x: arguments.Array,
    weight: arguments.Array,
    bias: arguments.Array | None = None,
    *,
    pad_mode: str = "CAFFE",
    pads: arguments.Ints = (0, 0, 0),
    strides: arguments.Ints = (1, 1, 1),
    dilates: arguments.Ints = (1, 1, 1),
    group: arguments.Int = 1,
    relu: arguments.Bool = False,
    relu6: arguments.Bool = False,
) -> jax.Array:
    """MNN's `Convolution3D`.

    A float16 or bfloat16 `x` selects reduced precision: `weight` and `bias` are rounded to that
    type, the sums are float32, and the result is rounded once.

    Args:
      x: `(N, in, D, H, W)`. `jaxkernels.layout.from_nc4hw4` unpacks MNN's own layout.
      weight: `(out, in/group, kd, kh, kw)`; of `x`'s type, except in reduced precision.
      bias: `(out,)`.
      pad_mode: `"CAFFE"` pads both sides by `pads`, and `"VALID"` pads nothing. Both give
        `(n + 2p - span) / s + 1` outputs, dividing toward zero. `"SAME"` gives `ceil(n / s)`, and
        puts half of the padding that this needs in front, even when it is negative and crops.
      pads: for depth, height and width. Only `"CAFFE"` uses them.
      strides: for depth, height and width.
      dilates: the distance between the kernel's taps, on each axis.
      group: the number of independent channel groups.
      relu: clip the result below at 0.
      relu6: clip the result to `[0, 6]`, whatever `relu` says.

    Returns:
      `(N, out, *extents)`, in `x`'s type.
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
    if dtype != arguments.accumulator(dtype):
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
