"""The kernels that apply given tap tables to an image, and their transposes."""

from typing import TypeAlias

from jaxkernels._src.native.refs import Ref
from jaxkernels._src.taps.native import kernels
from jaxkernels._src.taps.native.reductions import Sum
from jaxkernels._src.taps.table import Taps

# A table for each spatial axis, and whether the image is channels-first.
Spec: TypeAlias = tuple[tuple[Taps, ...], bool]


def forward(spec: Spec, x: Ref, y: Ref) -> None:
    tables, channels_first = spec
    kernels.apply(Sum(), tables, channels_first, [x], [y])


def transposed(spec: Spec, g: Ref, gradient: Ref) -> None:
    tables, channels_first = spec
    kernels.apply(Sum(), [taps.transposed for taps in tables], channels_first, [g], [gradient])
