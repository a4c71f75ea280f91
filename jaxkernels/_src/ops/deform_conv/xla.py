"""Portable deformable convolution: gather a block's samples, then one matrix product."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, data_format
from jaxkernels._src.ops.conv import activations
from jaxkernels._src.ops.deform_conv import columns
from jaxkernels._src.ops.deform_conv.spec import DeformSpec
from jaxkernels._src.sampler import resample


def operands(
    spec: DeformSpec, x: jax.Array, weight: jax.Array, fields: Sequence[jax.Array]
) -> list[jax.Array]:
    """Channels-last, with the pixels of the offset and the mask on one axis."""
    first = spec.conv.channels_first
    return [
        data_format.to_channels_last(x, first),
        data_format.weight_to_channels_last(weight, first),
        *(lax.collapse(data_format.to_channels_last(field, first), 1, -1) for field in fields),
    ]


def channels_last(
    spec: DeformSpec, bias: jax.Array | None, slope: Any, *arrays: jax.Array, dtype: Any = None
) -> jax.Array:
    """The result for `operands`."""
    y = _finished(spec, bias, slope, dtype or arrays[0].dtype, *arrays)
    return y.reshape(y.shape[0], *spec.conv.outs, y.shape[-1])


def run(
    spec: DeformSpec,
    x: jax.Array,
    weight: jax.Array,
    fields: Sequence[jax.Array],
    bias: jax.Array | None,
    slope: Any,
    dtype: Any = None,
) -> jax.Array:
    """The result, in the caller's format."""
    y = channels_last(spec, bias, slope, *operands(spec, x, weight, fields), dtype=dtype)
    return data_format.from_channels_last(y, spec.conv.channels_first)


def convolve(spec: DeformSpec, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> jax.Array:
    """The wide sums, `(N, pixels, out)`. `fields` are the flat offset and, if given, mask."""
    wide = arguments.accumulation_dtype(x.dtype)
    return _finished(spec.without_activation, None, None, wide, x, weight, *fields)


def _finished(
    spec: DeformSpec,
    bias: jax.Array | None,
    slope: Any,
    dtype: Any,
    x: jax.Array,
    weight: jax.Array,
    *fields: jax.Array,
) -> jax.Array:
    """`convolve` with bias and activation, in `dtype`. Only one block's sums are ever wide."""
    narrow, wide = x.dtype, arguments.accumulation_dtype(x.dtype)
    given = {"bias": bias, "slope": slope if spec.conv.activation == "leaky_relu" else None}
    extras = {name: value for name, value in given.items() if value is not None}

    def finish(samples: jax.Array, weight: jax.Array, *values: jax.Array) -> jax.Array:
        sums = columns.mix(spec, narrow, samples, weight)
        own = dict(zip(extras, values, strict=True))
        return activations.finish(spec.conv, sums, own.get("bias"), own.get("slope"), dtype)

    groups = x.reshape(*x.shape[:-1], spec.offset_groups, x.shape[-1] // spec.offset_groups)
    return resample.resample(
        functools.partial(columns.locate, spec, wide),
        lax.collapse(groups, 1, -1),
        *fields,
        finish=finish,
        # Wide, as the blocks' shares of their gradients are added up.
        parameters=[jnp.asarray(array, wide) for array in (weight, *extras.values())],
    )
