"""Multi-scale deformable attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Ints
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.deformable_attention import native, xla
from jaxkernels._src.ops.deformable_attention import spec as specs
from jaxkernels._src.pallas import backends

_NAME = "deformable_attention"


def _compute(static: tuple[specs.AttentionSpec, str | None], *arrays: jax.Array) -> jax.Array:
    spec, implementation = static
    if backends.is_pallas(implementation):
        from jaxkernels._src.ops.deformable_attention import gpu

        return backends.run(_NAME, implementation, {"gpu": gpu}, xla.attend, spec, *arrays)
    value, *points = arrays
    result = jax.ShapeDtypeStruct((*points[0].shape[:2], math.prod(value.shape[2:])), value.dtype)
    kernels = Kernels(_NAME, implementation, native, spec)
    return kernels.sampler(functools.partial(xla.attend, spec), result, [value], points)


_deformable_attention = dispatch.operator(_NAME, _compute)


@arguments.unwrapping
def deformable_attention(
    value: Array,
    spatial_shapes: Sequence[Ints] | Array,
    locations: Array,
    weights: Array,
    *,
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """Deformable DETR's attention: for each query and head, a weighted sum of bilinear samples.

    From [Zhu et al., 2020](https://arxiv.org/abs/2010.04159):

        y[q, h] = sum over l, p of weights[q, h, l, p] * sample(value[l, h], locations[q, h, l, p])

    Samples are those of `grid_sample` with its defaults, at `2 * locations - 1`. A NaN location
    makes its head's result NaN, and an infinite or huge one samples 0. Both get gradient 0.

    Args:
      value: `(N, S, heads, D)`: the levels one after another, each flattened row by row.
      spatial_shapes: `(H, W)` of each level, known when tracing. Their areas add up to `S`.
      locations: `(N, Q, heads, levels, points, 2)`, x first, of any float dtype. 0 and 1 are the
        outer edges of a level.
      weights: `(N, Q, heads, levels, points)`, of any float dtype. No softmax is applied.
      implementation: `"native"` for the compiled CPU kernel, `"pallas"` for the GPU's,
        `"interpret_gpu"` for that in an interpreter, or `"xla"`. `None` takes the CPU kernel where
        it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(N, Q, heads * D)`, in `value`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> value = jnp.array([0.0, 10.0]).reshape(1, 2, 1, 1)
      >>> centre, weights = jnp.full((1, 1, 1, 1, 1, 2), 0.5), jnp.ones((1, 1, 1, 1, 1))
      >>> jk.deformable_attention(value, [(1, 2)], centre, weights).tolist()
      [[[5.0]]]
    """
    spec = specs.parse(value, spatial_shapes, locations, weights)
    backend = dispatch.parse_implementation(_NAME, implementation, "native", "pallas")
    return _deformable_attention((spec, backend), value, locations, weights)
