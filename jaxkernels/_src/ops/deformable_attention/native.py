"""Deformable attention on the native sampler. Each head is a group of the image."""

from collections.abc import Sequence

import numpy as np

from jaxkernels._src.native import kernel, shuffles
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, fma
from jaxkernels._src.ops.deformable_attention.spec import AttentionSpec
from jaxkernels._src.sampler.native import kernels, stencils


def _points(spec: AttentionSpec, locations: Ref, weights: Ref, *gradients: Ref) -> kernels.Points:
    batch, queries, heads, levels, points = weights.shape
    areas = np.prod(spec.levels, axis=1)
    # For each sample of a query: its level's height, width and first pixel.
    of_levels = np.stack([*np.transpose(spec.levels), np.cumsum(areas) - areas])
    geometry = kernel.table(np.repeat(of_levels, points, axis=1).astype(np.int32))

    def locate(
        image: Index, head: Index, query: Index, sample: Index, width: int
    ) -> tuple[stencils.Stencil, kernels.StoreGradients]:
        def own(field: Ref) -> Ref:
            shape = batch, queries, heads, levels * points, -1
            return field.reshape(*shape)[image, query, head, sample]

        # With one sample to a query, a vector runs along the queries.
        loaded = min(width, levels * points)
        height, across, first = (geometry[i, sample].load(loaded) for i in range(3))
        xy = own(locations).load(2 * width)
        y, x = xy[1::2], xy[::2]
        rows, columns = (
            stencils.taps(*stencils.drop_huge(fma(at, size.to_float(), -0.5)), size, pitch)
            for at, size, pitch in ((y, height, across), (x, across, 1))
        )
        rows = [tap._replace(offset=tap.offset + first) for tap in rows]

        def store(positions: Sequence[Value], scale: Value) -> None:
            dy, dx = positions[0] * height.to_float(), positions[1] * across.to_float()
            own(gradients[0]).store(shuffles.interleave([dx, dy]))
            own(gradients[1]).store(scale)

        return stencils.Stencil([rows, columns], [y, x], own(weights).load(width)), store

    return kernels.Points(levels * points, 4, locate)


def _by_head(array: Ref, locations: Ref) -> Ref:
    return array.reshape(*array.shape[:2], locations.shape[2], -1).transpose(0, 2, 1, 3)


def forward(spec: AttentionSpec, value: Ref, locations: Ref, weights: Ref, y: Ref) -> None:
    points = _points(spec, locations, weights)
    kernels.sample(points, _by_head(value, locations), _by_head(y, locations))


def transposed(spec: AttentionSpec, locations: Ref, weights: Ref, g: Ref, gradient: Ref) -> None:
    points = _points(spec, locations, weights)
    kernels.image_gradient(points, _by_head(g, locations), _by_head(gradient, locations))


def point_gradients(
    spec: AttentionSpec, value: Ref, locations: Ref, weights: Ref, g: Ref, *gradients: Ref
) -> None:
    points = _points(spec, locations, weights, *gradients)
    kernels.point_gradients(points, _by_head(value, locations), _by_head(g, locations))
