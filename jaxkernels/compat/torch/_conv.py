"""PyTorch's convolutions and torchvision's deformable one, at JAX's default precision."""

import functools
from collections.abc import Callable

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Int, Ints
from jaxkernels._src.conv import api as conv
from jaxkernels._src.conv import transposed_api as conv_transpose
from jaxkernels._src.deform_conv import api as deform_conv
from jaxkernels.compat.torch import _arguments


def conv2d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: Int = 1,
) -> jax.Array:
    """`torch.nn.functional.conv2d`."""
    padding = _padding(padding, stride, 2)
    return _convolve(conv.conv2d, 2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    stride: Ints = 1,
    padding: Ints | str = 0,
    dilation: Ints = 1,
    groups: Int = 1,
) -> jax.Array:
    """`torch.nn.functional.conv3d`."""
    padding = _padding(padding, stride, 3)
    return _convolve(conv.conv3d, 3, input, weight, bias, stride, padding, dilation, groups)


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
    """`torch.nn.functional.conv_transpose2d`."""
    core, pads = _transposed(conv_transpose.conv_transpose2d, 2, padding, output_padding)
    return _convolve(core, 2, input, weight, bias, stride, pads, dilation, groups)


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
    """`torch.nn.functional.conv_transpose3d`."""
    core, pads = _transposed(conv_transpose.conv_transpose3d, 3, padding, output_padding)
    return _convolve(core, 3, input, weight, bias, stride, pads, dilation, groups)


@_arguments.in_own_words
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
    """`torchvision.ops.deform_conv2d`. Both numbers of groups follow from the shapes."""
    arguments.array_type("input", input)
    arguments.array_type("weight", weight)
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


def _padding(padding: object, stride: object, rank: int) -> tuple[int, ...] | str:
    if not isinstance(padding, str):
        return _arguments.ints("padding", padding, rank, minimum=0)
    name = _arguments.mode("padding", padding, ("valid", "same"))
    if name == "same" and max(_arguments.ints("stride", stride, rank)) > 1:
        raise ValueError(f"padding='same' needs a stride of 1, got {stride=}")
    return name


def _transposed(
    core: Callable[..., jax.Array], rank: int, padding: object, output_padding: object
) -> tuple[Callable[..., jax.Array], tuple[int, ...]]:
    extra = _arguments.ints("output_padding", output_padding, rank, minimum=0)
    pads = _arguments.ints("padding", padding, rank, minimum=0)
    return functools.partial(core, output_padding=extra), pads


@_arguments.in_own_words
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
    convolve = functools.partial(
        core,
        weight=weight,
        bias=bias,
        stride=_arguments.ints("stride", stride, rank),
        padding=padding,
        dilation=_arguments.ints("dilation", dilation, rank),
        groups=groups,
        data_format=_arguments.FORMAT,
    )
    y: jax.Array = _arguments.batched(convolve, rank, input)
    return y
