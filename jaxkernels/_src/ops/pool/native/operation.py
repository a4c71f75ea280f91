"""Pools on the native kernels, as JAX sees them. Each function takes the XLA form as `portable`."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, data_format
from jaxkernels._src.native.operator import Function, Kernels, like
from jaxkernels._src.native.primitive import Shape
from jaxkernels._src.ops.pool import argmax
from jaxkernels._src.ops.pool.native import unpool as unpooling
from jaxkernels._src.ops.pool.native import windows
from jaxkernels._src.ops.pool.spec import AdaptiveSpec, PoolSpec
from jaxkernels._src.taps.native import limits

_Spec = PoolSpec | AdaptiveSpec
_Pair = tuple[jax.Array, jax.Array]


def _refusal(spec: _Spec, x: jax.Array) -> str | None:
    if isinstance(spec, PoolSpec):
        axes = [(axis.size, axis.out, axis.kernel) for axis in spec.axes]
    else:
        axes = [(n, out, n // out + 2) for n, out in zip(spec.sizes, spec.outs, strict=True)]
    return limits.refusal(x, axes)


def _result(spec: _Spec, x: jax.Array) -> Shape:
    outs = [axis.out for axis in spec.axes] if isinstance(spec, PoolSpec) else spec.outs
    return Shape(data_format.resized(x.shape, outs, spec.channels_first), x.dtype)


def average(
    name: str, implementation: str | None, spec: _Spec, portable: Function, x: jax.Array
) -> jax.Array:
    kernels = Kernels(name, implementation, windows, spec)
    return kernels.linear(portable, _result(spec, x), x, refusal=_refusal(spec, x))


def _follow(spec: _Spec, x: jax.Array, indices: jax.Array) -> jax.Array:
    """The elements of `x` at `indices`, and 0 at -1."""
    first = data_format.spatial_axes(x.ndim, spec.channels_first)[0]
    # Wide, so that the transpose rounds its sums once.
    flat, at = (
        lax.collapse(array, first, first + spec.rank)
        for array in (x.astype(arguments.accumulation_dtype(x.dtype)), indices)
    )
    picked = jnp.take_along_axis(flat, at, first, "fill", 0, wrap_negative_indices=False)
    return picked.reshape(indices.shape).astype(x.dtype)


def _with_argmax(
    kernels: Kernels, spec: _Spec, portable: Callable[..., _Pair], x: jax.Array
) -> _Pair:
    result, operand = _result(spec, x), like(x)
    follow = functools.partial(_follow, spec)

    def scatter(g: jax.Array, indices: jax.Array) -> Any:
        zeros = jnp.zeros_like(g, shape=(g.shape[0], *operand.shape[1:]))
        return jax.vjp(lambda x: follow(x, indices), zeros)[1](g)

    def route(g: jax.Array, indices: jax.Array) -> jax.Array:
        return kernels.call("route", scatter, [operand], g, indices)[0]

    shapes = [result, Shape(result.shape, np.int32)]
    y, indices = kernels.call("argmax", portable, shapes, lax.stop_gradient(x))
    gather = functools.partial(autodiff.linear, follow, route)
    return argmax.following(gather, x, y, indices), indices


def maximum_with_indices(
    name: str, implementation: str | None, spec: _Spec, portable: Callable[..., _Pair], x: jax.Array
) -> _Pair:
    kernels = Kernels(name, implementation, windows, spec)
    native = functools.partial(_with_argmax, kernels, spec, portable)
    return kernels.on_cpu(native, portable, x, refusal=_refusal(spec, x))


def maximum(
    name: str,
    implementation: str | None,
    spec: _Spec,
    portable: Function,
    portable_with_indices: Callable[..., _Pair],
    x: jax.Array,
) -> jax.Array:
    """The argmax is found only if the result is differentiated."""
    kernels = Kernels(name, implementation, windows, spec)
    native = autodiff.differentiated_as(
        lambda x: _with_argmax(kernels, spec, portable_with_indices, x)[0],
        lambda x: kernels.call("maximum", portable, [_result(spec, x)], x)[0],
        keep_value=False,
    )
    y: jax.Array = kernels.on_cpu(native, portable, x, refusal=_refusal(spec, x))
    return y


def unpool(
    name: str,
    implementation: str | None,
    spec: AdaptiveSpec,
    portable: Function,
    x: jax.Array,
    indices: jax.Array,
) -> jax.Array:
    if indices.dtype != np.int32:
        fits = (indices >= 0) & (indices <= min(jnp.iinfo(indices.dtype).max, 2**31 - 1))
        indices = jnp.where(fits, indices.astype(np.int32), -1)
    kernels = Kernels(name, implementation, unpooling, spec)
    return kernels.linear(portable, _result(spec, x), x, indices, refusal=limits.refusal(x))
