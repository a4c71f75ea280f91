"""Resizing and its gradient on the native kernels."""

from jaxkernels._src.native.refs import Ref
from jaxkernels._src.ops.interpolate import tables
from jaxkernels._src.ops.interpolate.spec import InterpolateSpec
from jaxkernels._src.taps.native import kernels
from jaxkernels._src.taps.native.reductions import Sum


def forward(spec: InterpolateSpec, x: Ref, y: Ref) -> None:
    taps = [tables.taps(spec, axis) for axis in spec.axes]
    kernels.apply(Sum(), taps, spec.channels_first, [x], [y])


def transposed(spec: InterpolateSpec, g: Ref, gradient: Ref) -> None:
    taps = [tables.taps(spec, axis).transposed for axis in spec.axes]
    kernels.apply(Sum(), taps, spec.channels_first, [g], [gradient])
