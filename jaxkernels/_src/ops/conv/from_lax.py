"""Reads a call of `lax`'s convolution as one of our kernels.

JAX writes both gradients of a convolution as convolutions, with the axes in other roles. They are
recognised by those roles, so that no large array has to be transposed.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxkernels._src import arguments
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive
from jaxkernels._src.native.dot import instructions
from jaxkernels._src.ops.conv import layers, problem
from jaxkernels._src.ops.conv.problem import Problem, WeightLayout, Window


@dataclasses.dataclass(frozen=True)
class Call:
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

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Call":
        params: Any = {field.name: eqn.params.get(field.name) for field in dataclasses.fields(cls)}
        return cls(**params)

    def on_lax(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return lax.conv_general_dilated(lhs, rhs, **vars(self))

    def windows(self, lhs: Any, rhs: Any) -> list[Window]:
        numbers, windows = self.dimension_numbers, []
        for i, (a, b) in enumerate(zip(numbers.lhs_spec[2:], numbers.rhs_spec[2:], strict=True)):
            stride, spread = int(self.window_strides[i]), int(self.lhs_dilation[i])
            dilation, (low, high) = int(self.rhs_dilation[i]), map(int, self.padding[i])
            size, taps = lhs.shape[a], rhs.shape[b]
            out = ((size - 1) * spread + low + high - (taps - 1) * dilation) // stride + 1
            windows.append(Window(size, taps, stride, dilation, low, high, out, spread))
        return windows

    def refusal(self, lhs: Any, rhs: Any, result: Any, *, are_bytes: bool = False) -> str | None:
        """Why no kernel gives what `lax` would, for arguments and a result of these types."""
        if reason := instructions.refusal(self.precision, lhs, rhs, result, are_bytes=are_bytes):
            return reason
        steps = *self.window_strides, *self.lhs_dilation, *self.rhs_dilation
        if any(map(jax.export.is_symbolic_dim, steps)):
            return "a stride or a dilation is symbolic"
        if lhs.ndim - 2 > arguments.MAX_RANK:
            return f"the kernels take at most {arguments.MAX_RANK} spatial axes"
        padded = math.prod(
            w.size * w.spread + abs(w.low) + abs(w.high) for w in self.windows(lhs, rhs)
        )
        numbers = self.dimension_numbers
        channels = max(lhs.shape[numbers.lhs_spec[1]], rhs.shape[numbers.rhs_spec[0]])
        if max((padded * channels, *steps)) > arguments.MAX_IMAGE_ELEMENTS:
            return "one padded image has more than 2**31 - 1 elements"
        return None


def _channels_last(spec: Sequence[int]) -> list[int]:
    return [spec[0], *spec[2:], spec[1]]


def _restored(y: jax.Array, order: Sequence[int]) -> jax.Array:
    """Undoes a transpose by `order`."""
    return y.transpose(np.argsort(order).tolist())


def _is_weight_gradient(call: Call, windows: Sequence[Window]) -> bool:
    """Such a call sums over the batch, with a window as large as the image."""
    is_wide = math.prod(w.kernel for w in windows) >= math.prod(w.out for w in windows)
    swaps_batch = call.dimension_numbers.lhs_spec[1] == 0 or call.batch_group_count > 1
    return is_wide and swaps_batch and call.feature_group_count == 1


def run(
    name: str,
    call: Call,
    windows: Sequence[Window],
    dtype: Any,
    view: View,
    flipped: bool,
    lhs: jax.Array,
    rhs: jax.Array,
) -> jax.Array:
    """The call's result. Its weight is that `view` of `rhs`, with its taps `flipped` or not."""
    numbers = call.dimension_numbers
    if _is_weight_gradient(call, windows) and not flipped and lhs.dtype.itemsize > 1:
        return _weight_gradient(name, call, windows, dtype, lhs, view.of(rhs))
    groups = int(call.feature_group_count * call.batch_group_count)
    x = lhs.transpose(_channels_last(numbers.lhs_spec))
    if call.batch_group_count > 1:
        x = jax.numpy.moveaxis(x.reshape(groups, -1, *x.shape[1:]), 0, -2)
    layout = WeightLayout.of_view(view, numbers.rhs_spec, groups)
    if layout is None:
        outputs, inputs, *taps = numbers.rhs_spec
        rhs = view.of(rhs).transpose(*taps, inputs, outputs)
        layout = WeightLayout.channels_last(rhs.shape, groups)
    layout = dataclasses.replace(layout, flipped=flipped)
    task = _problem(call, windows, layout, x, rhs)
    shape = x.shape[0], *(w.out for w in windows), task.output_shape[-1]
    (y,) = primitive.run(layers.convolution(name, task, shape, dtype), x, rhs)
    return _restored(y, _channels_last(numbers.out_spec))


def _problem(
    call: Call, windows: Sequence[Window], layout: WeightLayout, x: jax.Array, other: jax.Array
) -> Problem:
    is_exact, dtypes = problem.is_exact(call.precision), (str(x.dtype), str(other.dtype))
    return Problem(x.shape[0], problem.planar(windows), layout, False, is_exact, dtypes)


def _weight_gradient(
    name: str, call: Call, windows: Sequence[Window], dtype: Any, lhs: jax.Array, rhs: jax.Array
) -> jax.Array:
    """The call's result is the taps of the convolution of `lhs`, and its window is the outputs."""
    (lhs_spec, rhs_spec, out_spec), groups = call.dimension_numbers, int(call.batch_group_count)
    x, g = (a.transpose(s[1], *s[2:], s[0]) for a, s in ((lhs, lhs_spec), (rhs, rhs_spec)))
    swapped = [
        dataclasses.replace(w, kernel=w.out, out=w.kernel, stride=w.dilation, dilation=w.stride)
        for w in windows
    ]
    shape = *(w.out for w in windows), x.shape[-1] // groups, g.shape[-1]
    task = _problem(call, swapped, WeightLayout.channels_last(shape, groups), x, g)
    (gradient,) = primitive.run(layers.weight_gradient(name, task, shape, dtype), x, g)
    return _restored(gradient, [*out_spec[2:], out_spec[0], out_spec[1]])
