"""Resize and its forerunner Upsample, along any axes."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, arrays, dispatch
from jaxkernels._src.arguments import Array
from jaxkernels._src.taps import filters
from jaxkernels._src.taps.table import Taps
from jaxkernels.compat import _resizing
from jaxkernels.compat.onnx import _attributes

_CROP = "tf_crop_and_resize"
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    _CROP,
)
# ONNX Runtime treats a coordinate this close to a half as a tie.
_TIE = 1e-6
_ROUNDINGS: dict[str, Callable[[filters.Vector], filters.Vector]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5 - _TIE),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5 + _TIE),
    "floor": np.floor,
    "ceil": np.ceil,
}
# The attributes that PyTorch's two nearest modes export, and each mode's shift in output pixels.
_PYTORCH_NEAREST = {("asymmetric", "floor"): 0.0, ("half_pixel", "round_prefer_ceil"): 0.5}
_FILTERED_INTEGERS = ("uint8", "int8", "uint16", "int16")
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


@dataclasses.dataclass(frozen=True)
class _Axis:
    position: int
    size: int
    out: int
    scale: float
    start: float = 0.0
    end: float = 1.0


@dataclasses.dataclass(frozen=True)
class _Spec:
    axes: tuple[_Axis, ...]
    mode: str
    coordinates: str
    rounding: str | None  # `None` is opset 10's: up on an axis that shrinks, else down.
    antialias: bool = False
    exclude_outside: bool = False
    cubic_coefficient: float = -0.75
    fill: float = 0.0


def resize(
    X: Array,
    roi: object = None,
    scales: object = None,
    sizes: object = None,
    *,
    antialias: object = 0,
    axes: object = None,
    coordinate_transformation_mode: object = "half_pixel",
    cubic_coeff_a: object = -0.75,
    exclude_outside: object = 0,
    extrapolation_value: object = 0.0,
    keep_aspect_ratio_policy: object = "stretch",
    mode: object = "nearest",
    nearest_mode: object = "round_prefer_floor",
) -> jax.Array:
    method = _method(X, mode, ("nearest", "linear", "cubic"))
    smooth = arguments.flag("antialias", antialias)
    if smooth and method == "nearest":
        raise ValueError("antialias=1 needs mode 'linear' or 'cubic', got 'nearest'")
    coordinates = arguments.choice(
        "coordinate_transformation_mode", coordinate_transformation_mode, _COORDINATES
    )
    positions = _positions(axes, X.ndim)
    count, extents = len(positions), [X.shape[position] for position in positions]
    outs, factors = _targets(extents, scales, sizes, keep_aspect_ratio_policy)
    box = [0.0] * count + [1.0] * count
    if coordinates == _CROP:
        box = [arguments.real("roi", item) for item in _entries("roi", roi, 2 * count)]
    columns = zip(positions, extents, outs, factors, box[:count], box[count:], strict=True)
    spec = _Spec(
        tuple(_Axis(*column) for column in columns),
        method,
        coordinates,
        arguments.choice("nearest_mode", nearest_mode, tuple(_ROUNDINGS)),
        smooth,
        arguments.flag("exclude_outside", exclude_outside),
        arguments.real("cubic_coeff_a", cubic_coeff_a),
        float(arguments.scalar("extrapolation_value", extrapolation_value)),
    )
    return _run(spec, X, f"{scales=} and {sizes=}")


def resize_10(X: Array, scales: object, *, mode: object = "nearest") -> jax.Array:
    """Resize at opset 10. Its specification defines no coordinates, so these are ONNX Runtime's."""
    method = _method(X, mode, ("nearest", "linear"))
    axes = enumerate(zip(X.shape, _scales(scales, X.ndim), strict=True))
    resized = tuple(_Axis(i, size, _scaled(size, scale), scale) for i, (size, scale) in axes)
    return _run(_Spec(resized, method, "asymmetric", rounding=None), X, f"{scales=}")


def upsample(X: Array, scales: object, *, mode: object = "nearest") -> jax.Array:
    arguments.pixel_type("X", X, nearest=True)
    if min(_scales(scales, X.ndim), default=1) < 1:
        raise ValueError(f"scales must be at least 1 for Upsample, got {scales!r}")
    return resize_10(X, scales, mode=mode)


def upsample_7(X: Array, *, scales: object, mode: object = "nearest") -> jax.Array:
    return upsample(X, scales, mode=mode)


def _method(X: Array, mode: object, modes: Sequence[str]) -> str:
    method: str = arguments.choice("mode", mode, modes)
    dtype = arguments.pixel_type("X", X, nearest=True)
    if method != "nearest" and dtype.kind in "biu" and dtype.name not in _FILTERED_INTEGERS:
        raise TypeError(
            f"X has type {dtype}, but mode={method!r} needs floats, uint8 or int8, uint16 or int16"
        )
    return method


def _run(spec: _Spec, X: Array, cause: str) -> jax.Array:
    """Checks the sizes and resizes. `cause` quotes the inputs that decided them, for errors."""
    extents, outs = [axis.size for axis in spec.axes], [axis.out for axis in spec.axes]
    axes = [a for a in spec.axes if (a.out, a.scale, a.start, a.end) != (a.size, 1, 0, 1)]
    if outs == extents and spec.mode != "cubic" and spec.coordinates != _CROP:
        axes = []  # ONNX Runtime and PyTorch copy the image, whatever the scales.
    if any(min(axis.size, axis.out) < 1 for axis in axes):
        raise ValueError(f"{cause} resize {extents} to {outs}, but none may be 0")
    arguments.check_image_size(f"the output of X with {cause}", [axis.out for axis in axes], 1)
    for axis in axes:
        slots = 1 if spec.mode == "nearest" else filters.slots(*_filter(spec, axis))
        arguments.check_table(f"X with {cause}", axis.size, axis.out, slots)
    return _resize(dataclasses.replace(spec, axes=tuple(axes)), X)


def _positions(axes: object, ndim: int) -> list[int]:
    items = list(range(ndim)) if axes is None else arguments.static("axes", axes)
    if not isinstance(items, list) or not all(map(arguments.is_int, items)):
        raise TypeError(f"axes must be a sequence of ints, got {axes!r}")
    positions = [item % ndim for item in items if -ndim <= item < ndim]
    if not items or len(set(positions)) != len(items):
        raise ValueError(f"axes must name different axes among the {ndim} of X, got {axes!r}")
    return positions


def _entries(name: str, value: object, count: int) -> list[object]:
    items = arguments.static(name, value)
    if not isinstance(items, list) or len(items) != count:
        raise ValueError(f"{name} must have {count} entries for the resized axes, got {value!r}")
    return items


def _scales(scales: object, count: int) -> list[float]:
    return [arguments.real("scales", item) for item in _entries("scales", scales, count)]


def _scaled(extent: int, scale: float) -> int:
    """`int(extent * scale)`, multiplied in float32 if `scale` is one, as it is in a file."""
    if scale == 1:
        return extent  # A symbolic batch size cannot be multiplied by a float.
    product = extent * scale
    is_float32 = float(np.float32(scale)) == scale and abs(product) < 2**31
    return int(np.float32(product) if is_float32 else product)


def _targets(
    extents: Sequence[int], scales: object, sizes: object, keep_aspect_ratio_policy: object
) -> tuple[list[int], list[float]]:
    """The output's extents, and the scale of each."""
    policy = arguments.choice("keep_aspect_ratio_policy", keep_aspect_ratio_policy, (*_POLICIES,))
    # Exporters write an omitted input as an empty tensor too.
    by_scale = arguments.static("scales", scales) not in (None, [])
    if by_scale == (arguments.static("sizes", sizes) not in (None, [])):
        raise ValueError(f"give exactly one of scales and sizes; got {scales=}, {sizes=}")
    if by_scale:
        factors = _scales(scales, len(extents))
        return list(map(_scaled, extents, factors)), factors
    outs = list(_attributes.shape("sizes", sizes, extents))
    factors = [1 if o == n else o / max(n, 1) for n, o in zip(extents, outs, strict=True)]
    if (choose := _POLICIES[policy]) is None:
        return outs, factors
    if (factor := choose(factors)) != 1 and any(map(jax.export.is_symbolic_dim, extents)):
        raise ValueError(f"keep_aspect_ratio_policy={policy!r} would scale a symbolic axis of X")
    outs = [n if factor == 1 else int(factor * n + 0.5) for n in extents]
    return outs, [factor] * len(extents)


def _sources(spec: _Spec, axis: _Axis) -> filters.Vector:
    # Rounding errors can change which pixel is nearest, so use float32 as ONNX Runtime does.
    dtype = np.float32 if spec.mode == "nearest" else np.float64
    outputs: filters.Vector = np.arange(axis.out, dtype=dtype)
    mode, last = spec.coordinates, axis.size - 1
    if axis.out == 1 and mode in ("pytorch_half_pixel", "align_corners"):
        return outputs
    if mode in (_CROP, "align_corners"):
        length = (axis.end - axis.start) * last
        along = outputs * length / (axis.out - 1) if axis.out > 1 else outputs + length / 2
        return along + axis.start * last
    if mode == "asymmetric":
        return outputs / axis.scale
    if mode == "tf_half_pixel_for_nn":
        return (outputs + 0.5) / axis.scale
    shift = 0.0
    if mode == "half_pixel_symmetric":
        shift = axis.size / 2 * (1 - axis.out / (axis.scale * axis.size))
    return shift + (outputs + 0.5) / axis.scale - 0.5


def _filter(spec: _Spec, axis: _Axis) -> tuple[filters.Filter, float]:
    """The filter, and how much it is widened."""
    kernel = filters.LINEAR if spec.mode == "linear" else filters.cubic(spec.cubic_coefficient)
    return kernel, max(1 / axis.scale, 1) if spec.antialias else 1


def _nearest(spec: _Spec, axis: _Axis, sources: filters.Vector) -> filters.Vector:
    rounding = spec.rounding or ("ceil" if axis.scale < 1 else "floor")
    index = _ROUNDINGS[rounding](sources.astype(np.float64))
    shift = _PYTORCH_NEAREST.get((spec.coordinates, rounding))
    if shift is None or axis.scale != axis.out / axis.size:
        return index
    # Where PyTorch and exact arithmetic pick the same pixel, prefer it to ONNX Runtime's.
    points = np.arange(axis.out) + shift
    pytorch = np.floor(points.astype(np.float32) * np.float32(axis.size / axis.out))
    return np.where(pytorch == points * axis.size // axis.out, pytorch, index)


def _taps(spec: _Spec, axis: _Axis, sources: filters.Vector) -> Taps:
    if spec.mode == "nearest":
        return filters.nearest(axis.size, _nearest(spec, axis, sources))
    kernel, stretch = _filter(spec, axis)
    return filters.centred(
        axis.size, sources, kernel, stretch=stretch, drop_outside=spec.exclude_outside
    )


def _compute(spec: _Spec, x: jax.Array) -> jax.Array:
    if spec.mode != "nearest" and x.dtype.kind in "iu":
        return arrays.rounded(_compute(spec, x.astype(np.float32)), x.dtype)
    sources = {axis: _sources(spec, axis) for axis in spec.axes}
    tables = {axis.position: _taps(spec, axis, source) for axis, source in sources.items()}
    y = _resizing.apply("resize", x, tables)
    if spec.coordinates == _CROP:
        for axis, source in sources.items():
            inside = arrays.along((source >= 0) & (source <= axis.size - 1), axis.position, y.ndim)
            y = jnp.where(inside, y, jnp.asarray(spec.fill).astype(y.dtype))
    return y


_resize = dispatch.operator("resize", _compute)
