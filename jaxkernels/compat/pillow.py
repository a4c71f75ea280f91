"""Pillow's resizing, with which most checkpoints were trained. Images are channels-last."""

from __future__ import annotations

import dataclasses
import functools
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, batch_axes, dispatch, separable
from jaxkernels._src.arguments import Array, Int, Ints
from jaxkernels._src.ops.interpolate.fixed_point import operation
from jaxkernels._src.ops.interpolate.fixed_point.passes import HEIGHT, WIDTH, Pass
from jaxkernels._src.separable.filters import Vector, weighted
from jaxkernels._src.separable.taps import Taps
from jaxkernels.compat import _pillow_filters as filters

__all__ = ["resize"]

# In the order of their numbers in `PIL.Image.Resampling`.
_NAMES = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming", "mks2013", "mks2021")
_FRACTION_BITS = 22
# The modes LA and RGBA.
_CHANNELS_WITH_ALPHA = (2, 4)


@dataclasses.dataclass(frozen=True)
class _Spec:
    # The axis, its extent and its new extent, for each axis that changes, in Pillow's order.
    axes: tuple[tuple[int, int, int], ...]
    resample: str

    def windows(self, size: int, out: int) -> tuple[Vector, Vector]:
        return filters.windows(filters.FILTERS[self.resample], size, out, size / out)

    def passes(self) -> list[Pass]:
        if self.resample == "nearest":
            return [Pass.picking(axis, _nearest(*sizes)) for axis, *sizes in sorted(self.axes)]
        return [
            Pass.rounded(axis, size, *self.windows(size, out), _FRACTION_BITS)
            for axis, size, out in self.axes
        ]

    def taps(self, size: int, out: int) -> Taps:
        start, weight = self.windows(size, out)
        return weighted(size, start[:, None] + np.arange(weight.shape[1]), weight)


def _nearest(size: int, out: int) -> Vector:
    """Pillow adds up its steps, and their rounding decides a centre that lies between pixels."""
    steps = np.full(out, size / out)
    steps[0] /= 2
    return steps.cumsum().astype(np.int32)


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
    if spec.resample == "nearest" or not spec.axes:
        return operation.resize("resize", spec, x)
    if x.dtype != np.uint8:
        return separable.apply(x, {axis: spec.taps(size, out) for axis, size, out in spec.axes})
    if x.shape[-1] in _CHANNELS_WITH_ALPHA:
        return _unpremultiplied(operation.resize("resize", spec, _premultiplied(x)))
    return operation.resize("resize", spec, x)


def _compute(spec: _Spec, image: jax.Array) -> jax.Array:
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


@arguments.unwrapping
def resize(
    image: Array,
    size: Ints,
    resample: Literal[
        "nearest", "box", "bilinear", "hamming", "bicubic", "lanczos", "mks2013", "mks2021"
    ]
    | Int = "bicubic",
) -> jax.Array:
    """`PIL.Image.fromarray(image).resize(size, resample)`. For uint8, the bytes of Pillow 13.

    As in Pillow, the last of 2 or 4 uint8 channels is alpha, and weights the others. Each channel
    of a float image is resized as mode F is, and has a gradient.

    Args:
      image: `(..., height, width, channels)`: uint8, any float type, or for `"nearest"` any
        integer type. A grey image has one channel.
      size: `(width, height)`, in Pillow's order.
      resample: A filter's name, its number, or a member of `PIL.Image.Resampling`. Every filter
        but `"nearest"` widens when it shrinks the image, to reduce aliasing.

    Returns:
      `(..., size[1], size[0], channels)`, in `image`'s type.

    Examples:
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> image = jnp.array([0, 100], jnp.uint8).reshape(1, 2, 1)
      >>> jk.compat.pillow.resize(image, (4, 1), "bilinear").ravel()
      Array([  0,  25,  75, 100], dtype=uint8)
    """
    name = _filter_name(resample)
    arguments.pixel_type("image", image, nearest=name == "nearest")
    (height, width), channels = arguments.example_shape("image", image, 2, channels_first=False)
    new_width, new_height = arguments.integers("size", arguments.extents("size", size, 4), 2)
    arguments.check_image_size(f"the result of size={size!r}", (new_height, new_width), channels)
    axes = [(WIDTH, width, new_width), (HEIGHT, height, new_height)]
    for _, extent, out in axes:
        slots = 1 if name == "nearest" else filters.slots(filters.FILTERS[name], extent / out)
        arguments.check_table(f"size={size!r}", extent, out, slots)
    # The order matters, since each pass rounds to bytes.
    if height - new_height > max(2 * (width - new_width), 0):
        axes.reverse()
    return _resize(_Spec(tuple(axis for axis in axes if axis[1] != axis[2]), name), image)
