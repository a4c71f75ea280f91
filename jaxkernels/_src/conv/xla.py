"""Portable convolution of any rank, on `conv_general_dilated`."""

import jax
from jax import lax

from jaxkernels._src import arguments, epilogue
from jaxkernels._src.conv_spec import ConvSpec
from jaxkernels._src.windows import Sliding


def trips_xla(axis: Sliding) -> bool:
    """XLA can mistake such an axis of a transposed convolution for a batch axis, and abort.

    It does not when the convolution itself has no padding there.
    """
    return axis.kernel == axis.stride == 2 and axis.low > 0


def convolve(spec: ConvSpec, x: jax.Array, weight: jax.Array, bias: jax.Array | None) -> jax.Array:
    """The wide sums of a channels-last convolution."""
    if any(axis.low < 0 or axis.high < 0 or trips_xla(axis) for axis in spec.axes):
        # Padding before cropping, so that a crop may be longer than the input.
        for clip in (max, min):
            edges = [(clip(axis.low, 0), clip(axis.high, 0), 0) for axis in spec.axes]
            x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), *edges, (0, 0, 0)])
        padding = [(0, 0)] * len(spec.axes)
    else:
        padding = [(axis.low, axis.high) for axis in spec.axes]
    spatial = "DHW"[-len(spec.axes) :]
    sums = lax.conv_general_dilated(
        x,
        weight,
        [axis.stride for axis in spec.axes],
        padding,
        rhs_dilation=[axis.dilation for axis in spec.axes],
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=spec.groups,
        precision=spec.precision,
        preferred_element_type=arguments.accumulator(x.dtype),
    )
    return epilogue.add_bias(sums, bias)
