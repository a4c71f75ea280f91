"""Portable deformable convolution: gather every sample, then one matrix product."""

import jax

from jaxkernels._src import arguments
from jaxkernels._src.deform_conv import columns
from jaxkernels._src.deform_conv.spec import DeformSpec


def convolve(spec: DeformSpec, x: jax.Array, weight: jax.Array, *fields: jax.Array) -> jax.Array:
    """The wide sums, `(N, pixels, out)`. `fields` are the flat offset and, if given, mask."""
    grid = columns.grid(spec)
    # Widening before the gather makes its transpose, a scatter, sum in the wide type too.
    rows = grid.rows(x.astype(arguments.accumulator(x.dtype)))
    return columns.mix(spec, grid.sample(rows, *columns.locate(spec, x.dtype, 0, *fields)), weight)
