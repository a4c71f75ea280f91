"""The drop-in replacement for `lax.conv_general_dilated`, on our differentiable convolutions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import dispatch
from jaxkernels._src.graph.equations import kind
from jaxkernels._src.ops.conv import primitives
from jaxkernels._src.ops.conv.from_lax import Call
from jaxkernels._src.ops.conv.spec import ConvSpec
from jaxkernels._src.windows import Sliding

_NAME = "conv_general_dilated"


def run(lhs: Any, rhs: Any, *arguments_of_lax: Any) -> jax.Array:
    """What `lax.conv_general_dilated` returns for the same arguments."""

    def call_lax(lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        # An option may be a JAX array, whose entries must stay concrete.
        with jax.ensure_compile_time_eval():
            return lax.conv_general_dilated(lhs, rhs, *arguments_of_lax)

    # Tracing raises lax's own errors, and resolves its many spellings of the call.
    *_, eqn = jax.make_jaxpr(call_lax)(lhs, rhs).eqns
    if not kind(eqn):
        return lax.conv_general_dilated(lhs, rhs, *arguments_of_lax)
    call, types = Call.of(eqn), [variable.aval for variable in (*eqn.invars, *eqn.outvars)]
    if call.refusal(*types) or not _is_ours(call, *types):
        return call.on_lax(lhs, rhs)
    return _convolve(call, lhs, rhs)


def _is_transposed(call: Call) -> bool:
    return any(dilation != 1 for dilation in call.lhs_dilation)


def _is_ours(call: Call, lhs: Any, rhs: Any, result: Any) -> bool:
    """Whether `conv2d`, its transpose or one of their siblings gives the same type and values."""
    return (
        lhs.ndim > 2
        and result.dtype in (lhs.dtype, np.float32)
        and not result.weak_type
        and (call.precision is None or type(call.precision) is tuple)
        and call.out_sharding is None
        and call.batch_group_count == 1
        and not (_is_transposed(call) and max(call.window_strides) > 1)
    )


def _spec(call: Call, lhs: jax.Array, rhs: jax.Array, channels_first: bool) -> ConvSpec:
    """With input dilation, the spec of the convolution whose transpose the call is."""
    numbers, axes = call.dimension_numbers, []
    channels = lhs.shape[numbers.lhs_spec[1]], rhs.shape[numbers.rhs_spec[0]]
    for w in call.windows(lhs, rhs):
        if _is_transposed(call):
            low, high = w.span - 1 - w.low, w.span - 1 - w.high
            axes.append(Sliding(w.out, w.kernel, w.spread, w.dilation, low, high, w.size))
        else:
            axes.append(Sliding(w.size, w.kernel, w.stride, w.dilation, w.low, w.high, w.out))
    inputs, outputs = channels[::-1] if _is_transposed(call) else channels
    groups = int(call.feature_group_count)
    return ConvSpec(tuple(axes), channels_first, inputs, outputs, groups, None, call.precision)


def _transposed_weight(weight: jax.Array, groups: int) -> jax.Array:
    """Flips the taps of an `(out, in/groups, *kernel)`, and swaps each group's two channel axes."""
    grouped = jnp.flip(weight, range(2, weight.ndim)).reshape(groups, -1, *weight.shape[1:])
    return lax.collapse(grouped.swapaxes(1, 2), 0, 2)


def _on_cpu(call: Call, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Moves the axes to the nearer of our two data formats, and back."""
    numbers, dtype = call.dimension_numbers, np.dtype(call.preferred_element_type or lhs.dtype)
    channels_first = numbers.lhs_spec[1] == 1
    spec = _spec(call, lhs, rhs, channels_first)
    # lax lists the axes of each array in channels-first order.
    spatial = range(2, lhs.ndim)
    image_order = (0, 1, *spatial) if channels_first else (0, *spatial, 1)
    x = lhs.transpose([numbers.lhs_spec[axis] for axis in image_order])
    weight, weight_order = rhs, numbers.rhs_spec
    if _is_transposed(call):
        weight = _transposed_weight(rhs.transpose(weight_order), spec.groups)
        weight_order = range(rhs.ndim)
    layout = range(rhs.ndim) if channels_first else (*spatial, 1, 0)
    weight = weight.transpose([weight_order[axis] for axis in layout])
    result = "input" if _is_transposed(call) else "output"
    product = primitives.Product(_NAME, None, spec, result, dtype)
    y = product.run(x.astype(dtype), weight.astype(dtype))
    return jnp.moveaxis(y, range(y.ndim), [numbers.out_spec[axis] for axis in image_order])


def _compute(call: Call, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    on_cpu = functools.partial(_on_cpu, call)
    return dispatch.by_platform(lhs, rhs, cpu=on_cpu, default=call.on_lax)


_convolve = dispatch.operator(_NAME, _compute)
