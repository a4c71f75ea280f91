"""The sampler: weighted sums of an image's rows, a block of queries at a time.

A row holds all the channels that share a position, which XLA gathers as a vector. Rows are read in
their own type and summed in that of the weights. The backward pass locates the samples again, so
it keeps nothing but the arguments.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, arrays, autodiff
from jaxkernels._src.sampler import blocks
from jaxkernels._src.sampler.stencils import Stencil

# The most gathers that are written out. XLA's CPU compiler fuses those, but no sum over an axis.
MAX_UNROLLED = 16


def largest_divisor(count: int, limit: int) -> int:
    return max(size for size in range(1, limit + 1) if count % size == 0)


def _nearest(row: jax.Array) -> jax.Array:
    return jnp.maximum(row, ~row)


def _read(rows: jax.Array, row: jax.Array, dtype: Any) -> jax.Array:
    """`(N, rows, C)` at the rows `(N, ...)`, or those nearest to them, as `(N, ..., C)`."""
    return jax.vmap(lambda rows, row: arrays.take(rows, 0, row))(rows, _nearest(row)).astype(dtype)


def sample(rows: jax.Array, stencil: Stencil) -> jax.Array:
    """The samples, `(N, ..., C)`, of `rows` of `(N, rows, C)`."""
    unrolled = largest_divisor(stencil.row.shape[1], MAX_UNROLLED)
    # A weight of 0 would not do for a tap outside: the nearest row may hold NaN.
    terms = (
        jnp.where(row[..., None] >= 0, _read(rows, row, weight.dtype), 0) * weight[..., None]
        for weight, row in zip(*(jnp.split(a, unrolled, axis=1) for a in stencil), strict=True)
    )
    return functools.reduce(jnp.add, jnp.unstack(functools.reduce(jnp.add, terms), axis=1))


def pull_back(
    locate: Callable[..., Stencil],
    rows: jax.Array,
    d_rows: jax.Array,
    g: jax.Array,
    *fields: jax.Array,
) -> tuple[jax.Array, Sequence[jax.Array]]:
    """For `sample(rows, locate(*fields))` and its cotangent `g`, adds to the wide `d_rows`.

    Returns that and the gradients of `fields`.
    """

    def add(d_rows: jax.Array, row: jax.Array, values: jax.Array) -> jax.Array:
        return d_rows.at[row].add(values, mode="promise_in_bounds", wrap_negative_indices=False)

    def weight_and_row(*fields: jax.Array) -> tuple[jax.Array, jax.Array]:
        weight, row = locate(*fields)
        return weight, row

    weight, pull, row = jax.vjp(weight_and_row, *fields, has_aux=True)
    g = g.astype(weight.dtype)[:, None]
    d_weight = jnp.where(row >= 0, (_read(rows, row, g.dtype) * g).sum(-1), 0)
    updates = jnp.where(row[..., None] >= 0, weight[..., None] * g, 0)
    return jax.vmap(add)(d_rows, _nearest(row), updates), pull(d_weight)


def resample(
    locate: Callable[..., Stencil],
    rows: jax.Array,
    *fields: jax.Array,
    finish: Callable[..., jax.Array] | None = None,
    parameters: Sequence[jax.Array] = (),
) -> jax.Array:
    """Samples `rows` with the stencil `locate(first, *fields)`; each field is `(N, queries, ...)`.

    `locate` is given one block of queries at a time, and the number of the first.
    `finish(samples, *parameters)` turns a block's samples into its part of the result, by default
    by rounding them to the type of `rows`.
    """
    dtype, count = rows.dtype, len(fields)
    finish = finish or (lambda samples: samples.astype(dtype))

    def compute(first: Any, rows: jax.Array, *others: jax.Array) -> jax.Array:
        return finish(sample(rows, locate(first, *others[:count])), *others[count:])

    taps = jax.eval_shape(functools.partial(locate, 0), *fields).row.shape
    queries = taps[2]
    if 0 in (*taps, *rows.shape):
        shape = (taps[0], *taps[2:], rows.shape[-1])
        return finish(jnp.zeros_like(rows, arguments.accumulation_dtype(dtype), shape), *parameters)
    result = jax.eval_shape(functools.partial(compute, 0), rows, *fields, *parameters)

    def forward(size: int, rows: jax.Array, *others: jax.Array) -> jax.Array:
        def step(y: jax.Array, block: blocks.Block) -> jax.Array:
            parts = map(block.read, others[:count])
            return block.write(y, compute(block.start, rows, *parts, *others[count:]))

        shape = (rows.shape[0], *result.shape[1:])
        return blocks.loop(step, jnp.zeros_like(rows, result.dtype, shape), queries, size)

    def backward(size: int, g: jax.Array, rows: jax.Array, *others: jax.Array) -> Any:
        fields, parameters = others[:count], others[count:]

        def step(sums: Any, block: blocks.Block) -> Any:
            d_rows, d_fields, d_parameters = sums
            at, parts = functools.partial(locate, block.start), [*map(block.read, fields)]
            _, pull = jax.vjp(finish, sample(rows, at(*parts)), *parameters)
            d_samples, *shares = pull(block.once(block.read(g)))
            d_rows, d_parts = pull_back(at, rows, d_rows, d_samples, *parts)
            pairs = zip(d_fields, d_parts, strict=True)
            d_fields = [block.write(d, block.once(part, block.read(d))) for d, part in pairs]
            return d_rows, d_fields, jax.tree.map(jnp.add, d_parameters, shares)

        d_rows = jnp.zeros_like(rows, arguments.accumulation_dtype(dtype))
        zeros = d_rows, [*map(jnp.zeros_like, fields)], [*map(jnp.zeros_like, parameters)]
        d_rows, d_fields, d_parameters = blocks.loop(step, zeros, queries, size)
        return [d_rows.astype(dtype), *d_fields, *d_parameters]

    # A half type should halve the memory. But the gradient of its rows is summed in float32, and
    # that of a parameter needs the samples stored, so the blocks have to make up for it.
    share = 1 / 3 if parameters and dtype.itemsize == 2 else 1
    sized = functools.partial(blocks.sized, queries, taps, result, rows, *fields)
    passes = sized(run=forward), sized(run=backward, share=share)
    return autodiff.with_gradient(*passes, rows, *fields, *parameters)
