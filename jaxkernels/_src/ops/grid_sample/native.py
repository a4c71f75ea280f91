"""`grid_sample` on the native sampler."""

import functools
import math
from collections.abc import Sequence

from jaxkernels._src.native import shuffles, values
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma, maximum, minimum, where
from jaxkernels._src.ops.grid_sample.spec import GridSampleSpec
from jaxkernels._src.sampler.native import kernels, stencils
from jaxkernels._src.sampler.stencils import WIDTHS


def _clamp(position: Value, slope: Value, low: float, high: float) -> tuple[Value, Value]:
    """The slope is 0 at the limits too, as in PyTorch. NaN stays."""
    below, above = position <= low, position >= high
    return where(below, low, where(above, high, position)), where(below | above, 0.0, slope)


def _reflect(position: Value, size: int, align_corners: bool) -> tuple[Value, Value]:
    """The mirrored position, and whether it moves against the original."""
    low, span = (0.0, max(size - 1, 1)) if align_corners else (-0.5, size)
    turns = ((position - low) / (2.0 * span)).round()
    phase = fma(turns, -2.0 * span, position - low)
    return abs(phase) + low, phase < 0.0


def _axis(spec: GridSampleSpec, coordinate: Value, axis: int) -> tuple[list[stencils.Tap], Value]:
    """The taps, and the derivative of their position by `coordinate`.

    Where that is 0, so is the coordinate's gradient, even beside a NaN pixel.
    """
    size, cubic = spec.sizes[axis], spec.method == "cubic"
    scale = (size - spec.align_corners) / 2
    slope = values.zeros(coordinate.width) + (0.0 if spec.method == "nearest" else scale)
    if scale:
        position = fma(coordinate + 1.0, scale, 0.0 if spec.align_corners else -0.5)
    else:
        position = where(coordinate.is_nan(), coordinate, 0.0)
    if spec.boundary == "border":
        reach = 2.0 if cubic else 0.0
        position, slope = _clamp(position, slope, -reach, size - 1 + reach)
    position, near = stencils.drop_huge(position)
    # As in PyTorch, the boundary rule moves each tap of a cubic, but otherwise the sample.
    if spec.boundary == "reflection" and not cubic:
        position, mirrored = _reflect(position, size, spec.align_corners)
        position, slope = _clamp(position, where(mirrored, -slope, slope), 0.0, size - 1.0)

    def move(cell: Value) -> Value:
        if not cubic or spec.boundary == "zeros":
            return cell
        if spec.boundary == "reflection":
            cell = _reflect(cell.to_float(), size, spec.align_corners)[0].to_int()
        return minimum(maximum(cell, 0), size - 1)

    pitch = math.prod(spec.sizes[axis + 1 :])
    return stencils.taps(position, near, size, pitch, spec.method, move), slope


def _points(spec: GridSampleSpec, grid: Ref, gradient: Ref | None = None) -> kernels.Points:
    rank, batch = len(spec.sizes), grid.shape[0]

    def locate(
        image: Index, _group: Index, query: Index, _sample: Index, width: int
    ) -> tuple[stencils.Stencil, kernels.StoreGradients]:
        # A point's coordinates run x, y, z: the reverse of the image's axes.
        points = grid.reshape(batch, -1, rank)[image, query].load(width * rank)
        coordinates = [points[rank - 1 - axis :: rank] for axis in range(rank)]
        axes = [_axis(spec, coordinate, axis) for axis, coordinate in enumerate(coordinates)]

        def store(positions: Sequence[Value], _scale: Value) -> None:
            assert gradient is not None
            parts = [
                where(slope.equals(0.0), 0.0, change * slope)
                for change, (_, slope) in zip(positions, axes, strict=True)
            ]
            gradient.reshape(batch, -1, rank)[image, query].store(shuffles.interleave(parts[::-1]))

        return stencils.Stencil([taps for taps, _ in axes], coordinates), store

    return kernels.Points(1, WIDTHS[spec.method] ** rank, locate)


def _images(spec: GridSampleSpec, *arrays: Ref) -> list[Ref]:
    return [*map(functools.partial(kernels.as_images, channels_first=spec.channels_first), arrays)]


def forward(spec: GridSampleSpec, x: Ref, grid: Ref, y: Ref) -> None:
    kernels.sample(_points(spec, grid), *_images(spec, x, y))


def transposed(spec: GridSampleSpec, grid: Ref, g: Ref, gradient: Ref) -> None:
    kernels.image_gradient(_points(spec, grid), *_images(spec, g, gradient))


def point_gradients(spec: GridSampleSpec, x: Ref, grid: Ref, g: Ref, gradient: Ref) -> None:
    kernels.point_gradients(_points(spec, grid, gradient), *_images(spec, x, g))
