"""Resizing of signals, images and volumes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import numpy as np

from jaxkernels._src import arguments, arrays, batch_axes, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, DataFormat, Float, Int
from jaxkernels._src.native.operator import Kernels
from jaxkernels._src.ops.interpolate import native, xla
from jaxkernels._src.ops.interpolate import spec as specs
from jaxkernels._src.taps.native import limits


def _resize(spec: specs.InterpolateSpec, implementation: str | None, x: jax.Array) -> jax.Array:
    if all(axis.ratio == 1 for axis in spec.axes):
        return x
    rounds = x.dtype.kind in "iu" and spec.method != "nearest"
    if rounds and x.dtype != np.uint8:
        return arrays.rounded(_resize(spec, implementation, x.astype(np.float32)), x.dtype)
    shape = formats.resized(x.shape, [axis.out for axis in spec.axes], spec.channels_first)
    summed = jax.ShapeDtypeStruct(x.shape, np.float32) if rounds else x
    refusal = limits.refusal(summed, [(a.size, a.out, spec.slots(a)) for a in spec.axes])
    kernels = Kernels("interpolate", implementation, native, spec, defers_xla=True)
    portable = functools.partial(_rounded_on_xla if rounds else xla.resize, spec)
    run = kernels.forward if rounds else kernels.linear
    return run(portable, jax.ShapeDtypeStruct(shape, x.dtype), x, refusal=refusal)


def _rounded_on_xla(spec: specs.InterpolateSpec, x: jax.Array) -> jax.Array:
    return arrays.rounded(xla.resize(spec, x.astype(np.float32)), x.dtype)


def _compute(static: tuple[specs.InterpolateSpec, str | None], x: jax.Array) -> jax.Array:
    return batch_axes.as_one(functools.partial(_resize, *static), len(static[0].axes) + 1, x)


_interpolate = dispatch.operator("interpolate", _compute)


@arguments.unwrapping
def interpolate(
    x: Array,
    size: Sequence[Int] | Array | None = None,
    *,
    method: Literal["nearest", "linear", "cubic", "lanczos", "area"],
    scale: Sequence[Float] | Array | None = None,
    coordinates: Literal["half_pixel", "align_corners", "asymmetric"] = "half_pixel",
    rounding: Literal["half_up", "half_down", "floor", "ceil"] = "half_up",
    antialias: Bool = False,
    cubic_coefficient: Float | None = None,
    data_format: DataFormat = "channels_last",
    implementation: Literal["xla", "native"] | None = None,
) -> jax.Array:
    """Resizes the 1 to 3 spatial axes of `x`. Along each, with the filter of `method`:

        y[i] = sum over j of filter(coordinate(i) - j) * x[j]

    The length of `size` or `scale` is the number of spatial axes, so write `scale=(2, 2)` for
    images; a bare number is refused. `x` may have any number of batch axes, or none.

    Edges repeat. A NaN or infinite pixel reaches only the outputs that give it a weight other
    than 0.

    Args:
      x: `(..., *spatial, C)`. 8- and 16-bit integers are filtered in float32, then rounded and
        clipped once. `"nearest"` takes any integer dtype, and bool.
      size: the output's spatial extents. Give this or `scale`.
      method: `"nearest"`, `"linear"`, `"cubic"`, `"lanczos"` (three lobes), or `"area"`: the mean
        over each output's footprint, which reaches from `i * r` to `(i + 1) * r`.
      scale: a factor for each spatial axis. An extent `n` becomes `floor(n * scale)`. The
        rounding of a simple fraction, such as `1.1` or `1 / 3`, stands for that fraction.
      coordinates: where output `i` of `o` reads, with `r` being `1 / scale` or `n / o`:
        `"half_pixel"` at `(i + 0.5) * r - 0.5`, `"asymmetric"` at `i * r`, and `"align_corners"`
        at `i * (n - 1) / (o - 1)`, or at 0 when `o` is 1.
      rounding: how nearest rounds that coordinate, in exact arithmetic: `"half_up"`,
        `"half_down"`, `"floor"` or `"ceil"`.
      antialias: widen the linear, cubic or Lanczos filter by `r` when shrinking. Taps outside the
        input are then dropped and the rest renormalised.
      cubic_coefficient: `a` of Keys's cubic. `None` is PyTorch's choice: -0.5 with `antialias`,
        as in Pillow, and otherwise -0.75.
      data_format: `"channels_last"`, or `"channels_first"` for `(..., C, *spatial)`.
      implementation: `"native"` for the compiled CPU kernel, or `"xla"`. `None` takes the kernel
        where it can run, unless the call is tiny, and XLA elsewhere.

    Returns:
      `(..., *size, C)`, or its channels-first form, in `x`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> x = jnp.array([0.0, 4.0]).reshape(2, 1)
      >>> jk.interpolate(x, (4,), method="linear").ravel().tolist()
      [0.0, 1.0, 3.0, 4.0]
      >>> jk.interpolate(jnp.ones((4, 8, 8, 3)), scale=(2, 2), method="nearest").shape
      (4, 16, 16, 3)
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
    backend = dispatch.parse_implementation("interpolate", implementation, "native")
    return _interpolate((spec, backend), x)
