"""Portable convolution and transposed convolution of any rank, on `conv_general_dilated`."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, data_format
from jaxkernels._src.ops.conv.spec import PAD_MODES, ConvSpec
from jaxkernels._src.windows import Sliding


class Window(NamedTuple):
    """One axis of a call of `lax`'s convolution. Its padding is not negative."""

    stride: int
    dilation: int
    low: int
    high: int
    input_dilation: int = 1

    def out(self, size: int, kernel: int) -> int:
        padded = (size - 1) * self.input_dilation + 1 + self.low + self.high
        return (padded - (kernel - 1) * self.dilation - 1) // self.stride + 1


def convolve(
    spec: ConvSpec, x: jax.Array, weight: jax.Array, windows: Sequence[Window]
) -> jax.Array:
    """The wide sums, channels-last."""
    spatial = "DHW"[-len(windows) :]
    return lax.conv_general_dilated(
        x,
        weight,
        [w.stride for w in windows],
        [(w.low, w.high) for w in windows],
        lhs_dilation=[w.input_dilation for w in windows],
        rhs_dilation=[w.dilation for w in windows],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=spec.groups,
        precision=spec.precision,
        preferred_element_type=arguments.accumulation_dtype(x.dtype),
    )


def weight_gradient(
    spec: ConvSpec, x: jax.Array, g: jax.Array, windows: Sequence[Window]
) -> jax.Array:
    """That of `convolve`, for `x` and a cotangent of the sums' type."""
    shape = (*spec.kernel[-len(windows) :], spec.in_channels // spec.groups, spec.out_channels)
    _, pull = jax.vjp(lambda w: convolve(spec, x, w, windows), jnp.zeros_like(x, shape=shape))
    gradient: jax.Array = pull(g)[0]
    return gradient


def sums(
    spec: ConvSpec,
    x: jax.Array,
    weight: jax.Array,
    *,
    transposed: bool,
    form: Callable[..., jax.Array] = convolve,
) -> jax.Array:
    """The wide sums in the caller's format. With `transposed`, `x` has the output's shape."""
    x = data_format.to_channels_last(x, spec.channels_first)
    weight = data_format.weight_to_channels_last(weight, spec.channels_first)
    if transposed:
        y = _transposed_sums(spec, x, weight, form)
    else:
        x, windows = with_windows(spec, x)
        y = form(spec, x, weight, windows)
    return data_format.from_channels_last(y, spec.channels_first)


def with_boundary(spec: ConvSpec, x: jax.Array, channels_first: bool) -> jax.Array:
    """`x`, padded with what the boundary reads."""
    edges = [(max(axis.low, 0), max(axis.high, 0)) for axis in spec.axes]
    edges.insert(0 if channels_first else len(edges), (0, 0))
    return jnp.pad(x, [(0, 0), *edges], PAD_MODES[spec.boundary])


def after_boundary(spec: ConvSpec) -> ConvSpec:
    """The convolution that takes an image `with_boundary`."""
    axes = [
        dataclasses.replace(
            a, size=a.size + max(a.low, 0) + max(a.high, 0), low=min(a.low, 0), high=min(a.high, 0)
        )
        for a in spec.axes
    ]
    return dataclasses.replace(spec, axes=tuple(axes), boundary="zeros")


def _trips_xla(axis: Sliding) -> bool:
    """XLA can mistake such an axis of a transposed convolution for a batch axis, and abort.

    It does not when the convolution itself has no padding there.
    """
    return axis.kernel == axis.stride == 2 and axis.low > 0


def with_windows(spec: ConvSpec, x: jax.Array) -> tuple[jax.Array, list[Window]]:
    """Applies to a channels-last `x` any padding that the convolution cannot be left to."""
    if spec.boundary != "zeros":
        return with_windows(after_boundary(spec), with_boundary(spec, x, channels_first=False))
    if not any(axis.low < 0 or axis.high < 0 or _trips_xla(axis) for axis in spec.axes):
        return x, [Window(a.stride, a.dilation, a.low, a.high) for a in spec.axes]
    # Padding before cropping, so that a crop may be longer than the input.
    for clip in (max, min):
        edges = [(clip(axis.low, 0), clip(axis.high, 0), 0) for axis in spec.axes]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
    return x, [Window(a.stride, a.dilation, 0, 0) for a in spec.axes]


def _transposed_sums(
    spec: ConvSpec, x: jax.Array, weight: jax.Array, form: Callable[..., jax.Array]
) -> jax.Array:
    rank, windows, kept = len(spec.axes), [], []
    for axis in spec.axes:
        low, high = axis.span - 1 - axis.low, axis.span - 1 - axis.overhang
        least = int(_trips_xla(axis))
        windows.append(Window(1, axis.dilation, max(low, least), max(high, least), axis.stride))
        # Cropping last, since a crop may be longer than the input.
        kept.append(slice(windows[-1].low - low, windows[-1].low - low + axis.size))
    # Flips the taps, and swaps each group's inputs and outputs.
    grouped = jnp.flip(weight, range(rank)).reshape(*weight.shape[:-1], spec.groups, -1)
    return form(spec, x, lax.collapse(grouped.swapaxes(-1, -3), rank + 1), windows)[:, *kept]
