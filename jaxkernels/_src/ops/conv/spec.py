"""Validation of the arguments of a convolution and of a transposed convolution."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias, TypeVar

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, ShapeError

Activation: TypeAlias = Literal["relu", "relu6", "leaky_relu"] | Callable[[Any], Any]
Boundary: TypeAlias = Literal["zeros", "border", "reflection", "wrap"]
# What `jnp.pad` calls each.
PAD_MODES = {"zeros": "constant", "border": "edge", "reflection": "reflect", "wrap": "wrap"}
_Weight = TypeVar("_Weight", bound=Any)


@dataclasses.dataclass(frozen=True)
class ConvSpec:
    axes: tuple[windows.Sliding, ...]
    channels_first: bool
    in_channels: int
    out_channels: int
    groups: int
    # One of the names, or `"function"`: the caller then applies it, to sums that are still wide.
    activation: str | None
    precision: arguments.Precision
    boundary: str = "zeros"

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
    boundary: object = "zeros"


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


def _activation(activation: object) -> str | None:
    if callable(activation):
        return "function"
    names = None, "relu", "relu6", "leaky_relu"
    name: str | None = arguments.choice("activation", activation, names, or_else="a function")
    return name


def parse_in_format(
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
        _activation(options.activation),
        arguments.precision(options.precision),
        arguments.choice("boundary", options.boundary, list(PAD_MODES)),
    )


def parse(
    rank: int, x: Array, weight: Array, bias: Array | None, options: Options, data_format: object
) -> ConvSpec:
    check_types(x, weight, bias)
    return arguments.in_data_format(
        data_format, lambda first: parse_in_format(rank, x, weight, bias, options, first)
    )


def parse_transposed(
    rank: int,
    x: Array,
    weight: Array,
    bias: Array | None,
    options: Options,
    output_padding: object,
    data_format: object,
) -> ConvSpec:
    """The spec of the convolution that is transposed.

    `x` has the shape of that convolution's output, and the result the shape of its input.
    """
    check_types(x, weight, bias)
    name = arguments.names()
    groups = arguments.integer(name.groups, options.groups)

    def parse_in(channels_first: bool) -> ConvSpec:
        sizes, channels = arguments.example_shape(name.x, x, rank, channels_first)
        layout = "(in, out/groups, *kernel)" if channels_first else "(*kernel, out/groups, in)"
        shape = weight.shape[2:] + weight.shape[1::-1] if channels_first else weight.shape
        if len(shape) != rank + 2 or 0 in shape or shape[-1] != channels:
            raise ShapeError(
                f"{name.weight} has shape {weight.shape}, but must be {layout} with {rank} kernel "
                f"axes, no extent of 0, and the {channels} input channels of {name.x}, of shape "
                f"{x.shape}"
            )
        if channels % groups:
            raise ShapeError(f"{name.groups}={groups} must divide {name.x}'s {channels} channels")
        outputs = shape[-2] * groups
        if bias is not None and bias.shape != (outputs,):
            raise ShapeError(f"{name.bias} has shape {bias.shape}, but must be ({outputs},)")
        axes = _transposed_axes(sizes, shape[:rank], options, output_padding)
        uncropped = [max(a.low, 0) + a.size + max(a.overhang, 0) for a in axes]
        arguments.check_image_size(
            f"the output of {name.stride}={options.stride!r} and {name.dilation}="
            f"{options.dilation!r}, with its {name.padding}={options.padding!r},",
            uncropped,
            outputs,
        )
        finish = _activation(options.activation), arguments.precision(options.precision)
        return ConvSpec(axes, channels_first, outputs, channels, groups, *finish)

    return arguments.in_data_format(data_format, parse_in)


def _transposed_axes(
    sizes: Sequence[int], kernel: Sequence[int], options: Options, output_padding: object
) -> tuple[windows.Sliding, ...]:
    rank, name = len(sizes), arguments.names()
    strides = arguments.integers("stride", options.stride, rank)
    dilations = arguments.integers("dilation", options.dilation, rank)
    extras = arguments.integers("output_padding", output_padding, rank, minimum=0)
    if any(extra >= max(s, d) for extra, s, d in zip(extras, strides, dilations, strict=True)):
        raise ValueError(
            f"output_padding={extras} must be less than stride={strides} or "
            f"dilation={dilations} on every axis"
        )
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    scaled = [size * stride for size, stride in zip(sizes, strides, strict=True)]
    pads = windows.pads(options.padding, scaled, spans, strides)
    same = str(arguments.static("padding", options.padding)).upper().startswith("SAME")
    if same and any(extras):
        raise ValueError(
            f"output_padding={extras} must be 0 with padding={options.padding!r}, which already "
            "fixes the output's extents"
        )
    axes = []
    for i, (low, high) in enumerate(pads):
        reach = (sizes[i] - 1) * strides[i] + spans[i]
        out = scaled[i] if same else reach - low - high + extras[i]
        if out < 1:
            raise ShapeError(
                f"the output would be empty: {name.padding}={options.padding!r} crops all that a "
                f"kernel of {tuple(kernel)} makes of {name.x}'s spatial extents {tuple(sizes)}"
            )
        overhang = reach - low - out
        axes.append(
            windows.Sliding(out, kernel[i], strides[i], dilations[i], low, overhang, sizes[i])
        )
    return tuple(axes)
