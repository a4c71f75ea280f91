"""Validation of `roi_align`'s arguments."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array

# A box with a scaled coordinate this large gives zeros: float32 no longer tells its pixels apart.
HUGE = 2.0**24
# Beyond an image's extent, the most adaptive samples of a bin that are visited along that axis.
SPARE_SAMPLES = 6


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


def _check_boxes(boxes: Array, batch_indices: Array) -> None:
    arguments.array_type("boxes", boxes)
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise ValueError(
            f"boxes has shape {boxes.shape}, but must be (K, 4), as x1, y1, x2, y2; "
            "each box's image goes in batch_indices"
        )
    if not jax.export.is_symbolic_dim(boxes.shape[0]):
        arguments.check_int32("the number of boxes", boxes.shape[:1])
    if hasattr(batch_indices, "dtype") and not jnp.issubdtype(batch_indices.dtype, jnp.integer):
        raise TypeError(
            f"batch_indices has type {batch_indices.dtype}, but must be an integer type"
        )
    arguments.array_type("batch_indices", batch_indices, integers=True)
    if batch_indices.shape != boxes.shape[:1]:
        raise ValueError(
            f"batch_indices has shape {batch_indices.shape}, but must be {boxes.shape[:1]}: "
            "one for each box"
        )


def _check_batch(batch: int, sizes: tuple[int, ...], batch_indices: Array) -> None:
    if jax.export.is_symbolic_dim(batch):
        return
    if batch * math.prod(sizes) > arguments.MAX_IMAGE_ELEMENTS:
        raise ValueError(
            f"x has {batch} images of {sizes}, but may hold at most 2**31 - 1 pixels in all"
        )
    if not isinstance(batch_indices, jax.core.Tracer):
        indices = np.asarray(batch_indices)
        if (stray := indices[(indices < 0) | (indices >= batch)]).size:
            raise ValueError(
                f"batch_indices holds {stray[0]}, but must lie in [0, {batch}), x's batch size"
            )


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
) -> RoiSpec:
    arguments.array_type("x", x)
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
        sizes, channels = arguments.image_shape("x", x, 2, channels_first)
        arguments.check_sampled("x", sizes)
        arguments.check_image_size(f"the result of size={outs}", outs, channels)
        _check_batch(x.shape[0], sizes, batch_indices)
        return RoiSpec(sizes, outs, scale, ratio, *options, channels_first)

    return arguments.in_data_format(data_format, parse_in)
