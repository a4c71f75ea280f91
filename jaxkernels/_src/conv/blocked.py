"""Convolution as one batched matrix product for each block of the output.

A block's inputs are spread into a matrix, axis by axis: an axis with Winograd tiles adds
independent products, and a direct axis adds its taps to the contraction, as im2col does. The
backward pass runs the same steps transposed, so both gradients share Winograd's saving.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff, blocks, fusion, separable
from jaxkernels._src.conv import winograd
from jaxkernels._src.conv.plan import Plan, Tiling
from jaxkernels._src.conv_spec import ConvSpec
from jaxkernels._src.taps import Taps


def convolve(spec: ConvSpec, plan: Plan, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums of a channels-last convolution."""
    return autodiff.with_gradient(
        functools.partial(_forward, spec, plan), functools.partial(_backward, spec, plan), x, weight
    )


def _forward(spec: ConvSpec, plan: Plan, x: jax.Array, weight: jax.Array) -> jax.Array:
    matrices = _weight_matrices(spec, plan, weight)

    def step(y: jax.Array, block: blocks.Block) -> jax.Array:
        return block.write(y, _block(spec, plan, _window(plan, block, x), matrices))

    y = jnp.zeros_like(x, matrices.dtype, shape=(x.shape[0], *spec.outs, spec.out_channels))
    return blocks.loop(step, y, spec.outs, [t.out for t in plan])


def _backward(
    spec: ConvSpec, plan: Plan, g: jax.Array, x: jax.Array, weight: jax.Array
) -> tuple[jax.Array, jax.Array]:
    matrices, to_weight = jax.vjp(functools.partial(_weight_matrices, spec, plan), weight)
    # Windows are added whole, into an array with room for their padding.
    reach = [(t.axis.out - t.out) * t.axis.stride + t.span for t in plan]

    def step(sums: Any, block: blocks.Block) -> tuple[jax.Array, jax.Array]:
        _, pull = jax.vjp(functools.partial(_block, spec, plan), _window(plan, block, x), matrices)
        d_window, d_matrices = pull(fusion.isolated(lambda g, b: b.once(b.read(g)), g, block))
        starts = [start * t.axis.stride for start, t in zip(block.starts, plan, strict=True)]
        place = blocks.Block(tuple(t.span for t in plan), starts, block.repeats)
        d_window += fusion.isolated(lambda dx, b: b.read(dx), sums[0], place)
        return place.write(sums[0], d_window), sums[1] + d_matrices

    padded = jnp.zeros_like(g, shape=(x.shape[0], *reach, spec.in_channels))
    padded, d_matrices = blocks.loop(
        step, (padded, jnp.zeros_like(matrices)), spec.outs, [t.out for t in plan]
    )
    return _unpad(plan, padded).astype(x.dtype), to_weight(d_matrices)[0]


def _unpad(plan: Plan, padded: jax.Array) -> jax.Array:
    for axis, t in enumerate(plan, start=1):
        index = np.arange(t.axis.size) + t.axis.low
        real = (index >= 0) & (index < min(padded.shape[axis], t.axis.stop + t.axis.low))
        padded = separable.take_or_zero(padded, axis, index, real)
    return padded


def _window(plan: Plan, block: blocks.Block, x: jax.Array) -> jax.Array:
    """The inputs of a block, widened, with their padding."""

    def read(x: jax.Array, starts: Sequence[jax.Array]) -> jax.Array:
        for axis, (t, start) in enumerate(zip(plan, starts, strict=True), start=1):
            index = start * t.axis.stride - t.axis.low + jnp.arange(t.span, dtype=jnp.int32)
            x = separable.take_or_zero(x, axis, index, (index >= 0) & (index < t.axis.stop))
        return x.astype(arguments.accumulator(x.dtype))

    return fusion.isolated(read, x, block.starts)


def _weight_matrices(spec: ConvSpec, plan: Plan, weight: jax.Array) -> jax.Array:
    """`(groups * points, taps * in/groups, out/groups)`, with the last axis's points first."""
    rank = len(plan)
    u = weight.astype(arguments.accumulator(weight.dtype))
    u = jnp.moveaxis(u.reshape(*u.shape[:-1], spec.groups, -1), -2, 0)
    for i, t in enumerate(plan):
        if t.tile > 1:
            taps = _banded(winograd.transforms(t.tile).weight, 1, 1, 3)
            u = _spread(u, taps, t.points, axis=i - rank - 2, to=1)
    return u.reshape(-1, math.prod(u.shape[-rank - 2 : -1]), u.shape[-1])


def _block(spec: ConvSpec, plan: Plan, window: jax.Array, matrices: jax.Array) -> jax.Array:
    """The convolution of one window, with no padding."""
    rank, batch = len(plan), window.shape[0]
    tiled = [(i - rank - 1, t) for i, t in enumerate(plan) if t.tile > 1]
    v = window.reshape(*window.shape[:-1], spec.groups, window.shape[-1] // spec.groups)
    v = jnp.moveaxis(v, -2, 0)
    for axis, t in tiled:
        taps = _banded(winograd.transforms(t.tile).input, t.tiles, t.tile, t.span)
        v = _spread(v, taps, t.points, axis, to=1)
    v = _unfold(plan, v)

    tiles = [t.tiles for t in plan]
    v = v.reshape(len(matrices), batch, math.prod(tiles), matrices.shape[1])
    m = jnp.einsum("pntk,pko->pnto", v, matrices, precision=spec.precision)
    m = m.reshape(spec.groups, *(t.points for _, t in reversed(tiled)), batch, *tiles, m.shape[-1])

    for axis, t in reversed(tiled):
        taps = _banded(winograd.transforms(t.tile).output.T, t.tiles, t.tile, t.out)
        m = _collect(m, taps, t.points, axis, source=1)
    return jnp.moveaxis(m, 0, -2).reshape(*m.shape[1:-1], spec.out_channels)


def _banded(matrix: Any, tiles: int, step: int, size: int) -> Taps:
    """Applies `matrix` at `tiles` places, `step` apart. Output `p * tiles + t` is row `p` at `t`."""
    row, tile, column = np.ogrid[: len(matrix), :tiles, : matrix.shape[1]]
    index = tile * step + column
    values = matrix[:, None] * (index < size)
    shape = (len(matrix) * tiles, size)
    return Taps.from_entries(shape, row * tiles + tile, np.minimum(index, size - 1), values)


def _spread_pass(x: jax.Array, taps: Taps, rows: int, axis: int, to: int) -> jax.Array:
    axis %= x.ndim
    y = separable.weighted_sum(x, {axis: taps})
    y = y.reshape(*y.shape[:axis], rows, taps.out // rows, *y.shape[axis + 1 :])
    return jnp.moveaxis(y, axis, to)


def _collect_pass(y: jax.Array, taps: Taps, axis: int, source: int) -> jax.Array:
    axis %= y.ndim - 1
    y = lax.collapse(jnp.moveaxis(y, source, axis), axis, axis + 2)
    return separable.weighted_sum(y, {axis: taps.transposed})


def _passes(taps: Taps, rows: int, axis: int, other: int) -> list[Callable[..., jax.Array]]:
    return [
        functools.partial(fusion.isolated, lambda x: _spread_pass(x, taps, rows, axis, other)),
        functools.partial(fusion.isolated, lambda y: _collect_pass(y, taps, axis, other)),
    ]


def _spread(x: jax.Array, taps: Taps, rows: int, axis: int, to: int) -> jax.Array:
    """Leaves tiles on `axis`, and puts the `rows` of a banded matrix on a new axis `to`."""
    spread, collect = _passes(taps, rows, axis, to)
    return autodiff.linear(spread, collect, x)


def _collect(y: jax.Array, taps: Taps, rows: int, axis: int, source: int) -> jax.Array:
    """The transpose of `_spread`."""
    spread, collect = _passes(taps, rows, axis, source)
    return autodiff.linear(collect, spread, y)


def _unfold(plan: Plan, v: jax.Array) -> jax.Array:
    """Puts the taps of the direct axes before the channels, in one pass."""
    rank = len(plan)
    direct = [
        (v.ndim - 1 - rank + i, t) for i, t in enumerate(plan) if t.tile == 1 and t.span > t.tiles
    ]
    if not direct:
        return v

    def selection(t: Tiling) -> Taps:
        return _banded(np.eye(t.axis.span)[:: t.axis.dilation], t.tiles, t.axis.stride, t.span)

    def unfold(v: jax.Array) -> jax.Array:
        for axis, t in direct:
            v = _spread_pass(v, selection(t), t.taps, axis, -2)
        return v

    def fold(v: jax.Array) -> jax.Array:
        for axis, t in reversed(direct):
            v = _passes(selection(t), t.taps, axis, -2)[1](v)
        return v

    return autodiff.linear(functools.partial(fusion.isolated, unfold), fold, v)
