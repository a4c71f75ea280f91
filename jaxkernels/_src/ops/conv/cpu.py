"""Convolution on XLA's CPU compiler, for programs that the native kernels cannot serve.

It is `lax`'s convolution, but for the three kinds that XLA runs 3 to 400 times slower than it need:
depthwise, 3-D, and a grouped weight's gradient. Arrays are channels-last, and the batch stays the
leading axis, so that it can stay sharded.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, arrays
from jaxkernels._src.ops.conv import xla
from jaxkernels._src.ops.conv.spec import ConvSpec
from jaxkernels._src.ops.conv.xla import Window

# Compiling grows with the taps that are written out, and so does a padded copy with its padding.
_MAX_UNROLLED, _MAX_GROWTH = 125, 4


def _padded(x: jax.Array, windows: Sequence[Window]) -> jax.Array:
    """`x` with the padding and the input dilation of its leading axes, in the type of the sums."""
    x = x.astype(arguments.accumulation_dtype(x.dtype))
    edges = [(0, 0, 0), *((w.low, w.high, w.input_dilation - 1) for w in windows)]
    return lax.pad(x, x.dtype.type(0), edges + [(0, 0, 0)] * (x.ndim - len(edges)))


def _outs(x: jax.Array, kernel: Sequence[int], windows: Sequence[Window]) -> list[int]:
    return [w.out(size, k) for w, size, k in zip(windows, x.shape[1:], kernel, strict=False)]


def _is_mostly_padding(x: jax.Array, windows: Sequence[Window]) -> bool:
    sizes = [size * w.input_dilation for size, w in zip(x.shape[1:], windows, strict=False)]
    padded = math.prod(size + w.low + w.high for size, w in zip(sizes, windows, strict=True))
    return padded > _MAX_GROWTH * math.prod(sizes)


def _under_tap(
    padded: jax.Array,
    tap: Sequence[int | jax.Array],
    outs: Sequence[int],
    windows: Sequence[Window],
) -> jax.Array:
    """What one tap of the leading axes reads for every output."""
    for axis, (i, out, w) in enumerate(zip(tap, outs, windows, strict=False), start=1):
        start, length = i * w.dilation, (out - 1) * w.stride + 1
        if not isinstance(start, int):
            padded, start = lax.dynamic_slice_in_dim(padded, start, length, axis), 0
        padded = lax.slice_in_dim(padded, start, start + length, w.stride, axis)
    return padded


def convolve(
    spec: ConvSpec, x: jax.Array, weight: jax.Array, windows: Sequence[Window]
) -> jax.Array:
    """As `xla.convolve`."""
    kernel, outs = weight.shape[:-2], _outs(x, weight.shape[:-2], windows)
    is_depthwise = spec.groups == weight.shape[-1] and weight.shape[-2] == 1
    if is_depthwise and math.prod(kernel) <= _MAX_UNROLLED and not _is_mostly_padding(x, windows):
        padded = _padded(x, windows)
        terms = (
            _under_tap(padded, tap, outs, windows)
            * arrays.along(weight[tap], -1, x.ndim).astype(padded.dtype)
            for tap in np.ndindex(kernel)
        )
        total: jax.Array = functools.reduce(jnp.add, terms)
        return total
    if len(windows) < 3 or _is_mostly_padding(x, windows[:1]):
        return xla.convolve(spec, x, weight, windows)
    padded = _padded(x, windows[:1])

    def add_frames(sums: jax.Array, tap: jax.Array) -> tuple[jax.Array, None]:
        frames = lax.collapse(_under_tap(padded, [tap], outs, windows), 0, 2)
        plane = jnp.asarray(weight, padded.dtype)[tap]
        return sums + xla.convolve(spec, frames, plane, windows[1:]).reshape(sums.shape), None

    zeros = jnp.zeros_like(padded, shape=(x.shape[0], *outs, weight.shape[-1]))
    return lax.scan(add_frames, zeros, jnp.arange(kernel[0], dtype=jnp.int32))[0]


def weight_gradient(
    spec: ConvSpec, x: jax.Array, g: jax.Array, windows: Sequence[Window]
) -> jax.Array:
    """As `xla.weight_gradient`."""
    looped = windows if spec.groups > 1 else windows[:-2]
    if not looped or _is_mostly_padding(x, looped):
        return (_dense_gradient if spec.groups == 1 else xla.weight_gradient)(spec, x, g, windows)
    padded, inputs = _padded(x, looped), spec.in_channels // spec.groups

    def of_tap(tap: jax.Array) -> jax.Array:
        under = _under_tap(padded, list(tap), spec.outs, looped)
        if spec.groups == 1:
            frames, cotangents = (lax.collapse(array, 0, 2) for array in (under, g))
            return _dense_gradient(spec, frames, cotangents, windows[1:])[None]
        if spec.groups == spec.in_channels == spec.out_channels:
            # Images are added after the loop, so that a sharded batch communicates once.
            return (under * g).sum(range(1, g.ndim - 1))
        a, b = (
            v.reshape(math.prod(v.shape[:-1]), spec.groups, v.shape[-1] // spec.groups)
            for v in (under, g)
        )
        return jnp.einsum("pgc,pgo->cgo", a, b, precision=spec.precision)[None]

    taps = np.array(list(np.ndindex(spec.kernel[: len(looped)])), np.int32)
    sums: jax.Array = lax.map(of_tap, taps).sum(1)
    return sums.reshape(*spec.kernel, inputs, spec.out_channels)


def _dense_gradient(
    spec: ConvSpec, x: jax.Array, g: jax.Array, windows: Sequence[Window]
) -> jax.Array:
    """The convolution of `x` by `g`, with the batch in the channels' place.

    The axes are moved here, because inside a loop or a conditional XLA does not move them, and
    then runs scalar code that is 20 times slower.
    """
    swapped = [w._replace(stride=w.dilation, dilation=w.stride) for w in windows]
    sums = xla.convolve(spec, x.swapaxes(0, -1), jnp.moveaxis(g, 0, -2), swapped)
    return jnp.moveaxis(sums[:, *map(slice, spec.kernel[-len(windows) :])], 0, -2)
