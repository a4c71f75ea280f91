"""Resize, along any axes, with coordinates in float64 as in `onnx.reference`."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, dispatch, separable
from jaxkernels._src.arguments import Array
from jaxkernels._src.taps import Taps
from jaxkernels.compat import _filters

_CROP = "tf_crop_and_resize"
_COORDINATES = (
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    _CROP,
)
_ROUNDINGS: dict[str, Callable[[_filters.Vector], _filters.Vector]] = {
    "round_prefer_floor": lambda source: np.ceil(source - 0.5),
    "round_prefer_ceil": lambda source: np.floor(source + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


@dataclasses.dataclass(frozen=True)
class _Axis:
    position: int
    size: int
    out: int
    scale: float
    start: float
    end: float


@dataclasses.dataclass(frozen=True)
class _Spec:
    axes: tuple[_Axis, ...]
    mode: str
    coordinates: str
    rounding: str
    antialias: bool
    exclude_outside: bool
    cubic_coefficient: float
    fill: float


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
    method = arguments.choice("mode", mode, ("nearest", "linear", "cubic"))
    arguments.array_type("X", X, integers=method == "nearest")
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
    resized = (_Axis(*column) for column in columns)
    spec = _Spec(
        tuple(a for a in resized if (a.out, a.scale, a.start, a.end) != (a.size, 1, 0, 1)),
        method,
        coordinates,
        arguments.choice("nearest_mode", nearest_mode, tuple(_ROUNDINGS)),
        smooth,
        arguments.flag("exclude_outside", exclude_outside),
        arguments.real("cubic_coeff_a", cubic_coeff_a),
        float(arguments.scalar("extrapolation_value", extrapolation_value)),
    )
    if any(min(axis.size, axis.out) < 1 for axis in spec.axes):
        raise ValueError(f"{scales=} and {sizes=} resize {extents} to {outs}, but none may be 0")
    cause = f"X with {scales=} and {sizes=}"
    arguments.check_image_size(f"the output of {cause}", [axis.out for axis in spec.axes], 1)
    for axis in spec.axes:
        slots = 1 if method == "nearest" else _filters.slots(*_filter(spec, axis))
        arguments.check_table(cause, axis.size, axis.out, slots)
    return _resize(spec, X)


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
        factors = [arguments.real("scales", s) for s in _entries("scales", scales, len(extents))]
        # A symbolic batch has no product with a float.
        return [n if s == 1 else int(n * s) for n, s in zip(extents, factors, strict=True)], factors
    items = _entries("sizes", sizes, len(extents))
    outs = [arguments.integer("sizes", item, minimum=0) for item in items]
    factors = [1 if o == n else o / max(n, 1) for n, o in zip(extents, outs, strict=True)]
    if (choose := _POLICIES[policy]) is None:
        return outs, factors
    return [int(choose(factors) * n + 0.5) for n in extents], [choose(factors)] * len(extents)


def _sources(mode: str, axis: _Axis) -> _filters.Vector:
    outputs, last = np.arange(axis.out, dtype=np.float64), axis.size - 1
    if axis.out == 1 and mode in ("pytorch_half_pixel", "align_corners"):
        return outputs
    if mode in (_CROP, "align_corners"):
        length = (axis.end - axis.start) * last
        along = outputs * length / (axis.out - 1) if axis.out > 1 else outputs + length / 2
        return along + axis.start * last
    if mode == "asymmetric":
        return outputs / axis.scale
    shift = 0.0
    if mode == "half_pixel_symmetric":
        shift = axis.size / 2 * (1 - axis.out / (axis.scale * axis.size))
    return shift + (outputs + 0.5) / axis.scale - 0.5


def _filter(spec: _Spec, axis: _Axis) -> tuple[_filters.Filter, float]:
    """The filter, and how much it is widened."""
    kernel = _filters.LINEAR if spec.mode == "linear" else _filters.cubic(spec.cubic_coefficient)
    return kernel, max(1 / axis.scale, 1) if spec.antialias else 1


def _taps(spec: _Spec, axis: _Axis, sources: _filters.Vector) -> Taps:
    if spec.mode == "nearest":
        return _filters.nearest(axis.size, _ROUNDINGS[spec.rounding](sources))
    kernel, stretch = _filter(spec, axis)
    return _filters.centred(
        axis.size, sources, kernel, stretch=stretch, drop_outside=spec.exclude_outside
    )


def _compute(spec: _Spec, x: jax.Array) -> jax.Array:
    sources = {axis: _sources(spec.coordinates, axis) for axis in spec.axes}
    y = separable.apply(x, {a.position: _taps(spec, a, source) for a, source in sources.items()})
    if spec.coordinates == _CROP:
        for axis, source in sources.items():
            inside = separable.along(
                (source >= 0) & (source <= axis.size - 1), axis.position, y.ndim
            )
            y = jnp.where(inside, y, jnp.asarray(spec.fill).astype(y.dtype))
    return y


_resize = dispatch.operator("resize", _compute)
