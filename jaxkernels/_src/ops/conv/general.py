"""Reads a call of `lax.conv_general_dilated` as one of our convolutions, where it is one."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.convolution.spec import ConvSpec
from jaxkernels._src.ops.conv import any_rank, products
from jaxkernels._src.windows import Sliding

_NAME = "conv_general_dilated"
_NATIVE_TYPES = tuple(map(np.dtype, (jnp.float32, jnp.bfloat16, jnp.float16)))


@dataclasses.dataclass(frozen=True)
class _Options:
    """`lax`'s arguments after the arrays, as `lax` itself has checked and completed them."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: Any
    preferred_element_type: Any
    out_sharding: Any

    @property
    def is_transposed(self) -> bool:
        return any(dilation != 1 for dilation in self.lhs_dilation)

    def on_lax(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(lhs, rhs, **vars(self))


def run(lhs: Any, rhs: Any, *arguments_of_lax: Any) -> jax.Array:
    """What `lax.conv_general_dilated` returns for the same arguments."""

    def call_lax(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        # An option may be a JAX array, whose entries must stay concrete.
        with jax.ensure_compile_time_eval():
            return lax.conv_general_dilated(lhs, rhs, *arguments_of_lax)

    # Tracing raises lax's own errors, and resolves its many spellings of the options.
    *_, call = jax.make_jaxpr(call_lax)(lhs, rhs).eqns
    options = _Options(**{f.name: call.params[f.name] for f in dataclasses.fields(_Options)})
    types = [variable.aval for variable in (*call.invars, *call.outvars)]
    if _has_native_types(options, *types) and _has_native_windows(options, *types):
        return _convolve(options, lhs, rhs)
    return options.on_lax(lhs, rhs)


def _has_native_types(options: _Options, lhs: Any, rhs: Any, result: Any) -> bool:
    """Whether the kernels can give the dtype, precision and sharding that lax would."""
    return (
        lhs.dtype in _NATIVE_TYPES
        and result.dtype in (lhs.dtype, np.float32)
        and not result.weak_type
        and (options.precision is None or type(options.precision) is tuple)
        and options.out_sharding is None
        # On explicit mesh axes, the result's sharding is part of its type, by lax's own rule.
        and not any(array.sharding.mesh.explicit_axes for array in (lhs, rhs))
    )


def _has_native_windows(options: _Options, lhs: Any, rhs: Any, result: Any) -> bool:
    """Whether the call is a convolution or a transposed one, of a rank and size that we take."""
    extents = (*lhs.shape, *rhs.shape, *result.shape)
    steps = (*options.window_strides, *options.lhs_dilation, *options.rhs_dilation)
    if any(map(jax.export.is_symbolic_dim, extents + steps)) or 0 in extents:
        return False
    _, channels, *sizes = _extents(lhs, options.dimension_numbers.lhs_spec)
    padded = math.prod(
        size * int(dilation) + abs(low) + abs(high)
        for size, dilation, (low, high) in zip(
            sizes, options.lhs_dilation, options.padding, strict=True
        )
    )
    outputs = rhs.shape[options.dimension_numbers.rhs_spec[0]]
    return bool(
        1 <= len(sizes) <= arguments.MAX_RANK
        and options.batch_group_count == 1
        and not (options.is_transposed and max(options.window_strides) > 1)
        and max(padded * max(channels, outputs), *steps) <= arguments.MAX_IMAGE_ELEMENTS
    )


def _extents(array: Any, axes: Any) -> list[int]:
    return [array.shape[axis] for axis in axes]


def _spec(options: _Options, lhs: jax.Array, rhs: jax.Array, channels_first: bool) -> ConvSpec:
    """With input dilation, the spec of the convolution whose transpose the call is."""
    numbers, axes = options.dimension_numbers, []
    _, inputs, *sizes = _extents(lhs, numbers.lhs_spec)
    outputs, _, *kernel = _extents(rhs, numbers.rhs_spec)
    for i, (size, taps) in enumerate(zip(sizes, kernel, strict=True)):
        stride, spread = int(options.window_strides[i]), int(options.lhs_dilation[i])
        dilation, (low, high) = int(options.rhs_dilation[i]), map(int, options.padding[i])
        halo = (taps - 1) * dilation
        out = ((size - 1) * spread + low + high - halo) // stride + 1
        if options.is_transposed:
            axes.append(Sliding(out, taps, spread, dilation, halo - low, halo - high, size))
        else:
            axes.append(Sliding(size, taps, stride, dilation, low, high, out))
    channels = (outputs, inputs) if options.is_transposed else (inputs, outputs)
    groups = int(options.feature_group_count)
    return ConvSpec(tuple(axes), channels_first, *channels, groups, None, options.precision)


def _transposed_weight(weight: jax.Array, groups: int) -> jax.Array:
    """Flips the taps of an `(out, in/groups, *kernel)`, and swaps each group's two channel axes."""
    grouped = jnp.flip(weight, range(2, weight.ndim)).reshape(groups, -1, *weight.shape[1:])
    return lax.collapse(grouped.swapaxes(1, 2), 0, 2)


def _on_cpu(options: _Options, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Moves the axes to the nearer of our two data formats, and back."""
    numbers, dtype = (
        options.dimension_numbers,
        np.dtype(options.preferred_element_type or lhs.dtype),
    )
    channels_first = numbers.lhs_spec[1] == 1
    spec = _spec(options, lhs, rhs, channels_first)
    # lax lists the axes of each array in channels-first order.
    spatial = range(2, lhs.ndim)
    image_order = (0, 1, *spatial) if channels_first else (0, *spatial, 1)
    x = lhs.transpose([numbers.lhs_spec[axis] for axis in image_order])
    weight = rhs.transpose(numbers.rhs_spec)
    if options.is_transposed:
        weight = _transposed_weight(weight, spec.groups)
    if not channels_first:
        weight = weight.transpose(*spatial, 1, 0)
    result = "input" if options.is_transposed else "output"
    product = products.Product(_NAME, None, spec, result, dtype)
    y = any_rank.run(product, x.astype(dtype), weight.astype(dtype), None, np.float32(0))
    return jnp.moveaxis(y, range(y.ndim), [numbers.out_spec[axis] for axis in image_order])


def _compute(options: _Options, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    on_cpu = functools.partial(_on_cpu, options)
    return dispatch.by_platform(lhs, rhs, cpu=on_cpu, default=options.on_lax)


_convolve = dispatch.operator(_NAME, _compute)
