"""`grid_sample` on the GPU sampler. XLA makes the stencils, for every method and boundary."""

import functools
import math
from collections.abc import Sequence

import jax
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.ops.grid_sample import xla
from jaxkernels._src.ops.grid_sample.spec import GridSampleSpec
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Matrix
from jaxkernels._src.pallas.indexing import split
from jaxkernels._src.sampler import stencils
from jaxkernels._src.sampler.gpu.corners import Corners
from jaxkernels._src.sampler.gpu.kernels import Locate, Queries, Sampler

_CORNERS_PER_STEP = 4


def refusal(spec: GridSampleSpec, x: jax.Array, grid: jax.Array, *, interpret: bool) -> str | None:
    taps = stencils.WIDTHS[spec.method] ** len(spec.sizes)
    largest = math.prod(grid.shape[:-1]) * max(x.shape[-1], taps)
    return launch.refusal([x, grid], largest, interpret=interpret)


def run(spec: GridSampleSpec, x: jax.Array, grid: jax.Array, *, interpret: bool) -> jax.Array:
    """The samples of a channels-last `x`."""
    wide = arguments.accumulation_dtype(x.dtype)

    def stencil(grid: jax.Array) -> tuple[jax.Array, jax.Array]:
        weight, row = xla.locate(spec, wide, 0, lax.collapse(grid, 1, -1))
        return weight, row

    def forward(x: jax.Array, grid: jax.Array) -> jax.Array:
        return _sampler(spec, grid.shape[:-1], *stencil(grid), interpret).sample(x, x.dtype)

    def backward(g: jax.Array, x: jax.Array, grid: jax.Array) -> list[jax.Array]:
        weight, pull, row = jax.vjp(stencil, grid, has_aux=True)
        sampler = _sampler(spec, grid.shape[:-1], weight, row, interpret)
        d_grid = pull(*sampler.field_gradients(x, g, d_weight=weight))
        return [sampler.input_gradient(x, g).astype(x.dtype), *d_grid]

    portable = functools.partial(xla.sample, spec)
    return autodiff.with_gradient(forward, backward, x, grid, twin=portable)


def _sampler(
    spec: GridSampleSpec, shape: tuple[int, ...], weight: jax.Array, row: jax.Array, interpret: bool
) -> Sampler:
    """For a stencil of `(N, taps, points)`."""
    _, taps, points = row.shape
    count = min(taps, _CORNERS_PER_STEP)

    def at(queries: Queries, step: jax.Array, weight: Matrix, row: Matrix) -> Corners:
        image, point = split(queries.number, points)
        places = [(image * taps + (step * count + i), queries.live, point) for i in range(count)]
        rows = [row.read(*place) for place in places]

        def pull_back(sums: Sequence[jax.Array], d_weight: Matrix) -> None:
            for place, total in zip(places, sums, strict=True):
                d_weight.write(*place, total)

        return Corners(
            [image * math.prod(spec.sizes) + found for found in rows],
            [queries.live & (found >= 0) for found in rows],
            [weight.read(*place) for place in places],
            pull_back,
        )

    def locate(queries: Queries, **fields: Matrix) -> Locate:
        return lambda step: at(queries, step, **fields)

    fields = {"weight": weight, "row": row}
    return Sampler("grid_sample", shape, taps // count, locate, fields, interpret)
