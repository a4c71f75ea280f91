"""The two halves of a deformable convolution: where each tap samples, and mixing the samples.

Output pixels are flat. Samples, or columns, are `(N, pixels, taps, offset groups, channels)`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, epilogue, sampling
from jaxkernels._src.deform_conv.spec import DeformSpec

# On CPU, a sum over the axis of taps took 220 ms where the unrolled one takes 2.3.
_MAX_UNROLLED_TAPS = 49


def grid(spec: DeformSpec) -> sampling.Grid:
    return sampling.Grid(tuple(axis.size for axis in spec.conv.axes), spec.offset_groups)


def locate(
    spec: DeformSpec, dtype: Any, start: Any, offset: jax.Array, mask: jax.Array | None = None
) -> tuple[list[jax.Array], jax.Array]:
    """Corner weights and rows, `(N, pixels, taps, offset groups)`, for the pixels from `start`."""
    axes = spec.conv.axes
    shape = (*offset.shape[:2], spec.offset_groups, spec.taps)
    pixels = jnp.unravel_index(start + jnp.arange(shape[1], dtype=jnp.int32), spec.conv.outs)
    taps = np.unravel_index(np.arange(spec.taps), spec.conv.kernel)
    bases = [
        (pixel * axis.stride - axis.low).astype(jnp.int32).reshape(1, -1, 1, 1)
        + (tap * axis.dilation).astype(np.int32).reshape(1, 1, -1, 1)
        for pixel, tap, axis in zip(pixels, taps, axes, strict=True)
    ]
    wide = arguments.accumulator(dtype)
    offset = offset.astype(np.promote_types(wide, arguments.accumulator(offset.dtype)))
    offset = offset.reshape(*shape, len(axes)).swapaxes(2, 3)
    weights, first = grid(spec).locate(bases, jnp.unstack(offset, axis=-1))
    weights = [weight.astype(wide) for weight in weights]
    if mask is not None:
        weights = [weight * mask.astype(wide).reshape(shape).swapaxes(2, 3) for weight in weights]
    return weights, first


def mix(spec: DeformSpec, columns: jax.Array, weight: jax.Array) -> jax.Array:
    """The sums, `(N, pixels, out)`, of `columns` times a channels-last `weight`."""
    conv = spec.conv
    channels = conv.in_channels // conv.groups
    columns = columns.reshape(*columns.shape[:3], conv.groups, channels)
    weight = weight.astype(columns.dtype).reshape(spec.taps, channels, conv.groups, -1)
    if conv.groups == 1:
        columns = columns.reshape(*columns.shape[:2], spec.taps * channels)
        return jnp.dot(columns, weight.reshape(-1, conv.out_channels), precision=conv.precision)
    if channels == 1 and spec.taps <= _MAX_UNROLLED_TAPS:
        repeated = jnp.repeat(columns[..., 0], weight.shape[-1], axis=-1)
        taps = zip(jnp.unstack(repeated, axis=2), weight.reshape(spec.taps, 1, 1, -1), strict=True)
        sums: jax.Array = functools.reduce(jnp.add, (values * factors for values, factors in taps))
    else:
        sums = jnp.einsum("nptgc,tcgo->npgo", columns, weight, precision=conv.precision)
    return sums.reshape(*columns.shape[:2], conv.out_channels)


def finish(
    spec: DeformSpec, sums: jax.Array, bias: jax.Array | None, slope: Any, dtype: Any
) -> jax.Array:
    """The channels-last result, from the sums of `mix`."""
    conv = dataclasses.replace(spec.conv, channels_first=False)
    image = sums.reshape(sums.shape[0], *conv.outs, conv.out_channels)
    return epilogue.finish(conv, image, bias, slope, dtype)
