"""Resizing of signals, images and volumes."""

from collections.abc import Sequence

import jax

from jaxkernels._src import data_format as formats
from jaxkernels._src import dispatch, separable
from jaxkernels._src.arguments import Array, Bool, Float, Int
from jaxkernels._src.interpolate import spec as specs
from jaxkernels._src.interpolate import tables


def _compute(spec: specs.InterpolateSpec, x: jax.Array) -> jax.Array:
    positions = formats.spatial_axes(x.ndim, spec.channels_first)
    taps = {p: tables.taps(spec, axis) for p, axis in zip(positions, spec.axes, strict=True)}
    return separable.apply(x, taps)


_interpolate = dispatch.operator("interpolate", _compute)


def interpolate(
    x: Array,
    size: Sequence[Int] | Array | None = None,
    *,
    method: str,
    scale: Float | Sequence[Float] | None = None,
    coordinates: str = "half_pixel",
    rounding: str = "half_up",
    antialias: Bool = False,
    cubic_coefficient: Float = -0.75,
    data_format: str = "channels_last",
) -> jax.Array:
    """Resizes the 1 to 3 spatial axes of `x`.

    Edges repeat. A NaN or infinite pixel reaches only the outputs that give it a weight other
    than 0.

    Args:
      x: `(N, *spatial, C)`. Nearest interpolation also takes integers.
      size: the output's spatial extents. Give this or `scale`.
      method: `"nearest"`, `"linear"` or `"cubic"`.
      scale: a factor, or one for each axis. An extent `n` becomes `floor(n * scale)`. A float that
        is the rounding of a simple fraction, such as `1.1` or `1 / 3`, stands for that fraction.
      coordinates: where output `i` of `o` reads, with `r` being `1 / scale` or `n / o`:
        `"half_pixel"` at `(i + 0.5) * r - 0.5`, `"asymmetric"` at `i * r`, and `"align_corners"`
        at `i * (n - 1) / (o - 1)`, or at 0 when `o` is 1.
      rounding: how nearest rounds that coordinate, in exact arithmetic: `"half_up"`,
        `"half_down"`, `"floor"` or `"ceil"`.
      antialias: widen the linear or cubic filter by `r` when shrinking. Taps outside the input
        are then dropped and the rest renormalised.
      cubic_coefficient: `a` of Keys's cubic. PyTorch uses -0.75, and -0.5 with antialiasing.
      data_format: `"channels_last"`, or `"channels_first"` for `(N, C, *spatial)`.

    Returns:
      The resized array, in `x`'s type and format.
    """
    spec = specs.parse(
        x,
        size,
        method=method,
        scale=scale,
        coordinates=coordinates,
        rounding=rounding,
        antialias=antialias,
        cubic_coefficient=cubic_coefficient,
        data_format=data_format,
    )
    return _interpolate(spec, x)
