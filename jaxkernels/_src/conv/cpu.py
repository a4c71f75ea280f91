"""Chooses the form of a convolution on CPU, where XLA's own 3-D one is 4 to 1000 times slower."""

import jax

from jaxkernels._src import blocks
from jaxkernels._src.conv import blocked, depthwise, plan
from jaxkernels._src.conv_spec import ConvSpec


def convolve(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums of a channels-last convolution."""
    if spec.groups == spec.in_channels > 1:
        return depthwise.convolve(spec, x, weight)
    return blocked.convolve(spec, plan.choose(spec, blocks.known_batch(x)), x, weight)
