"""Validation of the arguments of `grid_sample` and of the grids."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
    dtype: np.dtype[Any]


def parse(
    x: Array,
    grid: Array,
    method: object,
    boundary: object,
    align_corners: object,
    data_format: object,
) -> GridSampleSpec:
    arguments.array_type("grid", grid)
    options = (
        arguments.choice("method", method, ("nearest", "linear", "cubic")),
        arguments.choice("boundary", boundary, ("zeros", "border", "reflection")),
        arguments.flag("align_corners", align_corners),
    )
    arguments.pixel_type(arguments.names().x, x, nearest=options[0] == "nearest")
    rank = grid.ndim - 2
    if rank not in _RANKS or grid.shape[-1] != rank:
        raise ValueError(
            f"grid has shape {grid.shape}, but must be (N, H, W, 2) or (N, D, H, W, 3) "
            "in either data format"
        )
    outs, _ = arguments.image_shape("grid", grid, rank, channels_first=False)

    def parse_in(channels_first: bool) -> GridSampleSpec:
        name, why = arguments.names().x, f", as grid has shape {grid.shape}"
        sizes, channels = arguments.image_shape(name, x, rank, channels_first, why)
        if grid.shape[0] != x.shape[0]:
            raise ShapeError(
                f"grid has shape {grid.shape}, but must have {name}'s batch size, {x.shape[0]}"
            )
        arguments.check_sampled(name, sizes)
        arguments.check_image_size("the result for grid", outs, channels)
        return GridSampleSpec(sizes, *options, channels_first)

    return arguments.in_data_format(data_format, parse_in)


def parse_fill(spec: GridSampleSpec, x: Array, fill: object) -> Array | None:
    """A vector of one value or of one for each channel, or `None` if all are known to be 0."""
    values: Any = fill
    dtype = arguments.pixel_type("x", x, nearest=True)
    if not isinstance(fill, jax.core.Tracer):
        items = arguments.static("fill", fill)
        numbers = items if isinstance(items, list) else [items]
        if dtype.kind == "b":
            numbers = [int(item) if isinstance(item, bool) else item for item in numbers]
        if not all(arguments.is_int(item) or isinstance(item, float) for item in numbers):
            raise TypeError(f"fill must be a number or a sequence of numbers, got {fill!r}")
        values = _known_fill(numbers, dtype)
    channels = x.shape[1 if spec.channels_first else -1]
    if values.shape not in ((), (1,), (channels,)):
        raise ValueError(
            f"fill has shape {values.shape}, but must be a number, or one for each of x's "
            f"{channels} channels"
        )
    if isinstance(values, np.ndarray) and not values.any():
        return None
    if values.dtype != dtype:
        arguments.array_type("fill", values, integers=True)
    if spec.boundary != "zeros":
        raise ValueError(f"fill is read only with boundary='zeros', got {spec.boundary!r}")
    vector: Array = values.reshape(-1)
    return vector


def _known_fill(numbers: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.kind not in "iub":
        finite = (arguments.real("fill", n) if abs(n) < np.inf else n for n in numbers)
        return np.array(list(finite), np.float64)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not all(low <= number <= high and number % 1 == 0 for number in numbers):
        raise ValueError(f"fill must be whole and fit x's type, {dtype}; got {numbers}")
    return np.array([int(number) for number in numbers], dtype)


def _grid_type(dtype: Any) -> np.dtype[Any]:
    name = jnp.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    name = arguments.choice("dtype", name, ("float16", "bfloat16", "float32", "float64"))
    return np.dtype(jax.dtypes.canonicalize_dtype(jnp.dtype(name)))


def _grid_spec(extents: tuple[int, ...], align_corners: object, dtype: object) -> AffineGridSpec:
    arguments.check_image_size(f"the result of size={extents}", extents, len(extents))
    arguments.check_table(f"size={extents}", 1, max(extents))
    corners = arguments.flag("align_corners", align_corners)
    return AffineGridSpec(extents, corners, _grid_type(dtype))


def parse_perspective(
    matrix: Array, size: object, align_corners: object, dtype: object
) -> AffineGridSpec:
    arguments.array_type("matrix", matrix)
    if matrix.shape[-2:] != (3, 3):
        raise ValueError(f"matrix has shape {matrix.shape}, but must be (..., 3, 3)")
    extents = arguments.integers("size", arguments.extents("size", size, 4), 2)
    return _grid_spec(extents, align_corners, dtype)


def parse_affine(
    theta: Array, size: object, align_corners: object, dtype: object = None
) -> AffineGridSpec:
    wide = arguments.accumulation_dtype(arguments.array_type("theta", theta))
    if any(map(jax.export.is_symbolic_dim, theta.shape[-2:])) or theta.shape[-2:] not in [
        (rank, rank + 1) for rank in _RANKS
    ]:
        raise ValueError(f"theta has shape {theta.shape}, but must be (..., 2, 3) or (..., 3, 4)")
    rank, items = theta.shape[-2], arguments.static("size", size)
    if isinstance(items, list) and len(items) != rank:
        raise ValueError(
            f"size={size!r} must have {rank} entries, as theta has shape {theta.shape}: "
            "it is spatial only, without the batch and the channels"
        )
    extents = arguments.extents("size", size, rank + 2)
    return _grid_spec(extents, align_corners, wide if dtype is None else dtype)
