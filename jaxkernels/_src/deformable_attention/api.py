"""Multi-scale deformable attention."""

from collections.abc import Sequence

import jax

from jaxkernels._src import dispatch
from jaxkernels._src.arguments import Array, Ints
from jaxkernels._src.deformable_attention import spec as specs
from jaxkernels._src.deformable_attention import xla

_deformable_attention = dispatch.operator("deformable_attention", xla.attend)


def deformable_attention(
    value: Array, spatial_shapes: Sequence[Ints] | Array, locations: Array, weights: Array
) -> jax.Array:
    """Deformable DETR's attention: for each query and head, a weighted sum of bilinear samples.

    Samples are those of `grid_sample` with its defaults, at `2 * locations - 1`. A NaN, infinite
    or huge location samples 0 and gets gradient 0.

    Args:
      value: `(N, S, heads, D)`: the levels one after another, each flattened row by row.
      spatial_shapes: `(H, W)` of each level, known when tracing. Their areas add up to `S`.
      locations: `(N, Q, heads, levels, points, 2)`, x first, of any float type. 0 and 1 are the
        outer edges of a level.
      weights: `(N, Q, heads, levels, points)`, of any float type. No softmax is applied.

    Returns:
      `(N, Q, heads * D)`, in `value`'s type.
    """
    spec = specs.parse(value, spatial_shapes, locations, weights)
    return _deformable_attention(spec, value, locations, weights)
