"""RoI align, a block of boxes at a time. Each block takes the steps that its largest box needs."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.arrays import along
from jaxkernels._src.ops.roi_align import bins
from jaxkernels._src.ops.roi_align.counted_sum import counted_sum
from jaxkernels._src.ops.roi_align.spec import INVALID, RoiSpec
from jaxkernels._src.sampler import blocks, resample, stencils

# Adaptive blocks are planned as for this many samples a step. That makes them smaller than memory
# demands, so that fewer boxes wait for the largest.
_ADAPTIVE_SAMPLES = 4

# `pool_bins`, or a kernel that computes the same.
Pool = Callable[..., jax.Array]


def align(
    pool: Pool,
    specs: Sequence[RoiSpec],
    features: Sequence[jax.Array],
    boxes: jax.Array,
    sources: jax.Array,
) -> jax.Array:
    """`(K, *size, C)` from channels-last levels. `levels.sources` says which image a box reads."""
    y = _from_levels(pool, specs, features, boxes, sources)
    # Added, since a select would copy the cotangent. An invalid box reads no pixel anyway.
    return y + jnp.where(sources == INVALID, jnp.nan, 0).astype(y.dtype)[:, None, None, None]


def _from_levels(
    pool: Pool,
    specs: Sequence[RoiSpec],
    features: Sequence[jax.Array],
    boxes: jax.Array,
    sources: jax.Array,
) -> jax.Array:
    """The levels' rows are laid end to end, and each box carries its image's place and extents."""
    x, batch = features[0], features[0].shape[0]
    if 0 in (*x.shape, *boxes.shape):
        return jnp.zeros_like(x, shape=(boxes.shape[0], *specs[0].outs, x.shape[-1]))
    rows = jnp.concatenate([lax.collapse(level, 0, 3) for level in features])
    boxes = boxes.astype(arguments.accumulation_dtype(x.dtype, boxes.dtype))
    chosen, first_row = bins.divide(specs[0], boxes, sources, batch), 0
    for i, spec in enumerate(specs[1:], 1):
        first_row += batch * math.prod(specs[i - 1].sizes)
        frame, samples, image = bins.divide(spec, boxes, sources - i * batch, batch)
        pairs = zip((frame, samples, image.at[:, 2].add(first_row)), chosen, strict=True)
        reached = sources >= i * batch
        chosen = bins.Bins(*(jnp.where(along(reached, 0, a.ndim), a, b) for a, b in pairs))
    # Of a spec's extents, the sampling loops use only that no image is larger.
    largest = tuple(map(max, zip(*(spec.sizes for spec in specs), strict=True)))
    return pool(dataclasses.replace(specs[0], sizes=largest), rows[None], *chosen)


def pool_bins(spec: RoiSpec, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    """`(K, *size, C)` from all pixels as `(1, rows, C)`, and the fields of the boxes' `Bins`."""
    count = boxes[0].shape[0]
    result = jax.ShapeDtypeStruct((count, *spec.outs, rows.shape[-1]), rows.dtype)
    samples = bins.samples_per_step(spec) if spec.sampling_ratio else _ADAPTIVE_SAMPLES
    taps = (count, *spec.outs, samples, bins.CORNERS)
    queries = 1 if jax.export.is_symbolic_dim(count) else count
    forward = blocks.sized(queries, taps, result, rows, run=functools.partial(_forward, spec))
    backward = blocks.sized(queries, taps, result, rows, run=functools.partial(_backward, spec))

    def spread(g: jax.Array, *boxes: jax.Array) -> jax.Array:
        return autodiff.only([0], backward, g, jnp.zeros_like(g, shape=rows.shape), *boxes)[0]

    # An average is linear in the image, but `jax.linear_transpose` cannot see through its loops.
    pool = (
        functools.partial(autodiff.linear, forward, spread) if spec.reduction == "avg" else forward
    )
    return autodiff.with_gradient(pool, backward, rows, *boxes)


def _blocks(spec: RoiSpec, size: int, samples: jax.Array) -> jax.Array:
    """The boxes of each block, those of like cost together; `K` fills up the first."""
    count = samples.shape[0]
    order = jnp.arange(count, dtype=jnp.int32)
    if jax.export.is_symbolic_dim(count) or size == count:
        return order[None]
    if spec.sampling_ratio is None:
        order = jnp.argsort(bins.steps(spec, samples)).astype(jnp.int32)
    return jnp.pad(order, (-count % size, 0), constant_values=count).reshape(-1, size)


def _take(arrays: Sequence[jax.Array], block: jax.Array) -> list[jax.Array]:
    return [array.at[block].get(mode="fill", fill_value=0) for array in arrays]


def _steps(spec: RoiSpec, samples: jax.Array) -> Any:
    steps = bins.steps(spec, samples)
    return steps if isinstance(steps, int) else steps.max()


def _locate(spec: RoiSpec, rows: jax.Array, step: Any, *boxes: jax.Array) -> stencils.Stencil:
    frame, samples, image = boxes
    return bins.locate(spec, arguments.accumulation_dtype(rows.dtype), frame, samples, image, step)


def _sample(spec: RoiSpec, step: Any, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    return resample.sample(rows, _locate(spec, rows, step, *boxes))


def _zeros(spec: RoiSpec, rows: jax.Array, count: int) -> jax.Array:
    shape = (1, count, *spec.outs, rows.shape[-1])
    return jnp.zeros_like(rows, arguments.accumulation_dtype(rows.dtype), shape)


def _maxima(spec: RoiSpec, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A block's maxima, and the first step that reaches each. Neither has a derivative."""
    rows, frame, samples, image = lax.stop_gradient(arrays)
    needed = along(jnp.broadcast_to(bins.steps(spec, samples), image.shape[:1]), 1, 5)

    def compare(step: jax.Array, carry: Any) -> Any:
        best, best_step = carry
        value = _sample(spec, step, rows, frame, samples, image)
        better = (step == 0) | ((step < needed) & ~(value <= best) & ~jnp.isnan(best))
        return jnp.where(better, value, best), jnp.where(better, step, best_step)

    best = _zeros(spec, rows, frame.shape[0])
    start = best, jnp.zeros_like(best, jnp.int32)
    count = jnp.asarray(_steps(spec, samples), jnp.int32)
    best, best_step = lax.fori_loop(np.int32(0), count, compare, start)
    return best, best_step


def _pool(spec: RoiSpec, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    """One block's wide result, `(1, boxes, *size, C)`."""

    def add(step: jax.Array, sums: Any, *arrays: jax.Array) -> list[jax.Array]:
        return [sums[0] + _sample(spec, step, *arrays)]

    def add_at_argmax(step: jax.Array, sums: Any, best_step: jax.Array, *arrays: jax.Array) -> Any:
        return [sums[0] + jnp.where(best_step == step, _sample(spec, step, *arrays), 0)]

    def at_argmax(best: jax.Array, best_step: jax.Array, *arrays: jax.Array) -> jax.Array:
        zeros = [jnp.zeros_like(best)]
        return counted_sum(add_at_argmax, _steps(spec, arrays[2]), zeros, best_step, *arrays)[0]

    if spec.reduction == "avg":
        zeros = [_zeros(spec, rows, boxes[0].shape[0])]
        return counted_sum(add, _steps(spec, boxes[1]), zeros, rows, *boxes)[0]
    known = autodiff.differentiated_as(at_argmax, lambda best, *_: best)
    best: jax.Array = known(*_maxima(spec, rows, *boxes), rows, *boxes)
    return best


def _forward(spec: RoiSpec, size: int, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    def pool(boxes: Sequence[jax.Array]) -> jax.Array:
        return _pool(spec, rows, *boxes)[0].astype(rows.dtype)

    def write(y: jax.Array, block: jax.Array) -> tuple[jax.Array, None]:
        return y.at[block].set(pool(_take(boxes, block)), mode="drop"), None

    order = _blocks(spec, size, boxes[1])
    if len(order) == 1:
        return pool(boxes)
    return lax.scan(write, _zeros(spec, rows, boxes[0].shape[0])[0].astype(rows.dtype), order)[0]


def _backward(spec: RoiSpec, size: int, g: jax.Array, rows: jax.Array, *boxes: jax.Array) -> Any:
    def add(step: jax.Array, sums: Any, rows: jax.Array, g: jax.Array, *block: jax.Array) -> Any:
        def locate(frame: jax.Array) -> stencils.Stencil:
            return _locate(spec, rows, step, frame, *block[1:3])

        if spec.reduction == "max":
            g = jnp.where(block[-1] == step, g, 0)
        d_rows, (d_frame,) = resample.pull_back(locate, rows, sums[0], g, block[0])
        return [d_rows, sums[1] + d_frame]

    def visit(sums: Any, block: jax.Array) -> tuple[Any, None]:
        d_rows, d_frames = sums
        cotangent, *parts = _take([g, *boxes], block)
        if spec.reduction == "max":
            parts.append(_maxima(spec, rows, *parts)[1])
        start = [d_rows, jnp.zeros_like(parts[0])]
        steps = _steps(spec, parts[1])
        d_rows, d_frame = counted_sum(add, steps, start, rows, cotangent[None], *parts)
        return (d_rows, d_frames.at[block].set(d_frame, mode="drop")), None

    zeros = jnp.zeros_like(rows, arguments.accumulation_dtype(rows.dtype)), jnp.zeros_like(boxes[0])
    d_rows, d_frames = lax.scan(visit, zeros, _blocks(spec, size, boxes[1]))[0]
    return [d_rows.astype(rows.dtype), d_frames]
