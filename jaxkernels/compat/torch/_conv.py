"""PyTorch's convolutions and torchvision's deformable one, at JAX's default precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Literal

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Int, Ints
from jaxkernels._src.ops.conv import api as conv
from jaxkernels._src.ops.deform_conv import api as deform_conv
from jaxkernels.compat.torch import _arguments


@arguments.unwrapping
def conv1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | Literal["valid", "same"] = 0,
    dilation: Ints = 1,
    groups: Int = 1,
) -> jax.Array:
    """`torch.nn.functional.conv1d`. Its options are those of `conv2d`.

    Args:
      input: `(N, in, L)` or `(in, L)`.
      weight: `(out, in/groups, k)`, in `input`'s dtype.
      bias: `(out,)`.

    Returns:
      `(N, out, L_out)` or `(out, L_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.conv1d(jnp.array([[1.0, 2.0, 3.0]]), jnp.array([[[1.0, 10.0]]]))
      Array([[21., 32.]], dtype=float32)
    """
    pads = _padding(padding, stride, 1)
    return _convolve(conv.conv1d, 1, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | Literal["valid", "same"] = 0,
    dilation: Ints = 1,
    groups: Int = 1,
) -> jax.Array:
    """`torch.nn.functional.conv2d`: cross-correlation with `weight`, plus `bias`.

    An axis of `n` pixels gives `(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1` outputs.

    Args:
      input: `(N, in, H, W)` or `(in, H, W)`.
      weight: `(out, in/groups, kh, kw)`, in `input`'s dtype.
      bias: `(out,)`.
      stride: the step between windows. As with `padding` and `dilation`, give an int or one for
        each axis.
      padding: the zeros added on both sides, or `"valid"` for none. `"same"` keeps the size, and
        needs a stride of 1.
      dilation: the distance between the kernel's taps.
      groups: the number of independent channel groups.

    Returns:
      `(N, out, H_out, W_out)` or `(out, H_out, W_out)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.conv2d(jnp.ones((1, 2, 3)), jnp.ones((1, 1, 3, 3)), padding="same")
      Array([[[4., 6., 4.],
              [4., 6., 4.]]], dtype=float32)
    """
    pads = _padding(padding, stride, 2)
    return _convolve(conv.conv2d, 2, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | Literal["valid", "same"] = 0,
    dilation: Ints = 1,
    groups: Int = 1,
) -> jax.Array:
    """`torch.nn.functional.conv3d`. Its options are those of `conv2d`.

    Args:
      input: `(N, in, D, H, W)` or `(in, D, H, W)`.
      weight: `(out, in/groups, kd, kh, kw)`, in `input`'s dtype.
      bias: `(out,)`.

    Returns:
      `(N, out, D_out, H_out, W_out)`, without `N` if `input` has none.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.conv3d(jnp.ones((1, 2, 2, 3)), jnp.ones((1, 1, 2, 2, 2)))
      Array([[[[8., 8.]]]], dtype=float32)
    """
    pads = _padding(padding, stride, 3)
    return _convolve(conv.conv3d, 3, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
def conv_transpose1d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: Int = 1,
    dilation: Ints = 1,
) -> jax.Array:
    """`torch.nn.functional.conv_transpose1d`. Its options are those of `conv_transpose2d`.

    Args:
      input: `(N, in, L)` or `(in, L)`.
      weight: `(in, out/groups, k)`, in `input`'s dtype.
      bias: `(out,)`.

    Returns:
      `(N, out, L_out)` or `(out, L_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> weight = jnp.array([[[1.0, 10.0, 100.0]]])
      >>> F.conv_transpose1d(jnp.array([[1.0, 2.0]]), weight, stride=2)
      Array([[  1.,  10., 102.,  20., 200.]], dtype=float32)
    """
    core, pads = _transposed(conv.conv_transpose1d, 1, padding, output_padding)
    return _convolve(core, 1, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
def conv_transpose2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: Int = 1,
    dilation: Ints = 1,
) -> jax.Array:
    """`torch.nn.functional.conv_transpose2d`: the gradient of `conv2d` with respect to its input.

    An axis of `n` pixels gives
    `(n - 1) * stride - 2 * padding + dilation * (k - 1) + output_padding + 1` outputs.

    Args:
      input: `(N, in, H, W)` or `(in, H, W)`.
      weight: `(in, out/groups, kh, kw)`, in `input`'s dtype.
      bias: `(out,)`.
      stride: the upsampling factor. As with the other sizes, give an int or one for each axis.
      padding: how much is cropped from both sides of the output.
      output_padding: how much is added to the end of each output axis. It must be less than the
        stride or the dilation.
      groups: the number of independent channel groups.
      dilation: the distance between the kernel's taps.

    Returns:
      `(N, out, H_out, W_out)` or `(out, H_out, W_out)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.conv_transpose2d(jnp.array([[[1.0, 2.0]]]), jnp.ones((1, 1, 2, 2)), stride=2)
      Array([[[1., 1., 2., 2.],
              [1., 1., 2., 2.]]], dtype=float32)
    """
    core, pads = _transposed(conv.conv_transpose2d, 2, padding, output_padding)
    return _convolve(core, 2, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
def conv_transpose3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints = 0,
    output_padding: Ints = 0,
    groups: Int = 1,
    dilation: Ints = 1,
) -> jax.Array:
    """`torch.nn.functional.conv_transpose3d`. Its options are those of `conv_transpose2d`.

    Args:
      input: `(N, in, D, H, W)` or `(in, D, H, W)`.
      weight: `(in, out/groups, kd, kh, kw)`, in `input`'s dtype.
      bias: `(out,)`.

    Returns:
      `(N, out, D_out, H_out, W_out)`, without `N` if `input` has none.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.conv_transpose3d(jnp.ones((4, 1, 2, 3)), jnp.ones((4, 5, 2, 2, 2)), stride=2).shape
      (5, 2, 4, 6)
    """
    core, pads = _transposed(conv.conv_transpose3d, 3, padding, output_padding)
    return _convolve(core, 3, input, weight, bias, stride, pads, dilation, groups)


@arguments.unwrapping
@_arguments.with_torch_names
def deform_conv2d(
    input: Array,
    offset: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Array | None = None,
) -> jax.Array:
    """`torchvision.ops.deform_conv2d`: a convolution whose taps sample at learned offsets.

    See Dai et al., "Deformable Convolutional Networks" (2017), and for `mask` Zhu et al.,
    "Deformable ConvNets v2" (2019). The numbers of weight groups and offset groups follow from the
    shapes.

    Args:
      input: `(N, in, H, W)`.
      offset: `(N, offset_groups * kh * kw * 2, H_out, W_out)`, in pixels, with each tap's `dy`
        before its `dx`.
      weight: `(out, in/groups, kh, kw)`, in `input`'s dtype.
      bias: `(out,)`.
      stride: as in `conv2d`.
      padding: the zeros added on both sides, as an int or one for each axis.
      dilation: as in `conv2d`.
      mask: `(N, offset_groups * kh * kw, H_out, W_out)`, a factor for each sample.

    Returns:
      `(N, out, H_out, W_out)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.array([[[[10.0, 20.0, 40.0]]]])
      >>> offset = jnp.zeros((1, 2, 1, 3)).at[:, 1].set(0.5)  # Half a pixel to the right.
      >>> F.deform_conv2d(x, offset, jnp.ones((1, 1, 1, 1)))
      Array([[[[15., 30., 20.]]]], dtype=float32)
    """
    _check_weight_type(input, weight)
    _, channels = arguments.image_shape("input", input, 2, channels_first=True)
    if weight.ndim != 4 or not 0 < weight.shape[1] <= channels or channels % weight.shape[1]:
        raise ValueError(
            f"weight has shape {weight.shape}, but must be (out, in/groups, kh, kw), where "
            f"in/groups divides input's {channels} channels"
        )
    return deform_conv.deform_conv2d(
        input,
        offset,
        weight,
        bias,
        mask=mask,
        stride=stride,
        padding=arguments.integers("padding", padding, 2, minimum=0),
        dilation=dilation,
        groups=channels // weight.shape[1],
        data_format=_arguments.FORMAT,
    )


def _check_weight_type(input: Array, weight: Array) -> None:
    """Our operators cast a weight of another dtype, but PyTorch refuses it."""
    wanted, found = arguments.array_type("input", input), arguments.array_type("weight", weight)
    if found != wanted:
        raise TypeError(f"weight has type {found}, but must have input's type, {wanted}")


def _padding(padding: object, stride: object, rank: int) -> tuple[int, ...] | str:
    if not isinstance(padding, str):
        return _arguments.ints("padding", padding, rank, minimum=0)
    name: str = _arguments.mode("padding", padding, ("valid", "same"))
    if name == "same" and max(_arguments.ints("stride", stride, rank)) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, got {stride=}")
    return name


def _transposed(
    core: Callable[..., jax.Array], rank: int, padding: object, output_padding: object
) -> tuple[Callable[..., jax.Array], tuple[int, ...]]:
    extra = _arguments.ints("output_padding", output_padding, rank, minimum=0)
    pads = _arguments.ints("padding", padding, rank, minimum=0)
    return functools.partial(core, output_padding=extra), pads


@_arguments.with_torch_names
def _convolve(
    core: Callable[..., jax.Array],
    rank: int,
    input: Array,
    weight: Array,
    bias: Array | None,
    stride: object,
    padding: object,
    dilation: object,
    groups: object,
) -> jax.Array:
    _arguments.spatial_extents(input, rank)
    _check_weight_type(input, weight)
    return core(
        input,
        weight,
        bias,
        stride=_arguments.ints("stride", stride, rank),
        padding=padding,
        dilation=_arguments.ints("dilation", dilation, rank),
        groups=groups,
        data_format=_arguments.FORMAT,
    )
