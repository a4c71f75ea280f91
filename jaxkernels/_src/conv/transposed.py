"""The transpose of a convolution in its input. `spec` describes the convolution."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, autodiff
from jaxkernels._src.conv import blocked, cpu, xla
from jaxkernels._src.conv_spec import ConvSpec


def portable(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums, from `lhs_dilation`, whose zeros accelerators skip."""
    rank = len(spec.axes)
    edges = [(a.span - 1 - a.low, a.span - 1 - a.overhang) for a in spec.axes]
    least = [int(xla.trips_xla(axis)) for axis in spec.axes]
    pads = [(max(low, n), max(high, n)) for (low, high), n in zip(edges, least, strict=True)]
    spatial = "DHW"[-rank:]
    sums = lax.conv_general_dilated(
        x,
        blocked.reversed_weight(spec, weight),
        [1] * rank,
        pads,
        lhs_dilation=[axis.stride for axis in spec.axes],
        rhs_dilation=[axis.dilation for axis in spec.axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=spec.groups,
        precision=spec.precision,
        preferred_element_type=arguments.accumulator(x.dtype),
    )
    # Cropping last, since a crop may be longer than the input.
    starts = [pad[0] - edge[0] for pad, edge in zip(pads, edges, strict=True)]
    return sums[:, *(slice(s, s + a.size) for s, a in zip(starts, spec.axes, strict=True))]


def on_cpu(spec: ConvSpec, x: jax.Array, weight: jax.Array) -> jax.Array:
    """The wide sums, from the convolution's own backward pass, which inserts no zeros."""
    if cpu.is_tiny(spec, x, weight):
        return portable(spec, x, weight)
    convolve = functools.partial(cpu.convolve, spec)

    def forward(x: jax.Array, weight: jax.Array) -> jax.Array:
        shape = (x.shape[0], *(axis.size for axis in spec.axes), spec.in_channels)
        sums: jax.Array = jax.vjp(lambda y: convolve(y, weight), jnp.zeros_like(x, shape=shape))[1](
            x
        )[0]
        return sums

    def backward(g: jax.Array, x: jax.Array, weight: jax.Array) -> list[jax.Array]:
        dx, pull = jax.vjp(functools.partial(convolve, g), weight)
        return [dx, *pull(x)]

    wide = arguments.accumulator(x.dtype)
    return autodiff.with_gradient(forward, backward, x.astype(wide), weight.astype(wide))
