"""Max and average pooling over 1 to 3 spatial axes: sliding, adaptive and global."""

import functools
from collections.abc import Sequence

import jax

from jaxkernels._src import backends, dispatch, separable
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.pool import cpu, gathered, tables, whole_image, xla
from jaxkernels._src.pool import spec as specs
from jaxkernels._src.windows import Padding

_KERNELS = {"gpu": "jaxkernels._src.pool.pallas_gpu"}


def _on_xla(spec: specs.PoolSpec, x: jax.Array) -> jax.Array:
    is_max = spec.divisor is None
    return dispatch.by_platform(
        x,
        cpu=functools.partial(cpu.max_pool if is_max else cpu.avg_pool, spec),
        default=functools.partial(xla.max_pool if is_max else xla.avg_pool, spec),
    )


def _sliding(static: tuple[specs.PoolSpec, str | None], x: jax.Array) -> jax.Array:
    spec, implementation = static
    if implementation:
        name = "max_pool" if spec.divisor is None else "avg_pool"
        return backends.run(name, implementation, _KERNELS, _on_xla, spec, x)
    return _on_xla(spec, x)


def _adaptive(average: bool, spec: specs.AdaptiveSpec, x: jax.Array) -> jax.Array:
    if max(spec.outs) == 1:
        return _global(average, specs.GlobalSpec(True, spec.channels_first), x)
    kernel = separable.apply if average else gathered.maximum
    return kernel(x, tables.adaptive(spec, average=average))


def _global(average: bool, spec: specs.GlobalSpec, x: jax.Array) -> jax.Array:
    axes = formats.spatial_axes(x.ndim, spec.channels_first)
    y = whole_image.average(x, axes) if average else whole_image.maximum(x, axes)
    return y if spec.keepdims else y.squeeze(axes)


_max_pool = dispatch.operator("max_pool", _sliding)
_avg_pool = dispatch.operator("avg_pool", _sliding)
_adaptive_max_pool = dispatch.operator("adaptive_max_pool", functools.partial(_adaptive, False))
_adaptive_avg_pool = dispatch.operator("adaptive_avg_pool", functools.partial(_adaptive, True))
_global_max_pool = dispatch.operator("global_max_pool", functools.partial(_global, False))
_global_avg_pool = dispatch.operator("global_avg_pool", functools.partial(_global, True))


def max_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The largest element of each window.

    NaN propagates. The gradient goes to the first of equal elements, in row-major order. Padding
    never wins, and a window with no real element gives 0.

    Args:
      x: `(N, *spatial, C)`, of a float or integer type.
      window: one extent for each spatial axis.
      stride: an int, or one for each axis. It has no default, because frameworks disagree on it.
      padding: an int; an int or a `(low, high)` pair for each axis, where negative values crop;
        `"VALID"`, `"SAME"` or `"SAME_LOWER"`.
      dilation: the distance between a window's elements.
      ceil_mode: round the output's extent up, but drop a last window that starts beyond the input.
      data_format: `"channels_last"`, or `"channels_first"` for `(N, C, *spatial)`.
      implementation: `None` for the fastest on the platform, or a backend's name.

    Returns:
      The maxima, in `x`'s type and format.
    """
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    return _max_pool((spec, backends.parse(implementation)), x)


def avg_pool(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    divisor: str | Int = "padded",
    data_format: str = "channels_last",
    implementation: str | None = None,
) -> jax.Array:
    """The average of each window, summed in float32 or wider.

    `x` is a float array, and the other arguments are those of `max_pool`. A window with no real
    element gives 0.

    Args:
      divisor: what a window's sum is divided by. `"valid"` counts its real elements, `"padded"`
        also its padding but not what `ceil_mode` adds, and `"window"` all of it. An int is used
        as it is.
    """
    spec = specs.parse(
        x, window, stride, padding, dilation, ceil_mode, data_format, specs.parse_divisor(divisor)
    )
    return _avg_pool((spec, backends.parse(implementation)), x)


def adaptive_max_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> jax.Array:
    """Max pooling to the spatial extents `size`.

    Window `i` of `o` over `n` elements is `[floor(i * n / o), ceil((i + 1) * n / o))`, so windows
    may overlap. NaN, ties and integers behave as in `max_pool`.
    """
    return _adaptive_max_pool(specs.parse_adaptive(x, size, data_format, integers=True), x)


def adaptive_avg_pool(
    x: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> jax.Array:
    """Average pooling to the spatial extents `size`, over the windows of `adaptive_max_pool`."""
    return _adaptive_avg_pool(specs.parse_adaptive(x, size, data_format, integers=False), x)


def global_max_pool(
    x: Array, *, keepdims: Bool = True, data_format: str = "channels_last"
) -> jax.Array:
    """The largest element of each channel of each image; `(N, C)` without `keepdims`.

    NaN, ties and integers behave as in `max_pool`.
    """
    return _global_max_pool(specs.parse_global(x, keepdims, data_format, integers=True), x)


def global_avg_pool(
    x: Array, *, keepdims: Bool = True, data_format: str = "channels_last"
) -> jax.Array:
    """The average of each channel of each image; `(N, C)` without `keepdims`."""
    return _global_avg_pool(specs.parse_global(x, keepdims, data_format, integers=False), x)
