"""Validation of deformable attention's arguments."""

import dataclasses

import jax

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array


@dataclasses.dataclass(frozen=True)
class AttentionSpec:
    levels: tuple[tuple[int, ...], ...]


def parse(value: Array, spatial_shapes: object, locations: Array, weights: Array) -> AttentionSpec:
    for name, array in (("value", value), ("locations", locations), ("weights", weights)):
        arguments.array_type(name, array)
        if any(map(jax.export.is_symbolic_dim, array.shape[1:])):
            raise TypeError(
                f"{name} has shape {array.shape}, but only its batch size may be symbolic"
            )
    pairs = arguments.static("spatial_shapes", spatial_shapes)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) for pair in pairs):
        raise TypeError(f"spatial_shapes must be a sequence of (H, W), got {spatial_shapes!r}")
    if not pairs:
        raise ValueError("spatial_shapes is empty, but there must be at least one level")
    levels = tuple(arguments.integers(f"spatial_shapes[{i}]", p, 2) for i, p in enumerate(pairs))
    for i, level in enumerate(levels):
        arguments.check_sampled(f"spatial_shapes[{i}]", level)

    pixels = sum(height * width for height, width in levels)
    if value.ndim != 4 or value.shape[1] != pixels:
        raise ValueError(
            f"value has shape {value.shape}, but must be (N, {pixels}, heads, D), "
            f"as spatial_shapes={levels} has {pixels} pixels"
        )
    batch, _, heads, depth = value.shape
    arguments.check_image_size("value", (pixels, heads), depth)
    shape = locations.shape
    if len(shape) != 6 or (shape[0], *shape[2:4], shape[5]) != (batch, heads, len(levels), 2):
        raise ValueError(
            f"locations has shape {shape}, but must be ({batch}, Q, {heads}, {len(levels)}, "
            "points, 2), with value's batch size and heads, and the levels of spatial_shapes"
        )
    if weights.shape != shape[:-1]:
        raise ValueError(
            f"weights has shape {weights.shape}, but must be {shape[:-1]}: one for each location"
        )
    arguments.check_table(f"locations of shape {shape}", shape[3] * shape[4], 1)
    arguments.check_image_size("locations", shape[1:-1], 2)
    arguments.check_image_size("the result for locations", shape[1:3], depth)
    return AttentionSpec(levels)
