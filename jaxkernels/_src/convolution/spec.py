"""Validation of what ordinary and deformable convolution have in common."""

import dataclasses
from typing import Any, Literal, TypeAlias, TypeVar

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, ShapeError

Activation: TypeAlias = Literal["relu", "relu6", "leaky_relu"]
_Weight = TypeVar("_Weight", bound=Any)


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

    @property
    def channel_axis(self) -> int:
        return 1 if self.channels_first else len(self.axes) + 1

    def shape(self, array: str, batch: int) -> tuple[int, ...]:
        """That of the `"input"`, the `"weight"` or the `"output"`, in the caller's format."""
        if array == "weight":
            channels = self.in_channels // self.groups, self.out_channels
            return (
                (*channels[::-1], *self.kernel)
                if self.channels_first
                else (*self.kernel, *channels)
            )
        sizes = self.outs if array == "output" else [axis.size for axis in self.axes]
        count = self.out_channels if array == "output" else self.in_channels
        return (batch, count, *sizes) if self.channels_first else (batch, *sizes, count)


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
    name = arguments.names()
    arguments.array_type(name.x, x)
    arguments.array_type(name.weight, weight)
    if bias is not None:
        arguments.array_type(name.bias, bias)


def cast_weight(x: Array, weight: _Weight) -> _Weight:
    """`weight` in `x`'s type. A NumPy array is left alone if JAX reads it as that type anyway."""
    is_same = arguments.array_type("weight", weight) == arguments.array_type("x", x)
    cast: _Weight = weight if is_same else weight.astype(x.dtype)
    return cast


def parse(
    rank: int, x: Array, weight: Array, bias: Array | None, options: Options, channels_first: bool
) -> ConvSpec:
    name = arguments.names()
    sizes, in_channels = arguments.example_shape(name.x, x, rank, channels_first)
    groups = arguments.integer(name.groups, options.groups)
    layout = "(out, in/groups, *kernel)" if channels_first else "(*kernel, in/groups, out)"
    if weight.ndim != rank + 2 or 0 in weight.shape:
        raise ShapeError(
            f"{name.weight} has shape {weight.shape}, but must be {layout} with {rank} kernel "
            "axes and no extent of 0"
        )
    if channels_first:
        out_channels, group_channels, *kernel = weight.shape
    else:
        *kernel, group_channels, out_channels = weight.shape
    if group_channels * groups != in_channels:
        raise ShapeError(
            f"{name.x} of shape {x.shape} has {in_channels} channels, but {name.weight} of shape "
            f"{weight.shape}, read as {layout}, takes {group_channels * groups} with "
            f"{name.groups}={groups}"
        )
    if out_channels % groups:
        raise ShapeError(
            f"{name.groups}={groups} must divide the {out_channels} output channels of "
            f"{name.weight}, whose shape {weight.shape} is read as {layout}"
        )
    if bias is not None and bias.shape != (out_channels,):
        raise ShapeError(
            f"{name.bias} has shape {bias.shape}, but must be ({out_channels},): one value for "
            f"each output channel of {name.weight}"
        )
    axes = windows.slide(
        sizes,
        kernel,
        stride=options.stride,
        padding=options.padding,
        dilation=options.dilation,
        channels=in_channels,
    )
    result = f"the output of {name.weight} {weight.shape} with {name.padding}={options.padding!r}"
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
