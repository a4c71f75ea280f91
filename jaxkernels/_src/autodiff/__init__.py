"""Backward passes of our own that keep forward mode, vmap and higher derivatives."""

from jaxkernels._src.autodiff.linear_maps import Arrays, Map, linear, linear_map, varying_alike
from jaxkernels._src.autodiff.rules import differentiated_as, only, partial_jvp, with_gradient

__all__ = [
    "Arrays",
    "Map",
    "differentiated_as",
    "linear",
    "linear_map",
    "only",
    "partial_jvp",
    "varying_alike",
    "with_gradient",
]
