"""The two halves of a deformable convolution: where each tap samples, and mixing the samples.

Output pixels are flat. Samples, or columns, are `(N, pixels, taps, offset groups, channels)`.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays, dispatch
from jaxkernels._src.ops.conv import activations, operands
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.sampler import stencils

# On CPU, a sum over the axis of taps took 220 ms where the unrolled one takes 2.3.
_MAX_UNROLLED_TAPS = 49


def neighbours(
    spec: DeformSpec, dtype: Any, first: Any, offset: jax.Array, mask: jax.Array | None = None
) -> tuple[Sequence[tuple[jax.Array, jax.Array, jax.Array]], jax.Array]:
    """For the pixels from `first`: each axis's arguments to `stencils.side`, and `nan_or_zero`.

    Weights and cells are `(N, 2, pixels, taps, offset groups)`. An offset is never added to its
    pixel as a float, so it keeps all its bits however wide the image.
    """
    axes = spec.conv.axes
    shape = (offset.shape[0], 1, offset.shape[1], spec.offset_groups, spec.taps)
    pixels = jnp.unravel_index(first + jnp.arange(shape[2], dtype=jnp.int32), spec.conv.outs)
    taps = np.unravel_index(np.arange(spec.taps), spec.conv.kernel)
    offset = offset.astype(arguments.accumulation_dtype(dtype, offset.dtype))
    offsets = jnp.unstack(offset.reshape(*shape, len(axes)).swapaxes(3, 4), axis=-1)
    sides: list[tuple[jax.Array, jax.Array, jax.Array]] = []
    for axis, pixel, tap, shift in zip(axes, pixels, taps, offsets, strict=True):
        shift, near = stencils.drop_huge(shift)
        weight, cell = stencils.taps(shift, "linear")
        weight = weight.astype(dtype)
        if mask is not None and not sides:
            weight *= mask.astype(dtype).reshape(shape).swapaxes(3, 4)
        cell += arrays.along((pixel * axis.stride - axis.low).astype(jnp.int32), 2, 5)
        cell += arrays.along((tap * axis.dilation).astype(np.int32), 3, 5)
        sides.append((weight, cell, near))
    return sides, stencils.nan_or_zero(offsets).astype(dtype)


def locate(spec: DeformSpec, dtype: Any, first: Any, *fields: jax.Array) -> stencils.Stencil:
    """The stencil, in an image that has a row for each pixel and offset group."""
    sizes = [*(axis.size for axis in spec.conv.axes), spec.offset_groups]
    axes, nan = neighbours(spec, dtype, first, *fields)
    *sides, last = (
        stencils.side(*side, sizes[i], math.prod(sizes[i + 1 :])) for i, side in enumerate(axes)
    )
    group = arrays.along(jnp.arange(spec.offset_groups, dtype=jnp.int32), 4, 5)
    return stencils.combine([*sides, last._replace(offset=last.offset + group)], dtype, nan)


def mix(spec: DeformSpec, dtype: Any, columns: jax.Array, weight: jax.Array) -> jax.Array:
    """The sums, `(N, pixels, out)`, of wide `columns` times a wide channels-last `weight`.

    At the default precision, an accelerator's matrix unit gets both in `dtype`, which is `x`'s.
    """
    conv = spec.conv
    channels = conv.in_channels // conv.groups
    weight = weight.reshape(spec.taps, channels, conv.groups, -1)

    def product(columns: jax.Array, weight: jax.Array, sum_type: Any = None) -> jax.Array:
        options = {"precision": conv.precision, "preferred_element_type": sum_type}
        if conv.groups == 1:
            columns = columns.reshape(*columns.shape[:2], spec.taps * channels)
            return jnp.dot(columns, weight.reshape(-1, conv.out_channels), **options)
        columns = columns.reshape(*columns.shape[:3], conv.groups, channels)
        sums = jnp.einsum("nptgc,tcgo->npgo", columns, weight, **options)
        return sums.reshape(*columns.shape[:2], conv.out_channels)

    def rounded(columns: jax.Array, weight: jax.Array) -> jax.Array:
        # Without the barrier, XLA would widen the columns' gradient before it stores that.
        columns = lax.optimization_barrier(columns.astype(dtype))
        return operands.with_wide_sums(product, columns, weight.astype(dtype))

    if channels == 1 < conv.groups and spec.taps <= _MAX_UNROLLED_TAPS:
        repeated = jnp.repeat(columns.reshape(*columns.shape[:3], conv.groups), weight.shape[-1], 3)
        taps = zip(jnp.unstack(repeated, axis=2), weight.reshape(spec.taps, 1, 1, -1), strict=True)
        sums: jax.Array = functools.reduce(jnp.add, (values * factors for values, factors in taps))
        return sums
    if dtype == columns.dtype or not operands.may_round(conv.precision):
        return product(columns, weight)
    return dispatch.by_platform(columns, weight, cpu=product, default=rounded)


def finish(
    spec: DeformSpec, sums: jax.Array, bias: jax.Array | None, slope: Any, dtype: Any
) -> jax.Array:
    """The channels-last result, from the sums of `mix`."""
    conv = spec.conv
    image = sums.reshape(sums.shape[0], *conv.outs, conv.out_channels)
    return activations.finish(conv, image, bias, slope, dtype)
