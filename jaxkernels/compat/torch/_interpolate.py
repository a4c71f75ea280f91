"""`interpolate`, with the coordinates that PyTorch's CPU kernels use on contiguous tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from jaxkernels._src import arguments, dispatch
from jaxkernels._src import data_format as formats
from jaxkernels._src.arguments import Array, Bool, Float, Ints
from jaxkernels._src.ops.interpolate.fixed_point import operation
from jaxkernels._src.ops.interpolate.fixed_point.passes import HEIGHT, WIDTH, Pass
from jaxkernels._src.ops.pool import api as pool
from jaxkernels._src.taps import filters
from jaxkernels._src.taps.table import Taps
from jaxkernels.compat import _resizing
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
    "bilinear": filters.LINEAR,
    "bicubic": filters.cubic(-0.5),
    "lanczos": filters.LANCZOS,
}
# PyTorch has a second nearest kernel, for images whose output height and width sum to at most this.
_SMALL_IMAGE = 128
# "inter-area" ignores a pixel if an output covers no more than this much of it.
_SLIVER = 1e-3
# The most fraction bits that a fixed-point weight has, when resizing uint8.
_MOST_BITS = 22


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

    def passes(self) -> list[Pass]:
        """For uint8: the width and then the height, skipping an axis that keeps its size."""
        axes = zip((WIDTH, HEIGHT), self.axes[::-1], strict=True)
        return [_int16_pass(i, _taps(self, a, np.float64)) for i, a in axes if a.out != a.size]


@arguments.unwrapping
@arguments.known_as(x="input")
def interpolate(
    input: Array,
    size: Ints | None = None,
    scale_factor: Float | Sequence[Float] | None = None,
    mode: Literal[
        "nearest",
        "nearest-exact",
        "area",
        "inter-area",
        "linear",
        "bilinear",
        "trilinear",
        "bicubic",
        "lanczos",
    ] = "nearest",
    align_corners: Bool | None = None,
    recompute_scale_factor: Bool | None = None,
    antialias: Bool = False,
) -> jax.Array:
    """`torch.nn.functional.interpolate`: resizes the spatial axes.

    Args:
      input: `(N, C, *spatial)`, with 1 to 3 spatial axes. The nearest modes take any integers too.
        `"bilinear"`, `"bicubic"` and `"lanczos"` take uint8, and return the same bytes as PyTorch's
        fixed-point arithmetic on CPU.
      size: the output's spatial size, as an int or one for each axis. Give this or `scale_factor`.
      scale_factor: a number, or one for each axis. `n` pixels become `int(n * scale_factor)`.
      mode: for any rank, `"nearest"`, `"nearest-exact"`, which reads at pixel centres, or `"area"`,
        which is adaptive average pooling. `"linear"` is 1-D and `"trilinear"` 3-D. The rest are
        2-D; `"inter-area"` is OpenCV's `INTER_AREA`, and `"lanczos"` needs `antialias`.
      align_corners: in the linear and cubic modes, map the centres of the corner pixels onto each
        other, and not their outer edges. `None` is false.
      recompute_scale_factor: compute coordinates from the two sizes, and not from `scale_factor`.
      antialias: widen the `"bilinear"`, `"bicubic"` or `"lanczos"` filter when shrinking.

    Returns:
      `(N, C, *size)`, in `input`'s dtype.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels.compat import torch as F
      >>> F.interpolate(jnp.array([[[0.0, 8.0]]]), scale_factor=2, mode="linear")
      Array([[[0., 2., 6., 8.]]], dtype=float32)
    """
    mode = _arguments.mode("mode", mode, tuple(_RANKS))
    takes_bytes = mode in _ANTIALIASED and getattr(input, "dtype", None) == np.uint8
    arguments.array_type("input", input, integers=takes_bytes or mode in _NEAREST)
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
        kernel = _ANTIALIASED.get(mode, filters.LINEAR)
        widens = smooth or mode == "inter-area"
        stretch = max(_ratio(axis, aligned, float), 1) if widens else 1
        slots = 1 if mode in _NEAREST else filters.slots(kernel, stretch)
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
    """Input pixels for each output pixel, rounded to the dtype `real`."""
    if align_corners:
        return float(real((axis.size - 1) / (axis.out - 1))) if axis.out > 1 else 0.0
    return float(real(axis.size / axis.out if axis.scale is None else 1 / axis.scale))


def _sources(axis: _Axis, align_corners: bool, real: Any) -> filters.Vector:
    # Rounded once, since PyTorch's kernels fuse the multiplication with the subtraction.
    shift = 0 if align_corners else 0.5
    ratio = _ratio(axis, align_corners, real)
    return ((np.arange(axis.out) + shift) * ratio - shift).astype(real)


def _nearest(spec: _Spec, axis: _Axis, real: Any) -> Taps:
    outputs, exact = np.arange(axis.out), spec.mode == "nearest-exact"
    small = len(spec.axes) == 2 and sum(a.out for a in spec.axes) <= _SMALL_IMAGE
    source: filters.Vector
    if small and not exact and axis.out in (axis.size, 2 * axis.size):
        source = outputs * axis.size // axis.out
    elif small:
        source = (outputs + 0.5 * exact) * _ratio(axis, False, np.float32)
    elif exact:
        source = _sources(axis, False, real).astype(np.float64) + 0.5
    else:
        source = outputs * _ratio(axis, False, real)
    return filters.nearest(axis.size, np.floor(source.astype(np.float32)))


def _inter_area(spec: _Spec, axis: _Axis) -> Taps:
    """OpenCV's rule: the mean over each output's footprint, or two taps if any axis grows."""
    zoom = axis.scale or axis.out / axis.size
    ratio, outputs = 1 / zoom, np.arange(axis.out)[:, None]
    start = outputs * ratio
    if all(a.out == a.size for a in spec.axes):
        return filters.identity(axis.size)
    if any((a.scale or a.out / a.size) > 1 for a in spec.axes):
        beyond = (outputs + 1 - (np.floor(start) + 1) * zoom).astype(np.float32).clip(0) % 1
        weight = np.hstack([1 - beyond, beyond])
        return filters.weighted(axis.size, np.floor(start) + np.arange(2), weight)
    stop = np.minimum(start + ratio, axis.size)
    index = np.floor(start) + np.arange(int(ratio) + 2)
    covered = np.minimum(index + 1, stop) - np.maximum(index, start)
    weight = covered * (covered > _SLIVER) / (stop - start)
    return filters.weighted(axis.size, index, weight.astype(np.float32))


def _taps(spec: _Spec, axis: _Axis, real: Any) -> Taps:
    if spec.mode in _NEAREST:
        return _nearest(spec, axis, real)
    if spec.mode == "inter-area":
        return _inter_area(spec, axis)
    if spec.mode == "bicubic" and not spec.antialias:
        sources = _sources(axis, spec.align_corners, real)
        return filters.centred(axis.size, sources, filters.cubic(-0.75))
    if axis.out == axis.size:
        return filters.identity(axis.size)
    if not spec.antialias:
        sources = _sources(axis, spec.align_corners, real)
        return filters.centred(axis.size, sources, filters.LINEAR)
    # Aligned corners change the ratio here, but do not remove the half pixel.
    ratio = _ratio(axis, spec.align_corners, real)
    centres = ((np.arange(axis.out) + 0.5) * ratio).astype(real).astype(np.float64) - 0.5
    kernel = _ANTIALIASED[spec.mode]
    return filters.centred(axis.size, centres, kernel, stretch=max(ratio, 1), drop_outside=True)


def _int16_pass(axis: int, taps: Taps) -> Pass:
    """Fixed-point weights, with the most fraction bits at which the largest fits an int16."""
    start = taps.index.min(axis=1)
    columns = taps.index - start[:, None]
    weight = np.zeros((taps.out, columns.max() + 1))
    np.add.at(weight, (np.arange(taps.out)[:, None], columns), taps.weight)
    bits = max(n for n in range(_MOST_BITS + 1) if weight.max() * 2**n + 0.5 < 2**15)
    return Pass.rounded(axis, taps.size, start, weight, bits)


def _compute(spec: _Spec, x: jax.Array) -> jax.Array:
    if x.dtype == np.uint8 and spec.mode not in _NEAREST:
        y = operation.resize("interpolate", spec, formats.to_channels_last(x, True))
        return formats.from_channels_last(y, True)
    real = arguments.accumulation_dtype(x.dtype).type
    tables = {i: _taps(spec, axis, real) for i, axis in enumerate(spec.axes, start=2)}
    return _resizing.apply("interpolate", x, tables)


_interpolate = dispatch.operator("interpolate", _compute)
