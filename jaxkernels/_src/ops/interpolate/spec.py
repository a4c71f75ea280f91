"""Validation of `interpolate`'s arguments."""

import dataclasses
import math
from fractions import Fraction

import numpy as np

from jaxkernels._src import arguments

# The program itself can compute the taps of a ratio with terms up to this, and needs no table.
MAX_TERM = 1 << 26
_LONG = 1 << 18
_RADII = {"nearest": 0, "linear": 1, "cubic": 2, "lanczos": 3, "area": 1}


@dataclasses.dataclass(frozen=True)
class Resize:
    """One axis. `ratio` is input per output: `1 / scale` if given, else `size / out`."""

    size: int
    out: int
    ratio: Fraction

    @property
    def is_simple(self) -> bool:
        """Whether neither term of `ratio` exceeds `MAX_TERM`."""
        return max(self.ratio.as_integer_ratio()) <= MAX_TERM


@dataclasses.dataclass(frozen=True)
class InterpolateSpec:
    axes: tuple[Resize, ...]
    channels_first: bool
    method: str
    coordinates: str
    rounding: str
    antialias: bool
    cubic_coefficient: float

    def stretch(self, axis: Resize) -> Fraction:
        """How much the filter is widened."""
        return max(axis.ratio, Fraction(1)) if self.antialias else Fraction(1)

    def reach(self, axis: Resize) -> int:
        """The filter's taps on each side of an output."""
        if self.method == "area":
            return math.ceil((axis.ratio + 1) / 2)
        return math.ceil(self.stretch(axis) * _RADII[self.method])

    def slots(self, axis: Resize) -> int:
        """The taps of one output."""
        return max(2 * self.reach(axis), 1)

    def check_total(self, is_zero: bool) -> None:
        if is_zero:
            raise ValueError(
                f"with cubic_coefficient={self.cubic_coefficient}, the weights of an output sum to "
                "0, so antialias cannot renormalise them"
            )


def parse(
    x: arguments.Array,
    size: object,
    *,
    method: object,
    scale: object,
    coordinates: object,
    rounding: object,
    antialias: object,
    cubic_coefficient: object,
    data_format: object,
) -> InterpolateSpec:
    filter_name = arguments.choice("method", method, tuple(_RADII))
    arguments.pixel_type("x", x, nearest=filter_name == "nearest")
    if (size is None) == (scale is None):
        raise ValueError(f"give exactly one of size and scale; got size={size!r}, scale={scale!r}")
    smooth = arguments.flag("antialias", antialias)
    if smooth and filter_name == "nearest":
        raise ValueError("antialias=True needs a method with a filter, got method='nearest'")
    if cubic_coefficient is None:
        # PyTorch's choice. With antialiasing, it is also that of Pillow and `jax.image`.
        cubic_coefficient = -0.5 if smooth else -0.75
    mode = arguments.choice(
        "coordinates", coordinates, ("half_pixel", "align_corners", "asymmetric")
    )
    if filter_name == "area" and mode != "half_pixel":
        raise ValueError(
            f"method='area' tiles the input with the outputs' footprints, so coordinates must be "
            f"'half_pixel'; got {coordinates!r}"
        )

    def parse_in(channels_first: bool) -> InterpolateSpec:
        if size is None:
            scales, why = _scales(scale, x), f", as scale={scale!r} declares"
            sizes, channels = arguments.example_shape("x", x, len(scales), channels_first, why)
            axes = [_scaled(n, s) for n, s in zip(sizes, scales, strict=True)]
            if min(axis.out for axis in axes) < 1:
                raise arguments.ShapeError(
                    f"the output would be empty: scale={scale!r} shrinks one of x's spatial "
                    f"extents {sizes} below 1"
                )
        else:
            outs = arguments.extents("size", size, x.ndim)
            why = f", as size={outs} declares"
            sizes, channels = arguments.example_shape("x", x, len(outs), channels_first, why)
            axes = [Resize(n, o, Fraction(n, o)) for n, o in zip(sizes, outs, strict=True)]
        cause = f"scale={scale!r}" if size is None else f"size={size!r}"
        arguments.check_image_size(f"the output of {cause}", [a.out for a in axes], channels)
        spec = InterpolateSpec(
            tuple(axes),
            channels_first,
            filter_name,
            mode,
            arguments.choice("rounding", rounding, ("half_up", "half_down", "floor", "ceil")),
            smooth,
            arguments.real("cubic_coefficient", cubic_coefficient),
        )
        for axis in axes:
            arguments.check_table(cause, axis.size, axis.out, spec.slots(axis))
        return spec

    return arguments.in_data_format(data_format, parse_in)


def _scaled(size: int, scale: Fraction) -> Resize:
    """A long axis takes a ratio of smaller terms, if that moves no coordinate by 2**-24 pixels."""
    out, ratio = math.floor(size * float(scale)), 1 / scale
    near = ratio.limit_denominator(max(MAX_TERM // math.ceil(ratio), 1))
    is_close = abs(near - ratio) * out < 2**-24 and near > 0
    return Resize(size, out, near if is_close and max(size, out) > _LONG else ratio)


def _scales(scale: object, x: arguments.Array) -> list[Fraction]:
    items = arguments.static("scale", scale)
    if not isinstance(items, list):
        arguments.real("scale", items)
        problem = f"scale={items} must be a sequence"
        raise arguments.undeclared_rank(problem, x, lambda rank: f"scale={(items,) * rank}")
    if not 1 <= len(items) <= arguments.MAX_RANK:
        raise ValueError(f"scale={scale!r} must have 1 to 3 entries")
    numbers = [arguments.real("scale", item) for item in items]
    if not all(0 < number <= arguments.MAX_IMAGE_ELEMENTS for number in numbers):
        raise ValueError(f"scale must be positive and below 2**31, got {scale!r}")
    return [_meant_fraction(number) for number in numbers]


def _meant_fraction(number: float) -> Fraction:
    """The simple fraction that `number` is the float64 or float32 rounding of, if there is one.

    Whoever writes 1.1 or 1/3 means 11/10 or a third, and the last bit of the float would otherwise
    decide which pixel is nearest.
    """
    simple = Fraction(number).limit_denominator(1000)
    is_meant = number in (float(simple), float(np.float32(float(simple))))
    return simple if is_meant else Fraction(number)
