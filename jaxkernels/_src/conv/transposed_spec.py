"""Validation of a transposed convolution, into the spec of the convolution that it transposes."""

from collections.abc import Sequence

from jaxkernels._src import arguments, conv_spec, windows
from jaxkernels._src.arguments import Array, ShapeError
from jaxkernels._src.conv_spec import ConvSpec, Options


def parse(
    rank: int,
    x: Array,
    weight: Array,
    bias: Array | None,
    options: Options,
    output_padding: object,
    data_format: object,
) -> ConvSpec:
    """`x` has the shape of that convolution's output, and the result the shape of its input."""
    conv_spec.check_types(x, weight, bias)
    groups = arguments.integer("groups", options.groups)

    def parse_in(channels_first: bool) -> ConvSpec:
        sizes, channels = arguments.image_shape("x", x, rank, channels_first)
        layout = "(in, out/groups, *kernel)" if channels_first else "(*kernel, out/groups, in)"
        shape = weight.shape[2:] + weight.shape[1::-1] if channels_first else weight.shape
        if len(shape) != rank + 2 or 0 in shape or shape[-1] != channels:
            raise ShapeError(
                f"weight has shape {weight.shape}, but must be {layout} with {rank} kernel axes, "
                f"no extent of 0, and the {channels} input channels of x, of shape {x.shape}"
            )
        if channels % groups:
            raise ShapeError(f"groups={groups} must divide x's {channels} channels")
        outputs = shape[-2] * groups
        if bias is not None and bias.shape != (outputs,):
            raise ShapeError(f"bias has shape {bias.shape}, but must be ({outputs},)")
        axes = _axes(sizes, shape[:rank], options, output_padding)
        uncropped = [max(a.low, 0) + a.size + max(a.overhang, 0) for a in axes]
        arguments.check_image_size(
            f"the output of stride={options.stride!r} and dilation={options.dilation!r}, with "
            f"its padding={options.padding!r},",
            uncropped,
            outputs,
        )
        precision = arguments.precision(options.precision)
        return ConvSpec(axes, channels_first, outputs, channels, groups, None, precision)

    return arguments.in_data_format(data_format, parse_in)


def _axes(
    sizes: Sequence[int], kernel: Sequence[int], options: Options, output_padding: object
) -> tuple[windows.Sliding, ...]:
    rank = len(sizes)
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
                f"the output would be empty: padding={options.padding!r} crops all that a kernel "
                f"of {tuple(kernel)} makes of x's spatial extents {tuple(sizes)}"
            )
        overhang = reach - low - out
        axes.append(
            windows.Sliding(out, kernel[i], strides[i], dilations[i], low, overhang, sizes[i])
        )
    return tuple(axes)
