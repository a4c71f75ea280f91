"""Validation of the arguments of a convolution and of a transposed convolution."""

from collections.abc import Sequence

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, ShapeError
from jaxkernels._src.convolution import spec as conv_spec
from jaxkernels._src.convolution.spec import ConvSpec, Options


def parse(
    rank: int, x: Array, weight: Array, bias: Array | None, options: Options, data_format: object
) -> ConvSpec:
    conv_spec.check_types(x, weight, bias)
    return arguments.in_data_format(
        data_format, lambda first: conv_spec.parse(rank, x, weight, bias, options, first)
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
    conv_spec.check_types(x, weight, bias)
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
        precision = arguments.precision(options.precision)
        return ConvSpec(axes, channels_first, outputs, channels, groups, None, precision)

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
