"""Applies stencils to an image's rows, a block of samples at a time.

The backward pass locates the samples again, so it keeps nothing but the arguments.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import autodiff, blocks, dispatch, fusion, sampling, separable
from jaxkernels._src.stencils import Stencil

Locate = Callable[..., Stencil]

# Operands of the one reduction that gives the weights' gradients.
_REDUCED_TOGETHER = 4


@dataclasses.dataclass(frozen=True)
class Form:
    """How a platform runs the sampler."""

    # Whether each stage is compiled apart from its neighbours.
    isolate: bool
    # The most elements that one block gathers going forward, and scatters going backward.
    forward_elements: int
    backward_elements: int

    def stage(self, function: Callable[..., Any], *args: Any) -> Any:
        return fusion.isolated(function, *args) if self.isolate else function(*args)


CPU = Form(isolate=True, forward_elements=1 << 22, backward_elements=1 << 20)
PORTABLE = Form(isolate=False, forward_elements=1 << 26, backward_elements=1 << 24)
# A tap's weight, row and their gradients take as much memory as this many channels.
_FEWEST_CHANNELS = 8
# Up to this many taps go forward as one block, which writes the result once, not three times.
_FEW_TAPS = 1 << 20


def block_size(extent: int, taps: int, channels: int, elements: int) -> int:
    """How many of `extent` items, of `taps` taps each, a block of `elements` takes."""
    return blocks.even_size(extent, elements // (taps * max(channels, _FEWEST_CHANNELS)))


def differentiable(
    forward: Callable[..., jax.Array], backward: Callable[..., Any], *arrays: jax.Array
) -> jax.Array:
    """`forward(form, *arrays)` in the platform's form, with `backward(form, g, *arrays)`."""

    def run(form: Form) -> dispatch.Kernel:
        passes = functools.partial(forward, form), functools.partial(backward, form)
        return functools.partial(autodiff.with_gradient, *passes)

    return dispatch.by_platform(*arrays, cpu=run(CPU), default=run(PORTABLE))


def _nearest(row: jax.Array) -> jax.Array:
    return jnp.maximum(row, ~row)


def _read(rows: jax.Array, row: jax.Array) -> jax.Array:
    # A weight of 0 would not do: the nearest row may hold NaN.
    return jnp.where(row[..., None] >= 0, sampling.read_rows(rows, _nearest(row)), 0)


def largest_divisor(count: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if count % size == 0)


def sample(
    form: Form, rows: jax.Array, stencil: Stencil, sums: jax.Array | None = None
) -> jax.Array:
    """The samples, `(N, ..., C)`, of `rows` of `(N, rows, C)`, added to `sums` if given."""

    def add(sums: jax.Array | None, rows: jax.Array, stencil: Stencil) -> jax.Array:
        weights, indices = (jnp.unstack(array, axis=1) for array in stencil)
        total = sampling.weighted_sum([_read(rows, row) for row in indices], weights)
        return total if sums is None else sums + total

    def add_group(sums: jax.Array | None, first: Any) -> tuple[jax.Array, None]:
        group = Stencil(*(lax.dynamic_slice_in_dim(a, first, unrolled, 1) for a in stencil))
        return form.stage(add, sums, rows, group), None

    batch, count, *shape = stencil.row.shape
    unrolled = largest_divisor(count, separable.MAX_UNROLLED)
    if unrolled == count:
        return add_group(sums, 0)[0]
    if sums is None:
        sums = jnp.zeros_like(rows, shape=(batch, *shape, rows.shape[-1]))
    result: jax.Array = lax.scan(add_group, sums, jnp.arange(0, count, unrolled))[0]
    return result


def pull_back(
    form: Form, locate: Locate, rows: jax.Array, d_rows: jax.Array, g: jax.Array, *fields: Any
) -> tuple[jax.Array, Any]:
    """For `sample(form, rows, locate(*fields))` and its cotangent `g`, adds to `d_rows`.

    Returns that and the gradient of `fields[0]`; the other fields are constants.
    """

    def weight_gradient(rows: jax.Array, row: jax.Array, g: jax.Array) -> Sequence[jax.Array]:
        parts = jnp.split(row, largest_divisor(row.shape[1], _REDUCED_TOGETHER), axis=1)
        values = [sampling.read_rows(rows, _nearest(part)) for part in parts]
        # Masking the sums, not the values, keeps branches out of the loop over channels.
        sums = sampling.weight_gradients(values, g[:, None])
        return [jnp.where(part >= 0, total, 0) for part, total in zip(parts, sums, strict=True)]

    def field_gradient(d_weights: Sequence[jax.Array], moving: Any, *fixed: Any) -> Any:
        _, pull = jax.vjp(lambda moving: locate(moving, *fixed).weight, moving)
        return pull(jnp.concatenate(d_weights, axis=1))[0]

    weight, row = form.stage(locate, *fields)
    d_weights = form.stage(weight_gradient, rows, row, g)
    updates = jnp.where(row[..., None] >= 0, weight[..., None] * g[:, None], 0)
    d_rows = sampling.add_rows(d_rows, _nearest(row), updates)
    return d_rows, form.stage(field_gradient, d_weights, *fields)


def resample(locate: Locate, rows: jax.Array, *fields: jax.Array) -> jax.Array:
    """Samples `rows` with the stencil `locate(fields)`; each field is `(N, queries, ...)`.

    `locate` treats every query alike, and is given one block of them at a time.
    """
    batch, count, queries, *shape = jax.eval_shape(locate, fields).row.shape
    result_shape = (batch, queries, *shape, rows.shape[-1])
    if 0 in (count, *rows.shape, *result_shape):
        return jnp.zeros_like(rows, shape=result_shape)

    def taps(rows: jax.Array) -> Any:
        return blocks.known_batch(rows) * count * math.prod(shape)

    def loop(step: Any, carry: Any, rows: jax.Array, elements: int) -> Any:
        size = block_size(queries, taps(rows), rows.shape[-1], elements)
        return blocks.loop(step, carry, [queries], [size])

    def read(form: Form, block: blocks.Block, arrays: Sequence[jax.Array]) -> Any:
        return form.stage(lambda block, arrays: [block.read(a) for a in arrays], block, arrays)

    def forward(form: Form, rows: jax.Array, *fields: jax.Array) -> jax.Array:
        def step(y: jax.Array, block: blocks.Block) -> jax.Array:
            stencil = form.stage(locate, read(form, block, fields))
            return block.write(y, sample(form, rows, stencil))

        if queries * taps(rows) <= _FEW_TAPS:
            return sample(form, rows, form.stage(locate, fields))
        zeros = jnp.zeros_like(rows, shape=result_shape)
        y: jax.Array = loop(step, zeros, rows, form.forward_elements)
        return y

    def backward(form: Form, g: jax.Array, rows: jax.Array, *fields: jax.Array) -> Any:
        def step(sums: Sequence[jax.Array], block: blocks.Block) -> Sequence[jax.Array]:
            d_rows, *d_fields = sums
            cotangent, *parts = read(form, block, [g, *fields])
            d_rows, d_parts = pull_back(form, locate, rows, d_rows, block.once(cotangent), parts)
            pairs = zip(d_fields, d_parts, strict=True)
            return [d_rows, *(block.write(d, block.read(d) + part) for d, part in pairs)]

        zeros = [jnp.zeros_like(array) for array in (rows, *fields)]
        return loop(step, zeros, rows, form.backward_elements)

    return differentiable(forward, backward, rows, *fields)
