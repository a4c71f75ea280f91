"""PyTorch's pooling and unpooling functions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.pool import api as pool
from jaxkernels._src.pool import indexed, tables, winners
from jaxkernels.compat.torch import _arguments
from jaxkernels.compat.torch._arguments import FORMAT

# An array, or with `return_indices` a pair of values and int32 indices.
Maxima: TypeAlias = Any
OutputSize: TypeAlias = Ints | Sequence[Int | None]


def max_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool1d`."""
    return _max_pool(1, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool2d`."""
    return _max_pool(2, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool3d`."""
    return _max_pool(3, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
) -> jax.Array:
    """`torch.nn.functional.avg_pool1d`."""
    return _avg_pool(1, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, None)


def avg_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
    divisor_override: Int | None = None,
) -> jax.Array:
    """`torch.nn.functional.avg_pool2d`."""
    return _avg_pool(
        2, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
    divisor_override: Int | None = None,
) -> jax.Array:
    """`torch.nn.functional.avg_pool3d`."""
    return _avg_pool(
        3, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


def adaptive_max_pool1d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool1d`."""
    return _adaptive_max_pool(1, input, output_size, return_indices)


def adaptive_max_pool2d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool2d`."""
    return _adaptive_max_pool(2, input, output_size, return_indices)


def adaptive_max_pool3d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool3d`."""
    return _adaptive_max_pool(3, input, output_size, return_indices)


def adaptive_avg_pool1d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool1d`."""
    return _adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool2d`."""
    return _adaptive_avg_pool(2, input, output_size)


def adaptive_avg_pool3d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool3d`."""
    return _adaptive_avg_pool(3, input, output_size)


def max_unpool1d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool1d`."""
    return _max_unpool(1, input, indices, (kernel_size, stride, padding), output_size)


def max_unpool2d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool2d`."""
    return _max_unpool(2, input, indices, (kernel_size, stride, padding), output_size)


def max_unpool3d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool3d`."""
    return _max_unpool(3, input, indices, (kernel_size, stride, padding), output_size)


def _window(
    rank: int, kernel_size: object, stride: object, padding: object
) -> list[tuple[int, ...]]:
    kernel = _arguments.ints("kernel_size", kernel_size, rank)
    omitted = arguments.static("stride", stride) in (None, [])
    steps = kernel if omitted else _arguments.ints("stride", stride, rank)
    return [kernel, steps, _arguments.ints("padding", padding, rank, minimum=0)]


def _sliding(
    sizes: Sequence[int], window: Sequence[object], dilation: object, ceil_mode: object
) -> tuple[tuple[windows.Sliding, ...], dict[str, Any]]:
    """The geometry of each axis, and the core's options."""
    kernel, steps, pads = _window(len(sizes), *window)
    if any(2 * pad > k for pad, k in zip(pads, kernel, strict=True)):
        raise ValueError(f"padding={pads} must be at most half of kernel_size={kernel}")
    options: dict[str, Any] = {
        "stride": steps,
        "padding": pads,
        "dilation": _arguments.ints("dilation", dilation, len(sizes)),
        "ceil_mode": arguments.flag("ceil_mode", ceil_mode),
    }
    axes = windows.slide(sizes, kernel, **options)
    return axes, options | {"window": kernel, "data_format": FORMAT}


def _maxima(
    rank: int,
    input: Array,
    maximum: Callable[[Array], jax.Array],
    with_indices: Callable[[Array], tuple[jax.Array, jax.Array]],
    return_indices: object,
) -> Maxima:
    def with_last_nan(x: Array) -> tuple[jax.Array, jax.Array]:
        values, indices = with_indices(x)
        if not jnp.issubdtype(values.dtype, jnp.floating):
            return values, indices
        # The core reports the first of several NaNs, and PyTorch the last.
        places = winners.positions(x.shape, range(2, x.ndim))
        last = maximum(jnp.where(jnp.isnan(x), places, 0))
        return values, jnp.where(jnp.isnan(values), last, indices)

    wanted = arguments.flag("return_indices", return_indices)
    return _arguments.batched(with_last_nan if wanted else maximum, rank, input)


@_arguments.in_own_words
def _max_pool(
    rank: int,
    input: Array,
    window: Sequence[object],
    dilation: object,
    ceil_mode: object,
    return_indices: object,
) -> Maxima:
    sizes = _arguments.spatial_extents(input, rank, integers=True)
    axes, options = _sliding(sizes, window, dilation, ceil_mode)
    maximum = functools.partial(pool.max_pool, **options)
    with_indices = functools.partial(indexed.max_pool_with_indices, **options)
    result = _maxima(rank, input, maximum, with_indices, return_indices)
    # A dilated window can straddle the whole input. The core gives 0 there.
    values, *indices = result if return_indices else (result,)
    filled = {i - rank: tables.real_elements(axis) > 0 for i, axis in enumerate(axes)}
    values = winners.zero_empty(values, filled, winners.lowest(values.dtype))
    return (values, *indices) if indices else values


@_arguments.in_own_words
def _avg_pool(
    rank: int,
    input: Array,
    window: Sequence[object],
    ceil_mode: object,
    count_include_pad: object,
    divisor_override: object,
) -> jax.Array:
    sizes = _arguments.spatial_extents(input, rank)
    axes, options = _sliding(sizes, window, 1, ceil_mode)
    if rank == 3 and any(axis.kernel > axis.size for axis in axes):
        raise ValueError(
            f"kernel_size={options['window']} must not exceed input's spatial extents {sizes} in "
            "avg_pool3d, whatever the padding"
        )
    divisor: str | int
    divisor = "padded" if arguments.flag("count_include_pad", count_include_pad) else "valid"
    negate = False
    if divisor_override is not None:
        number = arguments.integer("divisor_override", divisor_override, minimum=None)
        if number == 0:
            raise ValueError("divisor_override must not be 0")
        divisor, negate = abs(number), number < 0
    average = functools.partial(pool.avg_pool, divisor=divisor, **options)
    y: jax.Array = _arguments.batched(average, rank, input)
    return -y if negate else y


def _adaptive_options(sizes: Sequence[int], output_size: object) -> dict[str, Any]:
    items = arguments.static("output_size", output_size)
    if isinstance(items, list) and len(items) == len(sizes) > 1:
        items = [size if item is None else item for item, size in zip(items, sizes, strict=True)]
    return {"size": arguments.integers("output_size", items, len(sizes)), "data_format": FORMAT}


@_arguments.in_own_words
def _adaptive_max_pool(
    rank: int, input: Array, output_size: object, return_indices: object
) -> Maxima:
    options = _adaptive_options(_arguments.spatial_extents(input, rank, integers=True), output_size)
    maximum = functools.partial(pool.adaptive_max_pool, **options)
    with_indices = functools.partial(indexed.adaptive_max_pool_with_indices, **options)
    return _maxima(rank, input, maximum, with_indices, return_indices)


@_arguments.in_own_words
def _adaptive_avg_pool(rank: int, input: Array, output_size: object) -> jax.Array:
    options = _adaptive_options(_arguments.spatial_extents(input, rank), output_size)
    y: jax.Array = _arguments.batched(
        functools.partial(pool.adaptive_avg_pool, **options), rank, input
    )
    return y


@_arguments.in_own_words
def _max_unpool(
    rank: int, input: Array, indices: Array, window: Sequence[object], output_size: object
) -> jax.Array:
    sizes = _arguments.spatial_extents(input, rank, integers=True)
    arguments.array_type("indices", indices, integers=True)
    kernel, steps, pads = _window(rank, *window)
    outs = usual = tuple(
        (n - 1) * s + k - 2 * p for n, k, s, p in zip(sizes, kernel, steps, pads, strict=True)
    )
    if output_size is not None:
        items = arguments.static("output_size", output_size)
        whole_shape = isinstance(items, list) and len(items) == rank + 2
        outs = arguments.integers("output_size", items[2:] if whole_shape else items, rank)
        if any(abs(out - n) >= s for out, n, s in zip(outs, usual, steps, strict=True)):
            raise ValueError(
                f"output_size={outs} must differ from {usual} by less than stride={steps}"
            )
    elif min(outs) < 1:
        raise ValueError(f"the output would be empty: padding={pads} leaves the extents {outs}")
    unpool = functools.partial(indexed.max_unpool, size=outs, data_format=FORMAT)
    y: jax.Array = _arguments.batched(unpool, rank, input, indices)
    return y
