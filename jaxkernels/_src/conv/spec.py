"""Validation of a convolution's arguments."""

from jaxkernels._src import arguments, conv_spec
from jaxkernels._src.arguments import Array
from jaxkernels._src.conv_spec import ConvSpec, Options


def parse(
    rank: int, x: Array, weight: Array, bias: Array | None, options: Options, data_format: object
) -> ConvSpec:
    conv_spec.check_types(x, weight, bias)
    return arguments.in_data_format(
        data_format, lambda first: conv_spec.parse(rank, x, weight, bias, options, first)
    )
