"""`interpolate`, with the coordinates that PyTorch's CPU kernels use on contiguous tensors."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkernels._src import arguments, dispatch, separable
from jaxkernels._src.arguments import Array, Bool, Float, Ints
from jaxkernels._src.pool import api as pool
from jaxkernels._src.taps import Taps
from jaxkernels.compat import _filters, _names
from jaxkernels.compat.torch import _arguments

# Each mode, with the number of spatial axes that it needs.
_RANKS = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "inter-area": 2,
    "linear": 1,
    "bilinear": 2,
    "trilinear": 3,
    "bicubic": 2,
    "lanczos": 2,
}
_NEAREST = ("nearest", "nearest-exact")
_ANTIALIASED = {
    "bilinear": _filters.LINEAR,
    "bicubic": _filters.cubic(-0.5),
    "lanczos": _filters.LANCZOS,
}
# PyTorch has a second nearest kernel, for images whose output height and width sum to at most this.
_SMALL_IMAGE = 128
# "inter-area" leaves out a pixel of which an output covers no more than this.
_SLIVER = 1e-3


@dataclasses.dataclass(frozen=True)
class _Axis:
    size: int
    out: int
    scale: float | None  # `None` when the coordinates follow from the two sizes.


@dataclasses.dataclass(frozen=True)
class _Spec:
    axes: tuple[_Axis, ...]
    mode: str
    align_corners: bool
    antialias: bool


@_names.known_as(x="input")
def interpolate(
    input: Array,
    size: Ints | None = None,
    scale_factor: Float | Sequence[Float] | None = None,
    mode: str = "nearest",
    align_corners: Bool | None = None,
    recompute_scale_factor: Bool | None = None,
    antialias: Bool = False,
) -> jax.Array:
    """`torch.nn.functional.interpolate`, in every mode. Only the nearest modes take integers."""
    mode = _arguments.mode("mode", mode, tuple(_RANKS))
    arguments.array_type("input", input, integers=mode in _NEAREST)
    sizes, channels = arguments.image_shape("input", input, _RANKS[mode], True, f" for {mode=}")
    aligned, smooth = _arguments.corners(align_corners), arguments.flag("antialias", antialias)
    if align_corners is not None and mode in (*_NEAREST, "area", "inter-area"):
        raise ValueError(f"align_corners must be None for {mode=}, got {align_corners!r}")
    if smooth and mode not in _ANTIALIASED:
        raise ValueError(f"antialias=True needs a mode among {tuple(_ANTIALIASED)}, got {mode=}")
    if mode == "lanczos" and (aligned or not smooth):
        raise ValueError("mode='lanczos' needs antialias=True, and refuses align_corners=True")
    axes = _axes(sizes, size, scale_factor, recompute_scale_factor)
    outs = [axis.out for axis in axes]
    cause = f"{scale_factor=}" if size is None else f"{size=}"
    arguments.check_image_size(f"the output of {cause}", outs, channels)
    if mode == "area":
        return pool.adaptive_avg_pool(input, outs, data_format=_arguments.FORMAT)
    for axis in axes:
        kernel = _ANTIALIASED.get(mode, _filters.LINEAR)
        widens = smooth or mode == "inter-area"
        stretch = max(_ratio(axis, aligned, float), 1) if widens else 1
        slots = 1 if mode in _NEAREST else _filters.slots(kernel, stretch)
        arguments.check_table(cause, axis.size, axis.out, slots)
    return _interpolate(_Spec(axes, mode, aligned, smooth), input)


def _axes(
    sizes: Sequence[int], size: object, scale_factor: object, recompute: object
) -> tuple[_Axis, ...]:
    if (size is None) == (scale_factor is None):
        raise ValueError(f"give exactly one of size and scale_factor; got {size=}, {scale_factor=}")
    recompute = recompute is not None and arguments.flag("recompute_scale_factor", recompute)
    if size is not None:
        if recompute:
            raise ValueError(f"recompute_scale_factor=True needs scale_factor, but got {size=}")
        outs = arguments.integers("size", size, len(sizes))
        return tuple(_Axis(n, out, None) for n, out in zip(sizes, outs, strict=True))
    items = arguments.static("scale_factor", scale_factor)
    items = items if isinstance(items, list) else [items] * len(sizes)
    if len(items) != len(sizes):
        raise ValueError(f"{scale_factor=} must have one entry for each of the extents {sizes}")
    scales = [arguments.real("scale_factor", item) for item in items]
    axes = tuple(
        _Axis(n, int(n * scale), None if recompute else scale)
        for n, scale in zip(sizes, scales, strict=True)
    )
    if min(axis.out for axis in axes) < 1:
        raise ValueError(f"the output would be empty: {scale_factor=} on the extents {sizes}")
    return axes


def _ratio(axis: _Axis, align_corners: bool, real: Any) -> float:
    """Input pixels for each output pixel, rounded to the type `real`."""
    if align_corners:
        return float(real((axis.size - 1) / (axis.out - 1))) if axis.out > 1 else 0.0
    return float(real(axis.size / axis.out if axis.scale is None else 1 / axis.scale))


def _sources(axis: _Axis, align_corners: bool, real: Any) -> _filters.Vector:
    # Rounded once, since PyTorch's kernels fuse the multiplication with the subtraction.
    shift = 0 if align_corners else 0.5
    ratio = _ratio(axis, align_corners, real)
    return ((np.arange(axis.out) + shift) * ratio - shift).astype(real)


def _nearest(spec: _Spec, axis: _Axis, real: Any) -> Taps:
    outputs, exact = np.arange(axis.out), spec.mode == "nearest-exact"
    small = len(spec.axes) == 2 and sum(a.out for a in spec.axes) <= _SMALL_IMAGE
    source: _filters.Vector
    if small and not exact and axis.out in (axis.size, 2 * axis.size):
        source = outputs * axis.size // axis.out
    elif small:
        source = (outputs + 0.5 * exact) * _ratio(axis, False, np.float32)
    elif exact:
        source = _sources(axis, False, real).astype(np.float64) + 0.5
    else:
        source = outputs * _ratio(axis, False, real)
    return _filters.nearest(axis.size, np.floor(source.astype(np.float32)))


def _inter_area(spec: _Spec, axis: _Axis) -> Taps:
    """OpenCV's rule: the mean over each output's footprint, or two taps if any axis grows."""
    zoom = axis.scale or axis.out / axis.size
    ratio, outputs = 1 / zoom, np.arange(axis.out)[:, None]
    start = outputs * ratio
    if all(a.out == a.size for a in spec.axes):
        return _filters.nearest(axis.size, np.arange(axis.size))
    if any((a.scale or a.out / a.size) > 1 for a in spec.axes):
        beyond = (outputs + 1 - (np.floor(start) + 1) * zoom).astype(np.float32).clip(0) % 1
        weight = np.hstack([1 - beyond, beyond])
        return _filters.weighted(axis.size, np.floor(start) + np.arange(2), weight)
    stop = np.minimum(start + ratio, axis.size)
    index = np.floor(start) + np.arange(int(ratio) + 2)
    covered = np.minimum(index + 1, stop) - np.maximum(index, start)
    weight = covered * (covered > _SLIVER) / (stop - start)
    return _filters.weighted(axis.size, index, weight.astype(np.float32))


def _taps(spec: _Spec, axis: _Axis, real: Any) -> Taps:
    if spec.mode in _NEAREST:
        return _nearest(spec, axis, real)
    if spec.mode == "inter-area":
        return _inter_area(spec, axis)
    if spec.mode == "bicubic" and not spec.antialias:
        sources = _sources(axis, spec.align_corners, real)
        return _filters.centred(axis.size, sources, _filters.cubic(-0.75))
    if axis.out == axis.size:
        return _filters.nearest(axis.size, np.arange(axis.size))
    if not spec.antialias:
        sources = _sources(axis, spec.align_corners, real)
        return _filters.centred(axis.size, sources, _filters.LINEAR)
    # Aligned corners change the ratio here, but do not remove the half pixel.
    ratio = _ratio(axis, spec.align_corners, real)
    centres = ((np.arange(axis.out) + 0.5) * ratio).astype(real).astype(np.float64) - 0.5
    kernel = _ANTIALIASED[spec.mode]
    return _filters.centred(axis.size, centres, kernel, stretch=max(ratio, 1), drop_outside=True)


def _compute(spec: _Spec, x: jax.Array) -> jax.Array:
    real = arguments.accumulator(x.dtype).type
    return separable.apply(x, {i: _taps(spec, a, real) for i, a in enumerate(spec.axes, start=2)})


_interpolate = dispatch.operator("interpolate", _compute)
