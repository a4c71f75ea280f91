"""Where the taps of a deformable convolution sample, inside a GPU kernel."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from jaxkernels._src import arguments
from jaxkernels._src.ops.deform_conv.gpu.plan import Plan
from jaxkernels._src.pallas.gpu.block import Matrix
from jaxkernels._src.pallas.indexing import split
from jaxkernels._src.sampler.gpu import corners


@dataclasses.dataclass(frozen=True)
class Pixels:
    """A tile of output pixels."""

    image: jax.Array
    place: tuple[jax.Array, jax.Array]
    row: jax.Array  # In the result, the offsets and the mask.
    live: jax.Array

    @classmethod
    def at(cls, plan: Plan, row: jax.Array) -> "Pixels":
        image, pixel = split(row, plan.spec.pixels)
        return cls(image, split(pixel, plan.spec.conv.outs[1]), row, image < plan.batch)


def locate(
    plan: Plan,
    pixels: Pixels,
    offset_group: Any,
    tap: jax.Array,
    offset: Matrix,
    mask: Matrix | None = None,
) -> corners.Corners:
    """In an image that has a row for each pixel and offset group."""
    spec, at = plan.spec, (pixels.row, pixels.live)
    column = offset_group * spec.taps + tap
    steps = split(tap, spec.conv.kernel[1])

    def side(i: int) -> corners.Side:
        axis, shift = spec.conv.axes[i], offset.read(*at, 2 * column + i)
        base = pixels.place[i] * axis.stride + (steps[i] * axis.dilation - axis.low)
        position = shift.astype(arguments.accumulation_dtype(shift.dtype))
        return corners.Side.at(position, axis.size, plan.wide, base)

    y, x = side(0), side(1)
    if mask is None:
        scale = offset.block.full_rows(1, plan.wide)
    else:
        scale = mask.read(*at, column).astype(plan.wide)
    first_row = pixels.image * (y.size * x.size * spec.offset_groups) + offset_group
    found = corners.bilinear(y, x, first_row, spec.offset_groups, pixels.live, scale)

    def pull_back(
        sums: Sequence[jax.Array], d_offset: Matrix, d_mask: Matrix | None = None
    ) -> None:
        *slopes, d_scale = corners.bilinear_gradients(y, x, scale, found, sums)
        for i, slope in enumerate(slopes):
            d_offset.write(*at, 2 * column + i, slope)
        if d_mask is not None:
            d_mask.write(*at, column, d_scale)

    return dataclasses.replace(found, pull_back=pull_back)
