"""ONNX's pooling and unpooling operators."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array
from jaxkernels._src.ops.pool import api as core
from jaxkernels.compat.onnx import _attributes
from jaxkernels.compat.onnx._attributes import FORMAT


def max_pool(
    X: Array,
    *,
    kernel_shape: object,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    dilations: object = None,
    pads: object = None,
    storage_order: object = 0,
    strides: object = None,
) -> tuple[Callable[[], jax.Array], ...]:
    sizes = _attributes.extents(X, integers=True)
    options = _options(sizes, kernel_shape, ceil_mode, auto_pad, dilations, pads, strides)
    column_major = arguments.flag("storage_order", storage_order)

    def indices() -> jax.Array:
        dtype = jax.dtypes.canonicalize_dtype(np.int64)
        if X.size > np.iinfo(dtype).max:
            raise ValueError(f"X has shape {X.shape}, so its indices need jax_enable_x64")
        within = core.max_pool_with_indices(X, **options)[1].astype(dtype)
        empty = within < 0
        if column_major:
            place = jnp.unravel_index(within, sizes)
            within = jnp.ravel_multi_index(place[::-1], sizes[::-1], mode="clip")
        planes = jnp.arange(X.shape[0] * X.shape[1], dtype=dtype)
        starts = planes.reshape(*X.shape[:2], *[1] * len(sizes)) * math.prod(sizes)
        return jnp.where(empty, -1, starts + within)

    return lambda: core.max_pool(X, **options), indices


def average_pool(
    X: Array,
    *,
    kernel_shape: object,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    count_include_pad: object = 0,
    dilations: object = None,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    sizes = _attributes.extents(X)
    options = _options(sizes, kernel_shape, ceil_mode, auto_pad, dilations, pads, strides)
    divisor: Literal["valid", "padded", "window"] = "valid"
    if arguments.flag("count_include_pad", count_include_pad):
        # PyTorch and ONNX Runtime do not count what `ceil_mode` adds. PyTorch has no dilated
        # average, and ONNX's conformance case for one counts the whole window.
        divisor = "window" if max(options["dilation"]) > 1 else "padded"
    return core.avg_pool(X, divisor=divisor, **options)


def lp_pool(
    X: Array,
    *,
    kernel_shape: object,
    auto_pad: object = "NOTSET",
    ceil_mode: object = 0,
    dilations: object = None,
    p: object = 2,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    power, sizes = arguments.integer("p", p), _attributes.extents(X)
    options = _options(sizes, kernel_shape, ceil_mode, auto_pad, dilations, pads, strides)
    x = jnp.asarray(X)
    sums = core.avg_pool(
        abs(x.astype(arguments.accumulation_dtype(x.dtype))) ** power, divisor=1, **options
    )
    # The root's slope is infinite at 0, which would make a window of zeros a NaN gradient.
    roots = jnp.where(sums == 0, 1, sums) ** (1 / power)
    return jnp.where(sums == 0, 0, roots).astype(x.dtype)


def global_max_pool(X: Array) -> jax.Array:
    return _global(core.global_max_pool, X)


def global_average_pool(X: Array) -> jax.Array:
    return _global(core.global_avg_pool, X)


def max_unpool(
    X: Array,
    I: Array,  # noqa: E741
    output_shape: object = None,
    *,
    kernel_shape: object,
    pads: object = None,
    strides: object = None,
) -> jax.Array:
    rank = _any_rank(X)
    arguments.array_type("I", I, integers=True)
    if I.shape != X.shape:
        raise ValueError(f"I has shape {I.shape}, but must have X's shape, {X.shape}")
    axes = zip(
        X.shape[2:],
        arguments.integers("kernel_shape", kernel_shape, rank),
        _attributes.per_axis("strides", strides, rank),
        _attributes.pairs(pads, rank),
        strict=True,
    )
    shape = (*X.shape[:2], *((n - 1) * s + k - sum(pair) for n, k, s, pair in axes))
    if output_shape is not None:
        shape = _attributes.shape("output_shape", output_shape, shape)
    if shape[:2] != X.shape[:2] or min(shape[2:]) < 1:
        raise ValueError(
            f"{output_shape=} and {pads=} give an output of shape {shape}, which must start with "
            f"X's {X.shape[:2]} and have spatial extents of at least 1"
        )
    if X.size == 0:
        return jnp.zeros_like(X, shape=shape)
    # ONNX's indices are into the whole flattened tensor, so it is unpooled as one 1-D signal.
    if jax.export.is_symbolic_dim(shape[0]):
        # Our operator needs to know that signal's length.
        flat = jnp.zeros_like(X, shape=math.prod(shape)).at[I.ravel()]
        return flat.set(X.ravel(), mode="drop", wrap_negative_indices=False).reshape(shape)
    arguments.check_image_size(f"the whole output of {output_shape=} and {strides=}", shape, 1)
    values, places = X.reshape(1, -1, 1), I.reshape(1, -1, 1)
    with arguments.known_as(size="the output's size"):
        return core.max_unpool(values, places, (math.prod(shape),)).reshape(shape)


def _options(
    sizes: Sequence[int], kernel_shape: object, ceil_mode: object, *sliding: object
) -> dict[str, Any]:
    options = _attributes.sliding(len(sizes), *sliding)
    # With `auto_pad`, ONNX gives the same output size whatever `ceil_mode` is.
    ceil = arguments.flag("ceil_mode", ceil_mode) and not isinstance(options["padding"], str)
    window = arguments.integers("kernel_shape", kernel_shape, len(sizes))
    return options | {"window": window, "ceil_mode": ceil, "data_format": FORMAT}


def _any_rank(X: Array) -> int:
    arguments.array_type("X", X, integers=True)
    if X.ndim < 3:
        raise ValueError(f"X has shape {X.shape}, but must be (N, C, *spatial)")
    return X.ndim - 2


def _global(pool: Callable[..., jax.Array], X: Array) -> jax.Array:
    rank = _any_rank(X)
    signal = X.reshape(*X.shape[:2], math.prod(X.shape[2:]))
    return pool(signal, rank=1, data_format=FORMAT).reshape(*X.shape[:2], *[1] * rank)
