"""Validation of what ordinary and deformable convolution have in common."""

import dataclasses

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, ShapeError


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    axes: tuple[windows.Sliding, ...]
    channels_first: bool
    in_channels: int
    out_channels: int
    groups: int
    activation: str | None
    precision: arguments.Precision

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def outs(self) -> tuple[int, ...]:
        return tuple(axis.out for axis in self.axes)


@dataclasses.dataclass(frozen=True)
class Options:
    """A convolution's options, as the caller gave them."""

    stride: object
    padding: object
    dilation: object
    groups: object
    activation: object
    precision: object = None


def check_types(x: Array, weight: Array, bias: Array | None) -> None:
    x_type, weight_type = arguments.array_type("x", x), arguments.array_type("weight", weight)
    if x_type != weight_type:
        raise TypeError(f"weight has type {weight_type}, but must have x's type, {x_type}")
    if bias is not None:
        arguments.array_type("bias", bias)


def parse(
    rank: int, x: Array, weight: Array, bias: Array | None, options: Options, channels_first: bool
) -> ConvSpec:
    sizes, in_channels = arguments.image_shape("x", x, rank, channels_first)
    groups = arguments.integer("groups", options.groups)
    layout = "(out, in/groups, *kernel)" if channels_first else "(*kernel, in/groups, out)"
    if weight.ndim != rank + 2 or 0 in weight.shape:
        raise ShapeError(
            f"weight has shape {weight.shape}, but must be {layout} with {rank} kernel axes "
            "and no extent of 0"
        )
    if channels_first:
        out_channels, group_channels, *kernel = weight.shape
    else:
        *kernel, group_channels, out_channels = weight.shape
    if group_channels * groups != in_channels:
        raise ShapeError(
            f"x of shape {x.shape} has {in_channels} channels, but weight of shape {weight.shape}, "
            f"read as {layout}, takes {group_channels * groups} with groups={groups}"
        )
    if out_channels % groups:
        raise ShapeError(
            f"groups={groups} must divide the {out_channels} output channels of weight, whose "
            f"shape {weight.shape} is read as {layout}"
        )
    if bias is not None and bias.shape != (out_channels,):
        raise ShapeError(
            f"bias has shape {bias.shape}, but must be ({out_channels},): one value for each "
            "output channel of weight"
        )
    axes = windows.slide(
        sizes,
        kernel,
        stride=options.stride,
        padding=options.padding,
        dilation=options.dilation,
        channels=in_channels,
    )
    result = f"the output of weight {weight.shape} with padding={options.padding!r}"
    arguments.check_image_size(result, [axis.out for axis in axes], out_channels)
    return ConvSpec(
        axes,
        channels_first,
        in_channels,
        out_channels,
        groups,
        arguments.choice("activation", options.activation, (None, "relu", "relu6", "leaky_relu")),
        arguments.precision(options.precision),
    )
