"""Validation of the arguments of `grid_sample` and `affine_grid`."""

import dataclasses

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, ShapeError

_RANKS = (2, 3)


@dataclasses.dataclass(frozen=True)
class GridSampleSpec:
    sizes: tuple[int, ...]
    method: str
    boundary: str
    align_corners: bool
    channels_first: bool


@dataclasses.dataclass(frozen=True)
class AffineGridSpec:
    size: tuple[int, ...]
    align_corners: bool


def parse(
    x: Array,
    grid: Array,
    method: object,
    boundary: object,
    align_corners: object,
    data_format: object,
) -> GridSampleSpec:
    arguments.array_type("x", x)
    arguments.array_type("grid", grid)
    options = (
        arguments.choice("method", method, ("nearest", "linear", "cubic")),
        arguments.choice("boundary", boundary, ("zeros", "border", "reflection")),
        arguments.flag("align_corners", align_corners),
    )
    rank = grid.ndim - 2
    if rank not in _RANKS or grid.shape[-1] != rank:
        raise ValueError(
            f"grid has shape {grid.shape}, but must be (N, H, W, 2) or (N, D, H, W, 3) "
            "in either data format"
        )
    outs, _ = arguments.image_shape("grid", grid, rank, channels_first=False)

    def parse_in(channels_first: bool) -> GridSampleSpec:
        why = f", as grid has shape {grid.shape}"
        sizes, channels = arguments.image_shape("x", x, rank, channels_first, why)
        if grid.shape[0] != x.shape[0]:
            raise ShapeError(
                f"grid has shape {grid.shape}, but must have x's batch size, {x.shape[0]}"
            )
        arguments.check_sampled("x", sizes)
        arguments.check_image_size("the result for grid", outs, channels)
        return GridSampleSpec(sizes, *options, channels_first)

    return arguments.in_data_format(data_format, parse_in)


def parse_affine(theta: Array, size: object, align_corners: object) -> AffineGridSpec:
    arguments.array_type("theta", theta)
    if any(map(jax.export.is_symbolic_dim, theta.shape[1:])) or theta.shape[1:] not in [
        (rank, rank + 1) for rank in _RANKS
    ]:
        raise ValueError(f"theta has shape {theta.shape}, but must be (N, 2, 3) or (N, 3, 4)")
    rank, items = theta.shape[1], arguments.static("size", size)
    if isinstance(items, list) and len(items) != rank:
        raise ValueError(
            f"size={size!r} must have {rank} entries, as theta has shape {theta.shape}: "
            "it is spatial only, without the batch and the channels"
        )
    extents = arguments.extents("size", size, rank + 2)
    arguments.check_image_size(f"the result of size={extents}", extents, rank)
    arguments.check_table(f"size={extents}", 1, max(extents))
    return AffineGridSpec(extents, arguments.flag("align_corners", align_corners))
