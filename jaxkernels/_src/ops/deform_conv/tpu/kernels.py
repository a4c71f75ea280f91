"""The TPU kernels of deformable convolution. Arrays are laid out by `plan.py`.

A TPU has no gather. So the scalar unit reads each sample's first row from SMEM and copies its
corners, two neighbouring rows at a time, out of the image in VMEM. Weighing them and the matrix
product then work on a whole tile. The scatter-add runs in order on one core, and needs no atomics.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxkernels._src.ops.deform_conv.tpu import plan as tpu_plan
from jaxkernels._src.ops.deform_conv.tpu.plan import CORNERS, LANES, Plan
from jaxkernels._src.pallas import indexing, launch

# The grid's axes, slowest first.
_CHUNK, _IMAGE, _TILE, _TAP = range(4)
# Copies in one turn of the loop, so that their loads and stores overlap.
_UNROLL = 8


def forward(plan: Plan, *arrays: jax.Array) -> jax.Array:
    """The padded sums, from the first rows, the corner weights, the image and the matrices."""

    def kernel(first: Any, weights: Any, image: Any, matrix: Any, sums: Any, pairs: Any) -> None:
        _clear(sums, _TAP)
        samples = _weigh(_gather(plan, first, image, pairs), weights)
        sums[...] += _dot(plan, samples, matrix[...], 1, 0)

    inputs = "first", "weights", "image", "matrix"
    (sums,) = _call(plan, "forward", kernel, inputs, ["sums"], _TILE, arrays)
    by_group = sums.reshape(plan.batch, plan.spec.conv.groups, -1, *sums.shape[2:]).sum(2)
    return lax.collapse(by_group.swapaxes(1, 2), 2)


def image_gradient(plan: Plan, *arrays: jax.Array) -> jax.Array:
    """From the first rows, the corner weights, the matrices and the sums' cotangent."""

    def kernel(first: Any, weights: Any, matrix: Any, g: Any, d_image: Any, pairs: Any) -> None:
        _clear(d_image, _TILE, _TAP)
        d_samples = _live(plan, _dot(plan, g[...], matrix[...], 1, 1))
        for corner, weight in enumerate(_columns(weights)):
            pairs[_corner(plan, corner)] = d_samples * weight

        def add(rows: Any, pair: Any) -> None:
            d_image[rows] += pairs[pair]

        _for_each_pair(plan, first, add)

    inputs = "first", "weights", "matrix", "cotangent"
    return _call(plan, "input_gradient", kernel, inputs, ["image"], _IMAGE, arrays)[0]


def weight_gradients(plan: Plan, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Of the corner weights and the matrices, from `forward`'s arrays and the sums' cotangent."""

    def kernel(*refs: Any) -> None:
        first, weights, image, matrix, g, d_weights, d_matrices, pairs = refs
        _clear(d_matrices, _IMAGE, _TILE, _TAP)
        corners = _gather(plan, first, image, pairs)
        d_matrices[pl.program_id(_TAP)] += _dot(plan, _weigh(corners, weights), g[...], 0, 0)
        d_samples = _dot(plan, g[...], matrix[...], 1, 1)
        for i, corner in enumerate(corners):
            d_weights[i : i + 1] = (corner * d_samples).T.sum(0, keepdims=True)

    inputs = "first", "weights", "image", "matrix", "cotangent"
    outputs = "chunk_weights", "matrices"
    parts, d_matrices = _call(plan, "weight_gradient", kernel, inputs, outputs, _CHUNK, arrays)
    by_group = parts.reshape(plan.batch, plan.spec.offset_groups, -1, *parts.shape[2:])
    return by_group.sum(2), d_matrices


def _clear(total: Any, *axes: int) -> None:
    """Zeroes a block that the grid's `axes` sum into, as they start."""

    @pl.when(functools.reduce(jnp.logical_and, [pl.program_id(axis) == 0 for axis in axes]))
    def _() -> None:
        # In pieces, since the compiler would unroll a whole image into straight code.
        extent = total.shape[0]
        size = 1 if len(total.shape) > 2 else min(extent, LANES)
        zeros = jnp.zeros((size, *total.shape[1:]), total.dtype)

        def piece(i: jax.Array, _: None) -> None:
            total[pl.ds(pl.multiple_of(i * size, size), size)] = zeros

        indexing.fold(extent // size, piece, None)
        if rest := extent % size:
            total[extent - rest :] = zeros[:rest]


def _pixels_left(plan: Plan) -> jax.Array:
    return plan.spec.pixels - pl.program_id(_TILE) * plan.tile


def _live(plan: Plan, values: jax.Array) -> jax.Array:
    """A tile's rows, with 0 past the last pixel."""
    pixel = lax.broadcasted_iota(jnp.int32, values.shape, 0)
    return jnp.where(pixel < _pixels_left(plan), values, np.float32(0))


def _for_each_pair(plan: Plan, first: Any, visit: Callable[[Any, Any], None]) -> None:
    """Calls `visit` with the index of each sample's upper and lower corners in image and buffer."""

    def step(turn: jax.Array, _: None) -> None:
        for pixel in (turn * _UNROLL + i for i in range(_UNROLL)):
            row = first[0, pixel]
            for side, distance in enumerate((0, plan.pitch)):
                visit(pl.ds(row + distance, 2), pl.ds(2 * (side * plan.tile + pixel), 2))

    pixels = jnp.minimum(_pixels_left(plan), plan.tile)
    lax.fori_loop(np.int32(0), lax.div(pixels + _UNROLL - 1, np.int32(_UNROLL)), step, None)


def _corner(plan: Plan, corner: int) -> Any:
    """Where the buffer of pairs holds one corner of each sample."""
    side, column = divmod(corner, 2)
    return pl.ds(2 * side * plan.tile + column, plan.tile, stride=2)


def _gather(plan: Plan, first: Any, image: Any, pairs: Any) -> list[jax.Array]:
    def copy(rows: Any, pair: Any) -> None:
        pairs[pair] = image[rows]

    _for_each_pair(plan, first, copy)
    return [_live(plan, pairs[_corner(plan, corner)]) for corner in range(CORNERS)]


def _columns(weights: Any) -> list[jax.Array]:
    """Each corner's weights as a column. In memory they are rows, which need no padding."""
    columns = weights[...].T
    return [columns[:, i : i + 1] for i in range(CORNERS)]


def _weigh(corners: Sequence[jax.Array], weights: Any) -> jax.Array:
    return functools.reduce(jnp.add, map(jnp.multiply, corners, _columns(weights)))


def _dot(plan: Plan, a: jax.Array, b: jax.Array, a_axis: int, b_axis: int) -> jax.Array:
    precision = tpu_plan.dot_precision(plan.spec.conv.precision)
    return lax.dot_general(a, b, (([a_axis], [b_axis]), ([], [])), precision, jnp.float32)


def _arrays(plan: Plan) -> dict[str, tuple[tuple[int, ...], pl.BlockSpec]]:
    """The shape of each array, and the block of it that a step of the grid sees."""
    spec, batch, chunks, tile, outputs = plan.spec, plan.batch, plan.chunks, plan.tile, plan.outputs
    pixels, channels, zero = plan.tiles * tile, chunks * LANES, np.int32(0)

    def table(groups: int, width: int, **options: Any) -> Any:
        def place(chunk: Any, image: Any, tile: Any, tap: Any) -> Any:
            return image, lax.div(chunk, np.int32(chunks // groups)), tap, zero, tile

        shape = batch, groups, spec.taps, width, pixels
        return shape, pl.BlockSpec((None, None, None, width, tile), place, **options)

    def weight_group(chunk: Any) -> jax.Array:
        return lax.div(chunk, np.int32(chunks // spec.conv.groups))

    return {
        "first": table(spec.offset_groups, 1, memory_space=pltpu.SMEM),
        "weights": table(spec.offset_groups, CORNERS),
        "chunk_weights": table(chunks, CORNERS),
        "image": (
            (batch, plan.rows, channels),
            pl.BlockSpec(
                (None, plan.rows, LANES),
                lambda chunk, image, *_: (image, zero, chunk),
                pipeline_mode=pl.Buffered(1),
            ),
        ),
        "matrix": (
            (spec.taps, channels, outputs),
            pl.BlockSpec((None, LANES, outputs), lambda chunk, _, __, tap: (tap, chunk, zero)),
        ),
        "matrices": (
            (spec.taps, channels, outputs),
            pl.BlockSpec((spec.taps, LANES, outputs), lambda chunk, *_: (zero, chunk, zero)),
        ),
        "sums": (
            (batch, chunks, pixels, outputs),
            pl.BlockSpec(
                (None, None, tile, outputs),
                lambda chunk, image, tile, _: (image, chunk, tile, zero),
            ),
        ),
        "cotangent": (
            (batch, pixels, spec.conv.groups * outputs),
            pl.BlockSpec(
                (None, tile, outputs),
                lambda chunk, image, tile, _: (image, tile, weight_group(chunk)),
            ),
        ),
    }


def _call(
    plan: Plan,
    name: str,
    kernel: Callable[..., None],
    inputs: Sequence[str],
    outputs: Sequence[str],
    last_parallel_axis: int,
    arrays: Sequence[jax.Array],
) -> list[jax.Array]:
    """Runs `kernel(*inputs, *outputs, pairs)`, where `pairs` is a buffer for a tile's corners."""
    layouts, name = _arrays(plan), f"deform_conv2d_{name}"
    structs = [jax.ShapeDtypeStruct(layouts[key][0], jnp.float32) for key in outputs]

    def call(*arrays: jax.Array) -> Any:
        return pl.pallas_call(
            kernel,
            launch.out_shapes(structs),
            grid=(plan.chunks, plan.batch, plan.tiles, plan.spec.taps),
            in_specs=[layouts[key][1] for key in inputs],
            out_specs=[layouts[key][1] for key in outputs],
            scratch_shapes=[pltpu.VMEM((CORNERS * plan.tile, LANES), jnp.float32)],
            compiler_params=pltpu.CompilerParams(
                dimension_semantics=[
                    pltpu.PARALLEL if axis <= last_parallel_axis else pltpu.ARBITRARY
                    for axis in range(4)
                ],
                vmem_limit_bytes=plan.vmem_bytes,
            ),
            interpret=plan.interpret,
            name=name,
        )(*arrays)

    # Under `pltpu.force_tpu_interpret_mode`, every access is an ordered call to Python.
    return launch.run(name, call, arrays, structs, has_effects=plan.interpret)
