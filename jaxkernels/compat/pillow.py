"""Pillow's resizing, with which most checkpoints were trained. Images are channels-last."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, arrays, batch_axes, dispatch
from jaxkernels._src.arguments import Array, Float, Int, Ints
from jaxkernels._src.ops.interpolate.fixed_point import operation
from jaxkernels._src.ops.interpolate.fixed_point.passes import HEIGHT, WIDTH, Pass
from jaxkernels.compat import _pillow_filters as filters
from jaxkernels.compat import _resizing
from jaxkernels.compat._pillow_axes import Axis

__all__ = ["resize"]

# In the order of their numbers in `PIL.Image.Resampling`.
_NAMES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming", "mks2013", "mks2021")
_FRACTION_BITS = 22
# The modes LA and RGBA.
_CHANNELS_WITH_ALPHA = (2, 4)
_MAX_CHANNELS = 4


@dataclasses.dataclass(frozen=True)
class _Spec:
    # Those that change, in Pillow's order.
    axes: tuple[Axis, ...]
    resample: str
    dtype: np.dtype[Any]

    @property
    def only_picks(self) -> bool:
        """Pillow filters nothing if the box is whole pixels and has the result's size."""
        return self.resample == "nearest" or all(axis.only_crops for axis in self.axes)

    def passes(self) -> list[Pass]:
        if self.only_picks:
            # Pillow has another loop for uint16, which multiplies where the usual one adds.
            adds_steps = self.dtype != np.uint16
            axes = sorted(self.axes, key=lambda axis: axis.position)
            return [Pass.picking(a.position, a.nearest(adds_steps=adds_steps)) for a in axes]
        return [
            Pass.rounded(axis.position, axis.size, *axis.windows(self.resample), _FRACTION_BITS)
            for axis in self.axes
        ]


def _premultiplied(image: jax.Array) -> jax.Array:
    wide, channel = image.astype(np.uint16), np.arange(image.shape[-1]).reshape(1, 1, 1, -1)
    factor = jnp.where(channel == image.shape[-1] - 1, 255, wide[..., -1:])
    return ((wide * factor + 127) // 255).astype(np.uint8)


def _unpremultiplied(image: jax.Array) -> jax.Array:
    """Floats divide faster than integers. With the half, they truncate to the same quotient."""
    *colours, alpha = jnp.unstack(image.astype(np.float32), axis=-1)
    colours = [(255 * colour + 0.5) / jnp.where(alpha == 0, 255, alpha) for colour in colours]
    return jnp.minimum(jnp.stack([*colours, alpha], axis=-1), 255).astype(np.uint8)


def _resize_batch(spec: _Spec, x: jax.Array) -> jax.Array:
    has_alpha = x.dtype == np.uint8 and x.shape[-1] in _CHANNELS_WITH_ALPHA
    if has_alpha and spec.axes and spec.resample != "nearest":
        return _unpremultiplied(operation.resize("resize", spec, _premultiplied(x)))
    if spec.only_picks or x.dtype == np.uint8:
        return operation.resize("resize", spec, x)
    if jnp.issubdtype(x.dtype, jnp.floating):
        tables = {axis.position: axis.taps(spec.resample) for axis in spec.axes}
        return _resizing.apply("resize", x, tables)
    # Pillow widens these to mode I, so nothing is clipped between the passes.
    y = x.astype(np.int32) if x.dtype in (np.int8, np.int16) else x
    for axis in spec.axes:
        y = axis.filter_integers(spec.resample, y)
    return y if y.dtype == x.dtype else arrays.rounded(y, x.dtype)


def _compute(spec: _Spec, image: jax.Array) -> jax.Array:
    if image.ndim == 2:
        return _compute(spec, image[..., None])[..., 0]
    if image.dtype == np.bool_:
        return _compute(spec, image.astype(np.uint8)) != 0
    return batch_axes.as_one(functools.partial(_resize_batch, spec), 3, image)


_resize = dispatch.operator("resize", _compute)


def _filter_name(resample: object) -> str:
    number = arguments.static("resample", resample)
    if not arguments.is_int(number):
        name: str = arguments.choice("resample", resample, _NAMES, "Pillow's number for one")
        return name
    if not 0 <= number < len(_NAMES):
        raise ValueError(f"resample must be the place of a filter in {_NAMES}, got {resample!r}")
    return _NAMES[int(number)]


def _image_shape(image: Array) -> tuple[tuple[int, ...], int]:
    """The height and the width, and the number of channels."""
    with_channels: Any = jax.ShapeDtypeStruct((*image.shape, 1), bool) if image.ndim == 2 else image
    sizes, channels = arguments.example_shape("image", with_channels, 2, channels_first=False)
    if channels > _MAX_CHANNELS:
        raise ValueError(
            f"image has shape {image.shape}, but Pillow's images are (height, width), or have 1 to "
            f"{_MAX_CHANNELS} channels on the last axis. For more, or for channels-first images, "
            "use jk.interpolate with antialias=True"
        )
    return sizes, channels


def _box(box: object, width: int, height: int) -> list[float]:
    if box is None:
        return [0, 0, width, height]
    items = arguments.static("box", box)
    if not isinstance(items, list) or len(items) != 4:
        raise TypeError(f"box must be (left, upper, right, lower), got {box!r}")
    left, upper, right, lower = edges = [float(np.float32(arguments.real("box", i))) for i in items]
    if not (0 <= left < right <= width and 0 <= upper < lower <= height):
        raise ValueError(
            f"box={box!r} must be (left, upper, right, lower), not empty, and within the image's "
            f"(0, 0, {width}, {height})"
        )
    return edges


@arguments.unwrapping
def resize(
    image: Array,
    size: Ints,
    resample: Literal[
        "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "mks2013", "mks2021"
    ]
    | Int = "bicubic",
    box: Sequence[Float] | Array | None = None,
) -> jax.Array:
    """`PIL.Image.fromarray(image).resize(size, resample, box)`, with the values of Pillow 13.

    As in Pillow, the last of 2 or 4 uint8 channels is alpha, and weights the others, and a bool
    image is resized by `"nearest"`, whatever the filter. Each channel of a uint16, int32 or float
    image is resized as mode I;16, I or F is. Floats have a gradient.

    Args:
      image: `(height, width)`, or `(..., height, width, channels)` with up to 4 channels, of bool
        or any integer or float type. A batch of grey images needs its axis of one channel.
      size: `(width, height)`, in Pillow's order.
      resample: A filter's name, its number, or a member of `PIL.Image.Resampling`. Every filter
        but `"nearest"` widens when it shrinks the image, to reduce aliasing.
      box: `(left, upper, right, lower)`, the part of the image to resize, or `None` for all of it.
        It may have fractions, and must be known when tracing. The filter reads past its edges.

    Returns:
      `image`'s shape and type, with the new height and width.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image = jnp.array([0, 100], jnp.uint8).reshape(1, 2, 1)
      >>> jk.compat.pillow.resize(image, (4, 1), "bilinear").ravel()
      Array([  0,  25,  75, 100], dtype=uint8)
    """
    name = _filter_name(resample)
    if isinstance(image, np.ndarray) and not image.dtype.isnative:
        # Mode I;16B, in which Pillow opens some TIFF files.
        image = image.astype(image.dtype.newbyteorder("="))
    dtype = arguments.pixel_type("image", image, nearest=True)
    name = "nearest" if dtype == np.bool_ else name
    (height, width), channels = _image_shape(image)
    new_width, new_height = arguments.integers("size", arguments.extents("size", size, 4), 2)
    arguments.check_image_size(f"the result of size={size!r}", (new_height, new_width), channels)
    left, upper, right, lower = _box(box, width, height)
    axes = [
        Axis(WIDTH, width, new_width, left, right),
        Axis(HEIGHT, height, new_height, upper, lower),
    ]
    for axis in axes:
        slots = 1 if name == "nearest" else filters.slots(filters.FILTERS[name], axis.ratio)
        arguments.check_table(f"size={size!r}", axis.size, axis.out, slots)
    # The order matters, since each pass rounds to whole numbers.
    if height - new_height > max(2 * (width - new_width), 0):
        axes.reverse()
    return _resize(_Spec(tuple(axis for axis in axes if axis.changes), name, dtype), image)
