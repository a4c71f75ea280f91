"""Deformable attention in NumPy float64, one image, head and level at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxkernels._src import arguments, reference_utils
from jaxkernels._src.arguments import Array, Ints
from jaxkernels._src.ops.deformable_attention import spec as specs
from jaxkernels._src.reference_utils import Float64, widen


@arguments.unwrapping
@np.errstate(invalid="ignore", over="ignore")
def deformable_attention(
    value: Array, spatial_shapes: Sequence[Ints] | Array, locations: Array, weights: Array
) -> Float64:
    """Reference for `jaxkernels.deformable_attention`."""
    spec = specs.parse(value, spatial_shapes, locations, weights)
    values, points, factors = widen(value), widen(locations), widen(weights)
    (batch, _, heads, depth), queries = value.shape, locations.shape[1]
    sums = np.zeros((batch, queries, heads, depth))
    for level, (height, width) in enumerate(spec.levels):
        images, values = np.split(values, [height * width], axis=1)
        for n, head in np.ndindex(batch, heads):
            image = images[n, :, head].reshape(height, width, depth)
            x, y = np.moveaxis(points[n, :, head, level], -1, 0)
            samples = sum(reference_utils.weighted_taps(image, [y * height - 0.5, x * width - 0.5]))
            samples = np.where((np.isnan(x) | np.isnan(y))[..., None], np.nan, samples)
            sums[n, :, head] += (factors[n, :, head, level, :, None] * samples).sum(axis=1)
    return sums.reshape(batch, queries, heads * depth)
