"""Deformable convolution as a layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn import dtypes
from jax.nn import initializers
from jax.typing import DTypeLike

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.ops.conv.api import conv2d, conv3d
from jaxkernels._src.ops.deform_conv.api import deform_conv2d, deform_conv3d

_OPERATORS = {2: (conv2d, deform_conv2d), 3: (conv3d, deform_conv3d)}
_LECUN_NORMAL = initializers.lecun_normal()


class DeformConv(nnx.Module):
    """A 2-D or 3-D deformable convolution that predicts its own offsets and mask.

    They come from an ordinary convolution of the input, with the same window, whose parameters
    start at zero. The mask is twice a sigmoid, so it starts at 1. A new layer therefore equals the
    `nnx.Conv` that has its `kernel` and `bias`, and it draws the same keys from `rngs`.

    Args:
      in_features: the channels of the input.
      out_features: the channels of the output.
      kernel_size: 2 or 3 extents, one for each spatial axis.
      strides: an int, or one for each axis.
      padding: `"SAME"`, `"SAME_LOWER"`, `"VALID"`, an int, or an int or a `(low, high)` pair for
        each axis. Samples outside the input are 0.
      kernel_dilation: the distance between the kernel's taps, before they are moved.
      feature_group_count: splits the input and output channels into independent groups.
      offset_groups: splits the input channels into groups with offsets and a mask of their own.
      modulated: whether to predict a mask, as DCN v2 does.
      use_bias: whether to add a bias to the output.
      dtype: the dtype of the computation. By default it follows from the input and the parameters.
      param_dtype: the dtype of the parameters.
      kernel_init: the initializer of `kernel`.
      bias_init: the initializer of `bias`.
      rngs: the source of the initializers' keys.

    Attributes:
      kernel: `(*kernel_size, in_features / feature_group_count, out_features)`.
      bias: `(out_features,)`, or `None`.
      offset_kernel: `(*kernel_size, in_features, channels)`. The channels are those of
        `jaxkernels.deform_conv2d`'s `offset`, followed by those of its `mask`.
      offset_bias: `(channels,)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> from jaxkernels.nnx import DeformConv
      >>> layer = DeformConv(3, 8, (3, 3), strides=2, rngs=nnx.Rngs(0))
      >>> layer(jnp.ones((1, 6, 6, 3))).shape
      (1, 3, 3, 8)
    """

    def __init__(
        self,
        in_features: Int,
        out_features: Int,
        kernel_size: Sequence[Int],
        strides: Ints | None = 1,
        *,
        padding: windows.Padding = "SAME",
        kernel_dilation: Ints | None = 1,
        feature_group_count: Int = 1,
        offset_groups: Int = 1,
        modulated: Bool = True,
        use_bias: Bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        kernel_init: initializers.Initializer = _LECUN_NORMAL,
        bias_init: initializers.Initializer = initializers.zeros,
        rngs: nnx.Rngs,
    ) -> None:
        self.in_features = arguments.integer("in_features", in_features)
        self.out_features = arguments.integer("out_features", out_features)
        self.kernel_size = _kernel_size(kernel_size)
        rank = len(self.kernel_size)
        self.strides = _steps("strides", strides, rank)
        self.padding = _padding(padding, rank)
        self.kernel_dilation = _steps("kernel_dilation", kernel_dilation, rank)
        self.feature_group_count = _groups(
            "feature_group_count",
            feature_group_count,
            in_features=self.in_features,
            out_features=self.out_features,
        )
        self.offset_groups = _groups("offset_groups", offset_groups, in_features=self.in_features)
        self.modulated = arguments.flag("modulated", modulated)
        self.use_bias = arguments.flag("use_bias", use_bias)
        self.dtype, self.param_dtype = dtype, param_dtype

        shape = (*self.kernel_size, self.in_features // self.feature_group_count, self.out_features)
        self.kernel = nnx.Param(kernel_init(rngs.params(), shape, param_dtype))
        self.bias: nnx.Param[jax.Array] | None = nnx.data(
            nnx.Param(bias_init(rngs.params(), shape[-1:], param_dtype)) if self.use_bias else None
        )
        channels = self.offset_groups * math.prod(self.kernel_size) * (rank + self.modulated)
        shape = (*self.kernel_size, self.in_features, channels)
        self.offset_kernel = nnx.Param(jnp.zeros(shape, param_dtype))
        self.offset_bias = nnx.Param(jnp.zeros(channels, param_dtype))

    def __call__(self, inputs: Array) -> jax.Array:
        """From `(..., *spatial, in_features)` to `(..., *output extents, out_features)`."""
        rank = len(self.kernel_size)
        if inputs.ndim <= rank or inputs.shape[-1] != self.in_features:
            raise ValueError(
                f"inputs has shape {inputs.shape}, but must end in {rank} spatial axes and "
                f"in_features={self.in_features} channels"
            )
        arrays = inputs, self.kernel, self.bias, self.offset_kernel, self.offset_bias
        x, kernel, bias, offset_kernel, offset_bias = dtypes.promote_dtype(
            tuple(map(arguments.unwrapped, arrays)), dtype=self.dtype
        )
        conv, deform_conv = _OPERATORS[rank]
        window: dict[str, Any] = {
            "stride": self.strides,
            "padding": self.padding,
            "dilation": self.kernel_dilation,
        }
        offset, mask = conv(x, offset_kernel, offset_bias, **window), None
        if self.modulated:
            offset, logits = jnp.split(offset, [offset.shape[-1] // (rank + 1) * rank], axis=-1)
            mask = 2 * jax.nn.sigmoid(logits.astype(arguments.accumulation_dtype(x.dtype)))
        groups = self.feature_group_count
        return deform_conv(x, offset, kernel, bias, mask=mask, groups=groups, **window)


def _kernel_size(value: object) -> tuple[int, ...]:
    items = arguments.static("kernel_size", value)
    if not isinstance(items, list) or len(items) not in _OPERATORS:
        raise ValueError(
            f"kernel_size={value!r} must have an extent for each of 2 or 3 axes, as in (3, 3)"
        )
    return arguments.integers("kernel_size", items, len(items))


def _steps(name: str, value: object, rank: int) -> tuple[int, ...]:
    """`None` means 1, as in `nnx.Conv`."""
    return arguments.integers(name, 1 if value is None else value, rank)


def _padding(value: object, rank: int) -> str | tuple[tuple[int, int], ...]:
    """Checked and hashable, as a module's static attributes must be."""
    ones = [1] * rank
    pairs = windows.pads(value, ones, ones, ones)
    name = arguments.static("padding", value)
    return name.upper() if isinstance(name, str) else tuple(pairs)


def _groups(name: str, value: object, **divided: int) -> int:
    groups = arguments.integer(name, value)
    for what, channels in divided.items():
        if channels % groups:
            raise ValueError(f"{name}={groups} must divide {what}={channels}")
    return groups
