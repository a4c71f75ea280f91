"""What one would write with JAX alone. Arrays are channels-last or channels-first, as raced."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks.contestant import Task
from jaxkernels._src import data_format

_ELEMENTWISE: dict[str, Any] = {"exp": jnp.exp, "tanh": jnp.tanh} | {
    name: getattr(jax.nn, name) for name in ("relu", "relu6", "leaky_relu", "sigmoid", "swish")
}


def forward(task: Task) -> Callable[[Any], jax.Array] | None:
    """None where JAX has no such operator."""
    operator = task.workload.operator
    if operator in _ELEMENTWISE:
        return lambda arrays: _ELEMENTWISE[operator](arrays["x"])
    function = _OPERATORS.get(operator)
    return function and (lambda arrays: function(task, **arrays))


def _spatial(task: Task) -> tuple[int, ...]:
    return data_format.spatial_axes(task.rank + 2, task.workload.channels_first)


def _convolve(task: Task, x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
    axes = "DHW"[-task.rank :]
    layouts = ("NC{}", "OI{}", "NC{}") if task.workload.channels_first else ("N{}C", "{}IO", "N{}C")
    y = lax.conv_general_dilated(
        x,
        weight,
        task.per_axis("stride", 1),
        [(p, p) for p in task.per_axis("padding", 0)],
        rhs_dilation=task.per_axis("dilation", 1),
        dimension_numbers=tuple(layout.format(axes) for layout in layouts),
        feature_group_count=task.workload.options.get("groups", 1),
    )
    return y + jnp.expand_dims(bias, (0, *_spatial(task)))


def _deform_conv2d(
    task: Task, weight: jax.Array, bias: jax.Array, **images: jax.Array
) -> jax.Array:
    first, dtype = task.workload.channels_first, weight.dtype
    x, offset, mask = (
        data_format.to_channels_last(images[name], first) for name in ("x", "offset", "mask")
    )
    weight = data_format.weight_to_channels_last(weight, first)
    (n, height, width, _), (_, out_h, out_w, _), (kh, kw, _, _) = x.shape, mask.shape, weight.shape
    offset = offset.astype(jnp.float32).reshape(n, out_h, out_w, -1, kh, kw, 2)
    offset_groups = offset.shape[3]
    image, i, j, group, r, c = np.ogrid[tuple(map(slice, offset.shape[:-1]))]
    stride, padding = task.per_axis("stride", 1), task.per_axis("padding", 0)
    rows = i * stride[0] + r - padding[0] + offset[..., 0]
    columns = j * stride[1] + c - padding[1] + offset[..., 1]
    x = x.reshape(n, height, width, offset_groups, -1)
    samples = jnp.zeros((), dtype)
    for row, row_weight in _neighbours(rows, height):
        for column, column_weight in _neighbours(columns, width):
            factor = (row_weight * column_weight * mask.reshape(rows.shape)).astype(dtype)
            samples += x[image, row, column, group] * factor[..., None]
    groups = task.workload.options.get("groups", 1)
    samples = jnp.moveaxis(samples, 3, 5).reshape(n, out_h, out_w, kh, kw, groups, -1)
    y = jnp.einsum("nhwijgc,ijcgo->nhwgo", samples, weight.reshape(*weight.shape[:3], groups, -1))
    return data_format.from_channels_last(y.reshape(n, out_h, out_w, -1) + bias, first)


def _neighbours(position: jax.Array, size: int) -> list[tuple[jax.Array, jax.Array]]:
    low = jnp.floor(position).astype(jnp.int32)
    return [
        (index.clip(0, size - 1), jnp.where((index >= 0) & (index < size), weight, 0))
        for index, weight in ((low, low + 1 - position), (low + 1, position - low))
    ]


def _reduce_window(task: Task, x: jax.Array, identity: float, combine: Any) -> jax.Array:
    def every_axis(option: str, other: int) -> list[int]:
        values = dict(zip(_spatial(task), task.per_axis(option, other), strict=True))
        return [values.get(axis, other) for axis in range(x.ndim)]

    pads = [(p, p) for p in every_axis("padding", 0)]
    window, stride = every_axis("window", 1), every_axis("stride", 1)
    y: jax.Array = lax.reduce_window(x, identity, combine, window, stride, pads)
    return y


def _interpolate(task: Task, x: jax.Array) -> jax.Array:
    options = task.workload.options
    sizes = dict(zip(_spatial(task), options["size"], strict=True))
    shape = [sizes.get(axis, extent) for axis, extent in enumerate(x.shape)]
    method = options["method"].replace("cubic", "cubic-pytorch")
    return jax.image.resize(x, shape, method, antialias=False)


_OPERATORS: dict[str, Any] = {
    "conv2d": _convolve,
    "conv3d": _convolve,
    "deform_conv2d": _deform_conv2d,
    "max_pool": lambda task, x: _reduce_window(task, x, -math.inf, lax.max),
    "avg_pool": lambda task, x: (
        _reduce_window(task, x, 0.0, lax.add) / math.prod(task.workload.options["window"])
    ),
    "global_max_pool": lambda task, x: x.max(_spatial(task), keepdims=True),
    "global_avg_pool": lambda task, x: x.mean(_spatial(task), keepdims=True),
    "interpolate": _interpolate,
}
