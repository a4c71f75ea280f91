"""Validation of a deformable convolution's arguments."""

import dataclasses
import math

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, ShapeError
from jaxkernels._src.ops.conv import spec as conv_spec
from jaxkernels._src.ops.conv.spec import ConvSpec, Options


@dataclasses.dataclass(frozen=True)
class DeformSpec:
    conv: ConvSpec
    offset_groups: int

    @property
    def taps(self) -> int:
        return math.prod(self.conv.kernel)

    @property
    def pixels(self) -> int:
        return math.prod(self.conv.outs)

    @property
    def without_activation(self) -> "DeformSpec":
        return dataclasses.replace(self, conv=dataclasses.replace(self.conv, activation=None))


def parse(
    rank: int,
    x: Array,
    offset: Array,
    weight: Array,
    bias: Array | None,
    mask: Array | None,
    options: Options,
    data_format: object,
) -> DeformSpec:
    conv_spec.check_types(x, weight, bias)
    name = arguments.names()
    arguments.array_type("offset", offset)
    if mask is not None:
        arguments.array_type("mask", mask)

    def parse_in(channels_first: bool) -> DeformSpec:
        conv = conv_spec.parse_in_format(rank, x, weight, bias, options, channels_first)
        batch, taps = x.shape[: -rank - 1], math.prod(conv.kernel)

        def channels_of(field: str, array: Array) -> int:
            extents, channels = arguments.example_shape(field, array, rank, channels_first)
            if array.shape[: -rank - 1] != batch or extents != conv.outs:
                raise ShapeError(
                    f"{field} has shape {array.shape}, but must have {name.x}'s batch axes, "
                    f"{batch}, and the output's spatial extents, {conv.outs}"
                )
            return channels

        groups, rest = divmod(channels_of("offset", offset), rank * taps)
        if rest or not groups:
            raise ShapeError(
                f"offset has shape {offset.shape}, but its channels must be a multiple of "
                f"{rank * taps}: {rank} for each tap of the {conv.kernel} kernel"
            )
        if conv.in_channels % groups:
            raise ShapeError(
                f"offset of shape {offset.shape} has {groups} offset groups, which must divide "
                f"{name.x}'s {conv.in_channels} channels"
            )
        if mask is not None and channels_of("mask", mask) != groups * taps:
            raise ShapeError(
                f"mask has shape {mask.shape}, but must have {groups * taps} channels: one for "
                f"each of {taps} taps in each of offset's {groups} groups"
            )
        # Rows of the sampler's image, which has a border of two, are int32 as well.
        bordered = [axis.size + 4 for axis in conv.axes]
        arguments.check_image_size(f"{name.x} with its border", bordered, groups)
        arguments.check_table(f"{name.weight} of shape {weight.shape}", taps, 1)
        return DeformSpec(conv, groups)

    return arguments.in_data_format(data_format, parse_in)
