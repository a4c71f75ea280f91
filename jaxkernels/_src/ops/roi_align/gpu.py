"""RoI align's averages on the GPU sampler. A query is a bin, and XLA says where each one starts."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.ops.roi_align import bins, xla
from jaxkernels._src.ops.roi_align.spec import RoiSpec
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Matrix
from jaxkernels._src.pallas.indexing import floor, split
from jaxkernels._src.sampler import stencils
from jaxkernels._src.sampler.gpu import corners
from jaxkernels._src.sampler.gpu.kernels import Locate, Queries, Sampler


def refusal(spec: RoiSpec, rows: jax.Array, *boxes: jax.Array, interpret: bool) -> str | None:
    if spec.reduction != "avg":
        return f"the kernels add samples up, and cannot take reduction={spec.reduction!r}"
    result_size = boxes[0].shape[0] * math.prod(spec.outs) * rows.shape[-1]
    return launch.refusal([rows, *boxes], result_size, interpret=interpret)


def run(spec: RoiSpec, rows: jax.Array, *boxes: jax.Array, interpret: bool) -> jax.Array:
    """What `xla.pool_bins` computes."""
    portable, image = functools.partial(xla.pool_bins, spec), jax.typeof(rows)
    sampler = functools.partial(_sampler, spec, arguments.accumulation_dtype(rows.dtype), interpret)

    def average(rows: jax.Array, *boxes: jax.Array) -> jax.Array:
        return sampler(*boxes).sample(rows, rows.dtype)

    def spread(g: jax.Array, *boxes: jax.Array) -> jax.Array:
        return sampler(*boxes).input_gradient(image, g).astype(image.dtype)

    def backward(g: jax.Array, rows: jax.Array, frame: jax.Array, *counts: jax.Array) -> list[Any]:
        # Few programs ask for the boxes' gradient, and the others drop this.
        (d_frame,) = jax.vjp(lambda frame: portable(rows, frame, *counts), frame)[1](g)
        d_counts = [np.zeros(count.shape, jax.dtypes.float0) for count in counts]
        return [spread(g, frame, *counts), d_frame, *d_counts]

    forward = functools.partial(autodiff.linear, average, spread)
    return autodiff.with_gradient(forward, backward, rows, *boxes, twin=portable)


def _sampler(
    spec: RoiSpec,
    wide: Any,
    interpret: bool,
    frame: jax.Array,
    samples: jax.Array,
    image: jax.Array,
) -> Sampler:
    position_type = frame.dtype

    def locate(queries: Queries, box: Matrix, down: Matrix, across: Matrix) -> Locate:
        number, place = split(queries.number, math.prod(spec.outs))
        *sizes, first_row, height, width = (box.read(number, queries.live, i) for i in range(5))
        axes = [
            [table.read(number * count + own, queries.live, i) for i in range(4)]
            for table, count, own in zip(
                (down, across), spec.outs, split(place, spec.outs[1]), strict=True
            )
        ]
        scale = (1 / jnp.maximum(axes[0][2] * axes[1][2], 1)).astype(wide)

        def at(step: jax.Array) -> corners.Corners:
            row = lax.div(jnp.full_like(width, step), jnp.maximum(width, 1))
            live, sides = queries.live & (step < height * width), []
            for index, size, axis in zip((row, step - row * width), sizes, axes, strict=True):
                (start, extent, total, skipped), end = axis, size.astype(position_type)
                position = start + (index.astype(position_type) + skipped + 0.5) * extent / total
                live &= (position >= -1) & (position <= end)
                position = jnp.where(live, stencils.clamp(position, 0, end - 1), 0)
                cell = floor(position)
                fraction = position - cell.astype(position_type)
                sides.append(corners.Side(cell, fraction.astype(wide), size))
            return corners.bilinear(sides[0], sides[1], first_row, 1, live, scale)

        return at

    shape = (len(frame), *spec.outs)
    visited, down, across = bins.tables(spec, frame, samples)
    fields = {"box": jnp.concatenate([image, visited], axis=1), "down": down, "across": across}
    if spec.sampling_ratio is None:
        steps = jnp.broadcast_to(bins.steps(spec, samples)[:, None, None], shape)
        return Sampler("roi_align", shape, steps, locate, fields, interpret)
    return Sampler("roi_align", shape, spec.sampling_ratio**2, locate, fields, interpret)
