"""RoI align, a block of boxes at a time. Each block takes the steps that its largest box needs."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, resample, separable, stencils
from jaxkernels._src.counted_sum import counted_sum
from jaxkernels._src.resample import Form
from jaxkernels._src.roi_align import bins
from jaxkernels._src.roi_align.spec import RoiSpec

# Adaptive blocks hold at most this many boxes on CPU, since all wait for the largest.
_ADAPTIVE_BOXES = 16


def align(spec: RoiSpec, x: jax.Array, boxes: jax.Array, batch_indices: jax.Array) -> jax.Array:
    """`(K, *size, C)` from a channels-last `x`."""
    if 0 in (*x.shape, *boxes.shape):
        return jnp.zeros_like(x, shape=(boxes.shape[0], *spec.outs, x.shape[-1]))
    rows = lax.collapse(x, 0, 3)[None].astype(arguments.accumulator(x.dtype))
    boxes = boxes.astype(stencils.position_type(x, boxes))
    passes = functools.partial(_forward, spec), functools.partial(_backward, spec)
    y = resample.differentiable(*passes, rows, *bins.divide(spec, boxes, batch_indices, x.shape[0]))
    return y.astype(x.dtype)


def _blocks(spec: RoiSpec, form: Form, elements: int, rows: jax.Array, samples: jax.Array) -> Any:
    """The boxes of each block, those of like cost together; `K` fills up the first."""
    count = samples.shape[0]
    order = jnp.arange(count, dtype=jnp.int32)
    if jax.export.is_symbolic_dim(count):
        return order[None]
    taps = math.prod(spec.outs) * bins.CORNERS * bins.samples_per_step(spec)
    size = resample.block_size(count, taps, rows.shape[-1], elements)
    if spec.sampling_ratio is None:
        size = min(size, _ADAPTIVE_BOXES) if form.isolate else size
        order = jnp.argsort(bins.steps(spec, samples)).astype(jnp.int32)
    return jnp.pad(order, (-count % size, 0), constant_values=count).reshape(-1, size)


def _take(arrays: Sequence[jax.Array], block: jax.Array) -> list[jax.Array]:
    return [array.at[block].get(mode="fill", fill_value=0) for array in arrays]


def _steps(spec: RoiSpec, samples: jax.Array) -> Any:
    steps = bins.steps(spec, samples)
    return steps if isinstance(steps, int) else steps.max()


def _sample(
    spec: RoiSpec, form: Form, step: Any, sums: Any, rows: jax.Array, *boxes: jax.Array
) -> jax.Array:
    stencil = form.stage(functools.partial(bins.locate, spec, rows.dtype), *boxes, step)
    return resample.sample(form, rows, stencil, sums)


def _zeros(spec: RoiSpec, rows: jax.Array, count: int) -> jax.Array:
    return jnp.zeros_like(rows, shape=(1, count, *spec.outs, rows.shape[-1]))


def _winners(spec: RoiSpec, form: Form, *arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A block's maxima, and the first step that reaches each. Neither has a derivative."""
    rows, frame, samples, first_row = lax.stop_gradient(arrays)
    needed = separable.along(jnp.broadcast_to(bins.steps(spec, samples), first_row.shape), 1, 5)

    def compare(step: jax.Array, carry: Any) -> Any:
        best, winner = carry
        value = _sample(spec, form, step, None, rows, frame, samples, first_row)
        better = (step == 0) | ((step < needed) & ~(value <= best) & ~jnp.isnan(best))
        return jnp.where(better, value, best), jnp.where(better, step, winner)

    best = _zeros(spec, rows, frame.shape[0])
    start = best, jnp.zeros_like(best, jnp.int32)
    count = jnp.asarray(_steps(spec, samples), jnp.int32)
    best, winner = lax.fori_loop(np.int32(0), count, compare, start)
    return best, winner


@jax.custom_jvp
def _known(value: jax.Array, recomputed: jax.Array) -> jax.Array:
    """`value`, with the derivative of its equal, which is only computed if that is asked for."""
    return value


_known.defjvp(lambda primals, tangents: (_known(*primals), tangents[1]))


def _pool(spec: RoiSpec, form: Form, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    """One block's result, `(1, boxes, *size, C)`."""

    def add(step: jax.Array, sums: Any, *arrays: jax.Array) -> list[jax.Array]:
        return [_sample(spec, form, step, sums[0], *arrays)]

    def add_winners(step: jax.Array, sums: Any, winner: jax.Array, *arrays: jax.Array) -> Any:
        return [sums[0] + jnp.where(winner == step, _sample(spec, form, step, None, *arrays), 0)]

    steps, zeros = _steps(spec, boxes[1]), [_zeros(spec, rows, boxes[0].shape[0])]
    if spec.reduction == "avg":
        return counted_sum(add, steps, zeros, rows, *boxes)[0]
    best, winner = _winners(spec, form, rows, *boxes)
    return _known(best, counted_sum(add_winners, steps, zeros, winner, rows, *boxes)[0])


def _forward(spec: RoiSpec, form: Form, rows: jax.Array, *boxes: jax.Array) -> jax.Array:
    def write(y: jax.Array, block: jax.Array) -> tuple[jax.Array, None]:
        pooled = _pool(spec, form, rows, *_take(boxes, block))
        return y.at[block].set(pooled[0], mode="drop"), None

    blocks = _blocks(spec, form, form.forward_elements, rows, boxes[1])
    return lax.scan(write, _zeros(spec, rows, boxes[0].shape[0])[0], blocks)[0]


def _backward(spec: RoiSpec, form: Form, g: jax.Array, rows: jax.Array, *boxes: jax.Array) -> Any:
    locate = functools.partial(bins.locate, spec, rows.dtype)

    def add(step: jax.Array, sums: Any, rows: jax.Array, g: jax.Array, *block: jax.Array) -> Any:
        if spec.reduction == "max":
            g = jnp.where(block[-1] == step, g, 0)
        d_rows, d_frame = resample.pull_back(form, locate, rows, sums[0], g, *block[:3], step)
        return [d_rows, sums[1] + d_frame]

    def visit(sums: Any, block: jax.Array) -> tuple[Any, None]:
        d_rows, d_frames = sums
        cotangent, *parts = _take([g, *boxes], block)
        if spec.reduction == "max":
            parts.append(_winners(spec, form, rows, *parts)[1])
        start = [d_rows, jnp.zeros_like(parts[0])]
        steps = _steps(spec, parts[1])
        d_rows, d_frame = counted_sum(add, steps, start, rows, cotangent[None], *parts)
        return (d_rows, d_frames.at[block].set(d_frame, mode="drop")), None

    blocks = _blocks(spec, form, form.backward_elements, rows, boxes[1])
    return lax.scan(visit, (jnp.zeros_like(rows), jnp.zeros_like(boxes[0])), blocks)[0]
