"""Validation of the arguments of `roi_align` and `multiscale_roi_align`."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array

# A box with a scaled coordinate this large gives zeros: float32 no longer tells its pixels apart.
HUGE = 2.0**24
# Beyond an image's extent, the most adaptive samples of a bin that are visited along that axis.
SPARE_SAMPLES = 6
# The batch index of a box that only fills up an array, and gives zeros.
PADDING = -1
# In its place, marks a box that gives NaN: it holds one, or its image or level does not exist.
INVALID = -2
# The FPN paper pools a box with the area of a square of this side at this scale, and each doubling
# of the side one level higher. torchvision adds this many levels before it rounds down.
_CANONICAL_SIDE, _CANONICAL_SCALE, _LEVEL_MARGIN = 224, 1 / 16, 1e-6
# Anything longer is data that was passed in a pyramid's place.
_MAX_LEVELS = 64


@dataclasses.dataclass(frozen=True)
class RoiSpec:
    sizes: tuple[int, ...]
    outs: tuple[int, ...]
    spatial_scale: float
    sampling_ratio: int | None
    aligned: bool
    reduction: str
    channels_first: bool
    # With "max", ONNX's rule: the largest of the samples' weighted corners, not of their sums.
    max_of_corners: bool = False

    def __post_init__(self) -> None:
        # The steps of an adaptive bin are counted in int32.
        steps = math.prod(size + SPARE_SAMPLES for size in self.sizes)
        steps *= 4 if self.max_of_corners else 1
        if self.sampling_ratio is None and steps > arguments.MAX_IMAGE_ELEMENTS:
            raise ValueError(
                f"in an image of {self.sizes}, a bin could take 2**31 samples or more; "
                "give a fixed sampling_ratio"
            )


@dataclasses.dataclass(frozen=True)
class PyramidSpec:
    """The levels, finest first. They differ only in `sizes` and `spatial_scale`."""

    levels: tuple[RoiSpec, ...]

    def least_areas(self) -> list[float]:
        """For each level after the first, the area from which a box is pooled there or higher."""
        doublings = (round(math.log2(_CANONICAL_SCALE / s.spatial_scale)) for s in self.levels[1:])
        return [(_CANONICAL_SIDE * 2 ** (count - _LEVEL_MARGIN)) ** 2 for count in doublings]


def _check_one_for_each_box(name: str, indices: Array, boxes: Array) -> None:
    arguments.index_type(name, indices)
    if indices.shape != boxes.shape[:1]:
        raise ValueError(
            f"{name} has shape {indices.shape}, but must be {boxes.shape[:1]}: one for each box"
        )


def _check_range(name: str, indices: Array, count: int, of_what: str) -> None:
    if not isinstance(indices, jax.core.Tracer):
        known = np.asarray(indices)
        if (stray := known[(known < PADDING) | (known >= count)]).size:
            raise ValueError(
                f"{name} holds {stray[0]}, but must lie in [0, {count}), {of_what}, "
                f"or be {PADDING} for a padding box"
            )


def _check_boxes(boxes: Array, batch_indices: Array) -> None:
    name = arguments.names().boxes
    arguments.array_type(name, boxes)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(
            f"{name} has shape {boxes.shape}, but must be (K, 4), as x1, y1, x2, y2; "
            "each box's image goes in batch_indices"
        )
    if not jax.export.is_symbolic_dim(boxes.shape[0]):
        arguments.check_int32(f"the number of {name}", boxes.shape[:1])
    _check_one_for_each_box("batch_indices", batch_indices, boxes)


def _check_batch(name: str, batch: int, pixels: int, batch_indices: Array) -> None:
    if jax.export.is_symbolic_dim(batch):
        return
    if batch * pixels > arguments.MAX_IMAGE_ELEMENTS:
        raise ValueError(
            f"{name} has {batch} images of {pixels} pixels, "
            "but may hold at most 2**31 - 1 pixels in all"
        )
    _check_range("batch_indices", batch_indices, batch, f"{name}'s batch size")


def parse(
    x: Array,
    boxes: Array,
    batch_indices: Array,
    size: object,
    spatial_scale: object,
    sampling_ratio: object,
    aligned: object,
    reduction: object,
    data_format: object,
    name: str | None = None,
) -> RoiSpec:
    name = name or arguments.names().x
    arguments.array_type(name, x)
    _check_boxes(boxes, batch_indices)
    outs = arguments.integers("size", arguments.extents("size", size, 4), 2)
    scale = arguments.real("spatial_scale", spatial_scale)
    if scale <= 0:
        raise ValueError(f"spatial_scale must be positive, got {scale}")
    ratio = None
    if sampling_ratio is not None:
        ratio = arguments.integer("sampling_ratio", sampling_ratio, minimum=None)
        if not 1 <= ratio <= 2**14:
            raise ValueError(
                f"sampling_ratio must be from 1 to 2**14, or None to adapt to each box; got {ratio}"
            )
    options = (
        arguments.flag("aligned", aligned),
        arguments.choice("reduction", reduction, ("avg", "max")),
    )

    def parse_in(channels_first: bool) -> RoiSpec:
        sizes, channels = arguments.image_shape(name, x, 2, channels_first)
        arguments.check_sampled(name, sizes)
        arguments.check_image_size(f"the result of {arguments.names().size}={outs}", outs, channels)
        _check_batch(name, x.shape[0], math.prod(sizes), batch_indices)
        return RoiSpec(sizes, outs, scale, ratio, *options, channels_first)

    return arguments.in_data_format(data_format, parse_in)


def _scales(spatial_scales: object, count: int) -> list[float]:
    items = arguments.static("spatial_scales", spatial_scales)
    if not isinstance(items, list) or len(items) != count:
        raise ValueError(
            f"spatial_scales must be a sequence with one number for each of the {count} features, "
            f"got {spatial_scales!r}"
        )
    scales = [arguments.real("spatial_scales", item) for item in items]
    if min(scales) < np.finfo(np.float32).tiny or any(a < b for a, b in itertools.pairwise(scales)):
        raise ValueError(
            f"spatial_scales must be positive and run from the finest level to the coarsest, "
            f"as (1 / 4, 1 / 8) does; got {spatial_scales!r}"
        )
    return scales


def pyramid(features: object) -> list[Array]:
    """The levels' arrays, as a list."""
    if not isinstance(features, Sequence):
        raise TypeError(f"features must be a sequence of arrays, got {type(features).__name__}")
    if not 1 <= len(features) <= _MAX_LEVELS:
        raise ValueError(f"features must have 1 to {_MAX_LEVELS} levels, got {len(features)}")
    return [arguments.unwrapped(level) for level in features]


def parse_pyramid(
    features: Sequence[Array],
    boxes: Array,
    batch_indices: Array,
    levels: Array | None,
    size: object,
    spatial_scales: object,
    sampling_ratio: object,
    aligned: object,
    data_format: object,
) -> PyramidSpec:
    options = sampling_ratio, aligned, "avg", data_format
    scales = _scales(spatial_scales, len(features))
    specs = tuple(
        parse(x, boxes, batch_indices, size, scale, *options, name=f"features[{i}]")
        for i, (x, scale) in enumerate(zip(features, scales, strict=True))
    )

    def check_alike(channels_first: bool) -> None:
        axis = 1 if channels_first else -1
        if len({(x.shape[0], x.shape[axis]) for x in features}) > 1:
            raise arguments.ShapeError(
                f"features has the shapes {[x.shape for x in features]}, but all levels must have "
                "one batch size and one number of channels"
            )

    arguments.in_data_format(data_format, check_alike)
    if len(types := {arguments.array_type("features", x).name for x in features}) > 1:
        raise TypeError(f"features has the types {sorted(types)}, but all levels must have one")
    pixels = sum(math.prod(spec.sizes) for spec in specs)
    _check_batch("features", features[0].shape[0], pixels, batch_indices)
    if levels is not None:
        _check_one_for_each_box("levels", levels, boxes)
        _check_range("levels", levels, len(features), "the number of features")
    return PyramidSpec(specs)
