"""PyTorch's pooling and unpooling functions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, windows
from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.ops.pool import api as pool
from jaxkernels._src.ops.pool import argmax, tables
from jaxkernels.compat.torch import _arguments
from jaxkernels.compat.torch._arguments import FORMAT

# An array, or with `return_indices` a pair of values and int32 indices.
Maxima: TypeAlias = Any
OutputSize: TypeAlias = Ints | Sequence[Int | None]


@arguments.unwrapping
def max_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool1d`. Its options are those of `max_pool2d`.

    Args:
      input: `(N, C, L)` or `(C, L)`.

    Returns:
      `(N, C, L_out)` or `(C, L_out)`.
      With `return_indices`, a pair of that and the indices.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.max_pool1d(jnp.array([[1.0, 3.0, 2.0, 0.0]]), 2)
      Array([[3., 2.]], dtype=float32)
    """
    return _max_pool(1, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


@arguments.unwrapping
def max_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool2d`: the maximum of each window, or NaN if it holds one.

    An axis of `n` pixels gives `(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1` outputs.

    Args:
      input: `(N, C, H, W)` or `(C, H, W)`, of floats or integers.
      kernel_size: the window's size. As with the other sizes, give an int or one for each axis.
      stride: the step between windows. The default is `kernel_size`.
      padding: added on both sides, and never the maximum. At most half of `kernel_size`.
      dilation: the distance between the window's elements.
      ceil_mode: round the division above up. A last window that would start beyond the input is
        dropped.
      return_indices: also return each argmax, as an int32 index into the flattened spatial axes.
        It is the first of equal maxima, and the last of several NaNs.

    Returns:
      `(N, C, H_out, W_out)` or `(C, H_out, W_out)`, in `input`'s dtype. With `return_indices`, a
      pair of that and the indices, which have the same shape.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.array([[[1.0, 5.0, 2.0, 0.0], [3.0, 4.0, 8.0, 7.0]]])
      >>> F.max_pool2d(x, 2, return_indices=True)
      (Array([[[5., 8.]]], dtype=float32), Array([[[1, 6]]], dtype=int32))
    """
    return _max_pool(2, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


@arguments.unwrapping
def max_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    return_indices: Bool = False,
) -> Maxima:
    """`torch.nn.functional.max_pool3d`. Its options are those of `max_pool2d`.

    Args:
      input: `(N, C, D, H, W)` or `(C, D, H, W)`.

    Returns:
      `(N, C, D_out, H_out, W_out)` or `(C, D_out, H_out, W_out)`.
      With `return_indices`, a pair of that and the indices.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.max_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 2)
      Array([[[[13., 15.]]]], dtype=float32)
    """
    return _max_pool(3, input, (kernel_size, stride, padding), dilation, ceil_mode, return_indices)


@arguments.unwrapping
def avg_pool1d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
) -> jax.Array:
    """`torch.nn.functional.avg_pool1d`. Its options are those of `avg_pool2d`.

    Args:
      input: `(N, C, L)` or `(C, L)`.

    Returns:
      `(N, C, L_out)` or `(C, L_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.avg_pool1d(jnp.array([[1.0, 2.0, 3.0]]), 2, ceil_mode=True)
      Array([[1.5, 3. ]], dtype=float32)
    """
    return _avg_pool(1, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, None)


@arguments.unwrapping
def avg_pool2d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
    divisor_override: Int | None = None,
) -> jax.Array:
    """`torch.nn.functional.avg_pool2d`: the mean of each window.

    Args:
      input: `(N, C, H, W)` or `(C, H, W)`, of floats.
      kernel_size: the window's size. As with the other sizes, give an int or one for each axis.
      stride: the step between windows. The default is `kernel_size`.
      padding: the zeros added on both sides. At most half of `kernel_size`.
      ceil_mode: as in `max_pool2d`. The part of a window beyond the padding is never counted.
      count_include_pad: count the padding in a window's divisor.
      divisor_override: divide every sum by this number instead.

    Returns:
      `(N, C, H_out, W_out)` or `(C, H_out, W_out)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.array([[[4.0, 8.0]]])
      >>> F.avg_pool2d(x, 2, padding=1)
      Array([[[1., 2.]]], dtype=float32)
      >>> F.avg_pool2d(x, 2, padding=1, count_include_pad=False)
      Array([[[4., 8.]]], dtype=float32)
    """
    return _avg_pool(
        2, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


@arguments.unwrapping
def avg_pool3d(
    input: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: Bool = False,
    count_include_pad: Bool = True,
    divisor_override: Int | None = None,
) -> jax.Array:
    """`torch.nn.functional.avg_pool3d`. Its options are those of `avg_pool2d`.

    Args:
      input: `(N, C, D, H, W)` or `(C, D, H, W)`.

    Returns:
      `(N, C, D_out, H_out, W_out)` or `(C, D_out, H_out, W_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.avg_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 2)
      Array([[[[6.5, 8.5]]]], dtype=float32)
    """
    return _avg_pool(
        3, input, (kernel_size, stride, padding), ceil_mode, count_include_pad, divisor_override
    )


@arguments.unwrapping
def adaptive_max_pool1d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool1d`. Its options are those of `adaptive_max_pool2d`.

    Args:
      input: `(N, C, L)` or `(C, L)`.

    Returns:
      `(N, C, output_size)` or `(C, output_size)`.
      With `return_indices`, a pair of that and the indices.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_max_pool1d(jnp.array([[1.0, 2.0, 3.0, 4.0, 5.0]]), 3)
      Array([[2., 4., 5.]], dtype=float32)
    """
    return _adaptive_max_pool(1, input, output_size, return_indices)


@arguments.unwrapping
def adaptive_max_pool2d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool2d`: max pooling to a given size.

    From `n` pixels to `m`, window `i` is `[floor(i * n / m), ceil((i + 1) * n / m))`, so windows
    may overlap.

    Args:
      input: `(N, C, H, W)` or `(C, H, W)`, of floats or integers.
      output_size: an int, or one for each axis, where `None` keeps that axis's size.
      return_indices: also return each argmax, as `max_pool2d` does.

    Returns:
      `(N, C, *output_size)` or `(C, *output_size)`, in `input`'s dtype. With `return_indices`, a
      pair of that and the indices.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_max_pool2d(jnp.array([[[1.0, 5.0, 2.0], [3.0, 4.0, 8.0]]]), (1, None))
      Array([[[3., 5., 8.]]], dtype=float32)
    """
    return _adaptive_max_pool(2, input, output_size, return_indices)


@arguments.unwrapping
def adaptive_max_pool3d(
    input: Array, output_size: OutputSize, return_indices: Bool = False
) -> Maxima:
    """`torch.nn.functional.adaptive_max_pool3d`. Its options are those of `adaptive_max_pool2d`.

    Args:
      input: `(N, C, D, H, W)` or `(C, D, H, W)`.

    Returns:
      `(N, C, *output_size)` or `(C, *output_size)`.
      With `return_indices`, a pair of that and the indices.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_max_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 1)
      Array([[[[15.]]]], dtype=float32)
    """
    return _adaptive_max_pool(3, input, output_size, return_indices)


@arguments.unwrapping
def adaptive_avg_pool1d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool1d`. Its options are those of `adaptive_avg_pool2d`.

    Args:
      input: `(N, C, L)` or `(C, L)`.

    Returns:
      `(N, C, output_size)` or `(C, output_size)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_avg_pool1d(jnp.array([[1.0, 2.0, 6.0]]), 2)
      Array([[1.5, 4. ]], dtype=float32)
    """
    return _adaptive_avg_pool(1, input, output_size)


@arguments.unwrapping
def adaptive_avg_pool2d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool2d`: average pooling to a given size.

    The windows are those of `adaptive_max_pool2d`.

    Args:
      input: `(N, C, H, W)` or `(C, H, W)`, of floats.
      output_size: an int, or one for each axis, where `None` keeps that axis's size.

    Returns:
      `(N, C, *output_size)` or `(C, *output_size)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_avg_pool2d(jnp.array([[[1.0, 2.0], [3.0, 4.0]]]), 1)
      Array([[[2.5]]], dtype=float32)
    """
    return _adaptive_avg_pool(2, input, output_size)


@arguments.unwrapping
def adaptive_avg_pool3d(input: Array, output_size: OutputSize) -> jax.Array:
    """`torch.nn.functional.adaptive_avg_pool3d`. Its options are those of `adaptive_avg_pool2d`.

    Args:
      input: `(N, C, D, H, W)` or `(C, D, H, W)`.

    Returns:
      `(N, C, *output_size)` or `(C, *output_size)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.adaptive_avg_pool3d(jnp.arange(16.0).reshape(1, 2, 2, 4), 1)
      Array([[[[7.5]]]], dtype=float32)
    """
    return _adaptive_avg_pool(3, input, output_size)


@arguments.unwrapping
def max_unpool1d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool1d`. Its options are those of `max_unpool2d`.

    Args:
      input: `(N, C, L)` or `(C, L)`.
      indices: integers of the same shape, as `max_pool1d` returns them.

    Returns:
      `(N, C, L_out)` or `(C, L_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.max_unpool1d(jnp.array([[3.0, 2.0]]), jnp.array([[1, 2]]), 2)
      Array([[0., 3., 2., 0.]], dtype=float32)
    """
    return _max_unpool(1, input, indices, (kernel_size, stride, padding), output_size)


@arguments.unwrapping
def max_unpool2d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool2d`: puts each value at its index, with zeros elsewhere.

    Args:
      input: `(N, C, H, W)` or `(C, H, W)`.
      indices: integers of the same shape, as `max_pool2d` returns them. If an index is repeated,
        the last value stays.
      kernel_size: that of the pooling to undo.
      stride: that of the pooling. The default is `kernel_size`.
      padding: that of the pooling.
      output_size: the spatial size before pooling, or the whole shape. It must be less than a
        stride away from the default, `(n - 1) * stride + kernel_size - 2 * padding`.

    Returns:
      `(N, C, H_out, W_out)` or `(C, H_out, W_out)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> x = jnp.array([[[1.0, 5.0], [3.0, 4.0]]])
      >>> F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2)
      Array([[[0., 5.],
              [0., 0.]]], dtype=float32)
    """
    return _max_unpool(2, input, indices, (kernel_size, stride, padding), output_size)


@arguments.unwrapping
def max_unpool3d(
    input: Array,
    indices: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Ints | None = None,
) -> jax.Array:
    """`torch.nn.functional.max_unpool3d`. Its options are those of `max_unpool2d`.

    Args:
      input: `(N, C, D, H, W)` or `(C, D, H, W)`.
      indices: integers of the same shape, as `max_pool3d` returns them.

    Returns:
      `(N, C, D_out, H_out, W_out)` or `(C, D_out, H_out, W_out)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.max_unpool3d(jnp.array([[[[9.0]]]]), jnp.array([[[[6]]]]), 2).ravel()
      Array([0., 0., 0., 0., 0., 0., 9., 0.], dtype=float32)
    """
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
    """The geometry of each axis, and the options for `jaxkernels.max_pool` or `avg_pool`."""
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
        # Our argmax is the first of several NaNs, and PyTorch's is the last.
        places = argmax.positions(x.shape, range(x.ndim - rank, x.ndim))
        last = maximum(jnp.where(jnp.isnan(x), places, 0))
        return values, jnp.where(jnp.isnan(values), last, indices)

    wanted = arguments.flag("return_indices", return_indices)
    return with_last_nan(input) if wanted else maximum(input)


@_arguments.with_torch_names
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
    with_indices = functools.partial(pool.max_pool_with_indices, **options)
    result = _maxima(rank, input, maximum, with_indices, return_indices)
    # A dilated window can miss every element. Our operator gives 0 there, and PyTorch -inf.
    values, *indices = result if return_indices else (result,)
    filled = {i - rank: tables.real_elements(axis) > 0 for i, axis in enumerate(axes)}
    values = argmax.zero_empty(values, filled, argmax.lowest(values.dtype))
    return (values, *indices) if indices else values


@_arguments.with_torch_names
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
    divisor: Literal["valid", "padded"] | int
    divisor = "padded" if arguments.flag("count_include_pad", count_include_pad) else "valid"
    negate = False
    if divisor_override is not None:
        number = arguments.integer("divisor_override", divisor_override, minimum=None)
        if number == 0:
            raise ValueError("divisor_override must not be 0")
        divisor, negate = abs(number), number < 0
    y = pool.avg_pool(input, divisor=divisor, **options)
    return -y if negate else y


def _adaptive_options(sizes: Sequence[int], output_size: object) -> dict[str, Any]:
    items = arguments.static("output_size", output_size)
    if isinstance(items, list) and len(items) == len(sizes) > 1:
        items = [size if item is None else item for item, size in zip(items, sizes, strict=True)]
    return {"size": arguments.integers("output_size", items, len(sizes)), "data_format": FORMAT}


@_arguments.with_torch_names
def _adaptive_max_pool(
    rank: int, input: Array, output_size: object, return_indices: object
) -> Maxima:
    options = _adaptive_options(_arguments.spatial_extents(input, rank, integers=True), output_size)
    maximum = functools.partial(pool.adaptive_max_pool, **options)
    with_indices = functools.partial(pool.adaptive_max_pool_with_indices, **options)
    return _maxima(rank, input, maximum, with_indices, return_indices)


@_arguments.with_torch_names
def _adaptive_avg_pool(rank: int, input: Array, output_size: object) -> jax.Array:
    options = _adaptive_options(_arguments.spatial_extents(input, rank), output_size)
    return pool.adaptive_avg_pool(input, **options)


@_arguments.with_torch_names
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
    return pool.max_unpool(input, indices, outs, data_format=FORMAT)
