"""Max pooling that also says where each maximum was, and unpooling, which puts it back.

An index is an int32 position, flat within one image's spatial axes.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkernels._src import dispatch
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.pool import gathered, tables, unpool, unpool_spec, winners
from jaxkernels._src.pool import spec as specs
from jaxkernels._src.windows import Padding


def _indexed(
    spec: specs.PoolSpec | specs.AdaptiveSpec, x: jax.Array
) -> tuple[jax.Array, jax.Array]:
    taps = (
        tables.sliding(spec)
        if isinstance(spec, specs.PoolSpec)
        else tables.adaptive(spec, average=False)
    )
    y, found = gathered.maximum_with_winners(x, taps)
    return y, jnp.where(found == winners.NONE, -1, found)


_max_pool_with_indices = dispatch.operator("max_pool_with_indices", _indexed)
_adaptive_max_pool_with_indices = dispatch.operator("adaptive_max_pool_with_indices", _indexed)
_max_unpool = dispatch.operator("max_unpool", unpool.place)


def max_pool_with_indices(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: str = "channels_last",
) -> tuple[jax.Array, jax.Array]:
    """`max_pool`, and the position of each maximum.

    Returns:
      The maxima, and int32 indices of the same shape. An index is flat within the spatial axes of
      one image, as in PyTorch. It is that of the first of equal elements, and -1 for a window with
      no real element.
    """
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return _max_pool_with_indices(spec, x)


def adaptive_max_pool_with_indices(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> tuple[jax.Array, jax.Array]:
    """`adaptive_max_pool` with the indices of `max_pool_with_indices`, for the front ends."""
    spec = specs.parse_adaptive(x, size, data_format, integers=True)
    return _adaptive_max_pool_with_indices(spec, x)


def max_unpool(
    x: Array, indices: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> jax.Array:
    """Puts each element of `x` at its index in an image of zeros.

    Of elements with the same index, the last is kept and alone gets the gradient.

    Args:
      x: `(N, *spatial, C)`, of a float or integer type.
      indices: integers of `x`'s shape, as from `max_pool_with_indices`. An element with index -1
        is dropped. Any other index outside the image is an error, or is dropped if it is traced.
      size: the spatial extents of the result.
      data_format: `"channels_last"`, or `"channels_first"` for `(N, C, *spatial)`.
    """
    return _max_unpool(unpool_spec.parse(x, indices, size, data_format), x, indices)
