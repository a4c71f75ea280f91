"""Max and average pooling over 1 to 3 spatial axes: sliding, adaptive and global; and unpooling.

The index of a maximum is an int32 position, flat within one image's spatial axes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, batch_axes, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, DataFormat, Int, Ints
from jaxkernels._src.ops.pool import adaptive, argmax, unpool, xla
from jaxkernels._src.ops.pool import spec as specs
from jaxkernels._src.ops.pool.native import operation as native
from jaxkernels._src.pallas import backends
from jaxkernels._src.windows import Padding

_Result = TypeVar("_Result")
_Pair = tuple[jax.Array, jax.Array]


def _operator(name: str, pool: Callable[..., _Result]) -> Callable[..., _Result]:
    """Jits `pool(name, implementation, spec, *images)`, which is given one batch axis."""

    def compute(static: tuple[Any, str | None], *images: jax.Array) -> _Result:
        spec, implementation = static
        batched = functools.partial(pool, name, implementation, spec)
        return batch_axes.as_one(batched, spec.rank + 1, *images)

    def call(spec: Any, implementation: object, *images: Array) -> _Result:
        others = ["pallas"] if pool is _sliding else []
        backend = dispatch.parse_implementation(name, implementation, "native", *others)
        return jitted((spec, backend), *images)

    jitted = dispatch.operator(name, compute)
    return call


def _on_xla(spec: specs.PoolSpec, x: jax.Array) -> jax.Array:
    return (xla.max_pool if spec.divisor is None else xla.avg_pool)(spec, x)


def _indexed_on_xla(spec: specs.PoolSpec | specs.AdaptiveSpec, x: jax.Array) -> _Pair:
    if isinstance(spec, specs.PoolSpec):
        y, found = xla.max_pool_with_argmax(spec, x)
    else:
        y, found = adaptive.maximum_with_argmax(spec, x)
    return y, jnp.where(found == argmax.NONE, -1, found)


def _sliding(name: str, backend: str | None, spec: specs.PoolSpec, x: jax.Array) -> jax.Array:
    if backends.is_pallas(backend):
        from jaxkernels._src.ops.pool.gpu import backend as gpu

        return backends.run(name, backend, {"gpu": gpu}, _on_xla, spec, x)
    portable = functools.partial(_on_xla, spec)
    if spec.divisor is not None:
        return native.average(name, backend, spec, portable, x)
    return native.maximum(
        name, backend, spec, portable, functools.partial(_indexed_on_xla, spec), x
    )


def _adaptive_average(
    name: str, backend: str | None, spec: specs.AdaptiveSpec, x: jax.Array
) -> jax.Array:
    return native.average(name, backend, spec, functools.partial(adaptive.average, spec), x)


def _adaptive_maximum(
    name: str, backend: str | None, spec: specs.AdaptiveSpec, x: jax.Array
) -> jax.Array:
    portable = functools.partial(adaptive.maximum, spec)
    indexed = functools.partial(_indexed_on_xla, spec)
    return native.maximum(name, backend, spec, portable, indexed, x)


def _global(
    pool: Callable[..., jax.Array],
    name: str,
    backend: str | None,
    spec: specs.GlobalSpec,
    x: jax.Array,
) -> jax.Array:
    axes = formats.spatial_axes(x.ndim, spec.channels_first)
    sizes = tuple(x.shape[axis] for axis in axes)
    y = pool(name, backend, specs.AdaptiveSpec(sizes, (1,) * spec.rank, spec.channels_first), x)
    return y if spec.keepdims else y.squeeze(axes)


def _indexed(
    name: str, backend: str | None, spec: specs.PoolSpec | specs.AdaptiveSpec, x: jax.Array
) -> _Pair:
    portable = functools.partial(_indexed_on_xla, spec)
    return native.maximum_with_indices(name, backend, spec, portable, x)


def _unpool(
    name: str, backend: str | None, spec: specs.AdaptiveSpec, *arrays: jax.Array
) -> jax.Array:
    return native.unpool(name, backend, spec, functools.partial(unpool.place, spec), *arrays)


_max_pool = _operator("max_pool", _sliding)
_avg_pool = _operator("avg_pool", _sliding)
_adaptive_max_pool = _operator("adaptive_max_pool", _adaptive_maximum)
_adaptive_avg_pool = _operator("adaptive_avg_pool", _adaptive_average)
_global_max_pool = _operator("global_max_pool", functools.partial(_global, _adaptive_maximum))
_global_avg_pool = _operator("global_avg_pool", functools.partial(_global, _adaptive_average))
_max_pool_with_indices = _operator("max_pool_with_indices", _indexed)
_adaptive_max_pool_with_indices = _operator("adaptive_max_pool_with_indices", _indexed)
_max_unpool = _operator("max_unpool", _unpool)


@arguments.unwrapping
def max_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """The largest element of each window. Along one axis of the padded `x`:

        y[i] = max over a of x[i * stride + a * dilation]

    An extent `n` becomes `(n + low + high - (window - 1) * dilation - 1) // stride + 1`. Padding
    never wins, and a window with no real element gives 0. NaN propagates. The gradient goes to the
    first of equal elements, in row-major order.

    Args:
      x: `(..., *spatial, C)`, of a float or integer dtype.
      window: the extent along each of 1 to 3 spatial axes. Axes ahead of those are batch axes.
      stride: the distance between windows: an int, or one for each axis. It has no default,
        because frameworks disagree on it.
      padding: an int; an int or a `(low, high)` pair for each axis, where negative values crop; or
        `"VALID"`, `"SAME"` or `"SAME_LOWER"`.
      dilation: the distance between a window's elements: an int, or one for each axis.
      ceil_mode: rounds output extents up, but drops a last window that starts beyond the input.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere. `"pallas"` is the GPU kernel,
        for two spatial axes, and `"interpret_gpu"` runs that in an interpreter.

    Returns:
      `(..., *out, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 2, 6, 4]).reshape(5, 1)
      >>> jk.max_pool(x, (2,), stride=2).ravel().tolist()
      [3.0, 6.0]
      >>> jk.max_pool(jnp.ones((4, 8, 8, 3)), (3, 3), stride=2, padding=1).shape
      (4, 4, 4, 3)
    """
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return _max_pool(spec, implementation, x)


@arguments.unwrapping
def avg_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    divisor: Literal["valid", "padded", "window"] | Int = "padded",
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native", "pallas", "interpret_gpu"] | None = None,
) -> jax.Array:
    """The average of each window. Along one axis of `x`, padded with zeros:

        y[i] = (sum over a of x[i * stride + a * dilation]) / divisor

    Sums are accumulated in float32 or wider. A window with no real element gives 0.

    Args:
      x: `(..., *spatial, C)`, of a float dtype.
      window: the extent along each of 1 to 3 spatial axes. Axes ahead of those are batch axes.
      stride: the distance between windows, as in `max_pool`.
      padding: as in `max_pool`.
      dilation: the distance between a window's elements, as in `max_pool`.
      ceil_mode: rounds output extents up, as in `max_pool`.
      divisor: `"valid"` counts a window's real elements, `"padded"` also its padding but not what
        `ceil_mode` adds, and `"window"` all of it. An int is used as it is.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: as in `max_pool`.

    Returns:
      `(..., *out, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 2, 6, 4]).reshape(5, 1)
      >>> jk.avg_pool(x, (2,), stride=2, padding=1).ravel().tolist()
      [0.5, 2.5, 5.0]
      >>> jk.avg_pool(x, (2,), stride=2, padding=1, divisor="valid").ravel().tolist()
      [1.0, 2.5, 5.0]
    """
    spec = specs.parse(
        x, window, stride, padding, dilation, ceil_mode, data_format, specs.parse_divisor(divisor)
    )
    return _avg_pool(spec, implementation, x)


@arguments.unwrapping
def adaptive_max_pool(
    x: Array,
    size: Sequence[Int] | Array,
    *,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Max pooling to a given output size.

    Window `i` of `o` over `n` elements is `[floor(i * n / o), ceil((i + 1) * n / o))`, as in
    PyTorch, so windows may overlap. NaN and ties behave as in `max_pool`.

    Args:
      x: `(..., *spatial, C)`, of a float or integer dtype.
      size: the output's extent along each of 1 to 3 spatial axes.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., *size, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 2, 6, 4]).reshape(5, 1)
      >>> jk.adaptive_max_pool(x, (2,)).ravel().tolist()
      [3.0, 6.0]
    """
    spec = specs.parse_adaptive(x, size, data_format, integers=True)
    return _adaptive_max_pool(spec, implementation, x)


@arguments.unwrapping
def adaptive_avg_pool(
    x: Array,
    size: Sequence[Int] | Array,
    *,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Average pooling to a given output size.

    Window `i` of `o` over `n` elements is `[floor(i * n / o), ceil((i + 1) * n / o))`, as in
    PyTorch, so windows may overlap. Sums are accumulated in float32 or wider.

    Args:
      x: `(..., *spatial, C)`, of a float dtype.
      size: the output's extent along each of 1 to 3 spatial axes.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., *size, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 7]).reshape(3, 1)
      >>> jk.adaptive_avg_pool(x, (2,)).ravel().tolist()
      [2.0, 5.0]
    """
    spec = specs.parse_adaptive(x, size, data_format, integers=False)
    return _adaptive_avg_pool(spec, implementation, x)


@arguments.unwrapping
def global_max_pool(
    x: Array,
    *,
    rank: Int | None = None,
    keepdims: Bool = True,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """The largest element of each channel of each image.

    NaN and ties behave as in `max_pool`.

    Args:
      x: `(..., *spatial, C)`, of a float or integer dtype.
      rank: the number of spatial axes. It must be given: 2 for images. Any axes before those
        of one image are batch axes.
      keepdims: keeps the spatial axes, with extent 1.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `x`'s shape with spatial extents of 1, or `(..., C)` without `keepdims`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.arange(8.0).reshape(1, 2, 2, 2)
      >>> jk.global_max_pool(x, rank=2, keepdims=False).tolist()
      [[6.0, 7.0]]
    """
    spec = specs.parse_global(x, rank, keepdims, data_format, integers=True)
    return _global_max_pool(spec, implementation, x)


@arguments.unwrapping
def global_avg_pool(
    x: Array,
    *,
    rank: Int | None = None,
    keepdims: Bool = True,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """The average of each channel of each image, accumulated in float32 or wider.

    Args:
      x: `(..., *spatial, C)`, of a float dtype.
      rank: the number of spatial axes. It must be given: 2 for images. Any axes before those
        of one image are batch axes.
      keepdims: keeps the spatial axes, with extent 1.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `x`'s shape with spatial extents of 1, or `(..., C)` without `keepdims`, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.arange(8.0).reshape(1, 2, 2, 2)
      >>> jk.global_avg_pool(x, rank=2, keepdims=False).tolist()
      [[3.0, 4.0]]
    """
    spec = specs.parse_global(x, rank, keepdims, data_format, integers=False)
    return _global_avg_pool(spec, implementation, x)


@arguments.unwrapping
def max_pool_with_indices(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`max_pool`, and the argmax of each window.

    Args:
      x: `(..., *spatial, C)`, of a float or integer dtype.
      window: the extent along each of 1 to 3 spatial axes. Axes ahead of those are batch axes.
      stride: the distance between windows, as in `max_pool`.
      padding: as in `max_pool`.
      dilation: the distance between a window's elements, as in `max_pool`.
      ceil_mode: rounds output extents up, as in `max_pool`.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      The maxima, as from `max_pool`, and int32 indices of the same shape. An index is flat within
      the spatial axes of one image, as in PyTorch. It is that of the first of equal elements, and
      -1 for a window with no real element.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 2, 6, 4]).reshape(5, 1)
      >>> y, indices = jk.max_pool_with_indices(x, (2,), stride=2)
      >>> y.ravel().tolist(), indices.ravel().tolist()
      ([3.0, 6.0], [1, 3])
    """
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return _max_pool_with_indices(spec, implementation, x)


def adaptive_max_pool_with_indices(
    x: Array,
    size: Sequence[Int] | Array,
    *,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`adaptive_max_pool` with the indices of `max_pool_with_indices`, for the front ends."""
    spec = specs.parse_adaptive(x, size, data_format, integers=True)
    return _adaptive_max_pool_with_indices(spec, implementation, x)


@arguments.unwrapping
def max_unpool(
    x: Array,
    indices: Array,
    size: Sequence[Int] | Array,
    *,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Puts each element of `x` at its index in an image of zeros: `y[indices[i]] = x[i]`.

    Of elements with the same index, the last is kept and alone gets the gradient.

    Args:
      x: `(..., *spatial, C)`, of a float or integer dtype.
      indices: integers of `x`'s shape, as from `max_pool_with_indices`. An element with index -1
        is dropped. Any other index outside the image is an error, or is dropped if it is traced.
      size: the output's extent along each of 1 to 3 spatial axes.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., *size, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([1.0, 3, 2, 6, 4]).reshape(5, 1)
      >>> y, indices = jk.max_pool_with_indices(x, (2,), stride=2)
      >>> jk.max_unpool(y, indices, (5,)).ravel().tolist()
      [0.0, 3.0, 0.0, 6.0, 0.0]
    """
    spec = specs.parse_unpool(x, indices, size, data_format)
    return _max_unpool(spec, implementation, x, indices)
