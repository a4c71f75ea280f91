"""The memory layouts of mobile inference engines, which keep channels in blocks of four lanes.

NC4HW4 is MNN's layout on CPU, and the 2-D image is Paddle-Lite's on OpenCL. Unpacked arrays are
channels-first. Values are only moved, so they keep their dtype, which may be a float or an integer.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.arguments import Array, Int, Ints

__all__ = ["from_image2d", "from_nc4hw4", "to_image2d", "to_nc4hw4"]

_LANES = 4


def _blocks(channels: int) -> int:
    return -(-channels // _LANES)


def _pack(_: None, x: jax.Array) -> jax.Array:
    batch, channels, *spatial = x.shape
    x = jnp.pad(x, [(0, 0), (0, -channels % _LANES), *[(0, 0)] * len(spatial)])
    return jnp.moveaxis(x.reshape(batch, _blocks(channels), _LANES, *spatial), 2, -1)


def _unpack(channels: int, x: jax.Array) -> jax.Array:
    return jax.lax.collapse(jnp.moveaxis(x, -1, 2), 1, 3)[:, :channels]


def _pack_image(_: None, x: jax.Array) -> jax.Array:
    batch, channels, height, width = x.shape
    rows = _pack(None, x).swapaxes(1, 2)
    return rows.reshape(batch * height, _blocks(channels) * width, _LANES)


def _unpack_image(shape: tuple[int, ...], image: jax.Array) -> jax.Array:
    batch, channels, height, width = shape
    rows = image.reshape(batch, height, _blocks(channels), width, _LANES)
    return _unpack(channels, rows.swapaxes(1, 2))


_to_nc4hw4 = dispatch.operator("to_nc4hw4", _pack)
_from_nc4hw4 = dispatch.operator("from_nc4hw4", _unpack)
_to_image2d = dispatch.operator("to_image2d", _pack_image)
_from_image2d = dispatch.operator("from_image2d", _unpack_image)


@arguments.unwrapping
def to_nc4hw4(x: Array) -> jax.Array:
    """Packs a channels-first array into MNN's NC4HW4 layout.

    Element `[n, c, h, w]` goes to `[n, c // 4, h, w, c % 4]`. Unused lanes are 0.

    Args:
      x: `(N, C, *spatial)`, with 1 to 3 spatial axes.

    Returns:
      `(N, ceil(C/4), *spatial, 4)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels import layout
      >>> layout.to_nc4hw4(jnp.arange(1, 7).reshape(1, 6, 1)).tolist()
      [[[[1, 2, 3, 4]], [[5, 6, 0, 0]]]]
    """
    arguments.array_type("x", x, integers=True)
    arguments.image_shape("x", x, None, channels_first=True)
    return _to_nc4hw4(None, x)


@arguments.unwrapping
def from_nc4hw4(x: Array, channels: Int) -> jax.Array:
    """The inverse of `to_nc4hw4`. Unused lanes are dropped, whatever they hold.

    Args:
      x: `(N, ceil(channels/4), *spatial, 4)`, with 1 to 3 spatial axes.
      channels: the number of channels before packing.

    Returns:
      `(N, channels, *spatial)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels import layout
      >>> layout.from_nc4hw4(jnp.array([[[[1, 2, 3, 9]]]]), 3).tolist()
      [[[1], [2], [3]]]
    """
    arguments.array_type("x", x, integers=True)
    count = arguments.integer("channels", channels, minimum=0)
    if not 1 <= x.ndim - 3 <= arguments.MAX_RANK or x.shape[-1] != _LANES:
        raise ValueError(
            f"x has shape {x.shape}, but must be (N, ceil(channels/4), *spatial, 4) with 1 to "
            f"{arguments.MAX_RANK} spatial axes"
        )
    if x.shape[1] != _blocks(count):
        raise ValueError(
            f"channels={count} fill {_blocks(count)} blocks of 4, but x of shape {x.shape} has "
            f"{x.shape[1]} on axis 1"
        )
    return _from_nc4hw4(count, x)


@arguments.unwrapping
def to_image2d(x: Array) -> jax.Array:
    """Packs a channels-first array into the RGBA image that Paddle-Lite uses on OpenCL.

    Element `[n, c, h, w]` goes to `[n*H + h, (c // 4)*W + w, c % 4]`. Unused lanes are 0.

    Args:
      x: `(N, C, H, W)`.

    Returns:
      `(N*H, ceil(C/4)*W, 4)`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels import layout
      >>> layout.to_image2d(jnp.arange(1, 7).reshape(1, 3, 1, 2)).tolist()
      [[[1, 3, 5, 0], [2, 4, 6, 0]]]
    """
    arguments.array_type("x", x, integers=True)
    arguments.image_shape("x", x, 2, channels_first=True)
    return _to_image2d(None, x)


@arguments.unwrapping
def from_image2d(image: Array, shape: Ints) -> jax.Array:
    """The inverse of `to_image2d`. Unused lanes are dropped, whatever they hold.

    Args:
      image: `(N*H, ceil(C/4)*W, 4)`.
      shape: `(N, C, H, W)`, the shape before packing.

    Returns:
      An array of `shape`.

    Examples:
      >>> import jax.numpy as jnp
      >>> from jaxkernels import layout
      >>> layout.from_image2d(jnp.array([[[1, 3, 0, 0], [2, 4, 0, 0]]]), (1, 2, 1, 2)).tolist()
      [[[[1, 2]], [[3, 4]]]]
    """
    arguments.array_type("image", image, integers=True)
    extents = arguments.static("shape", shape)
    if not isinstance(extents, list) or len(extents) != 4:
        raise ValueError(f"shape must be (N, C, H, W), got {shape!r}")
    for extent in extents[1:] if jax.export.is_symbolic_dim(extents[0]) else extents:
        arguments.integer("each entry of shape", extent, minimum=0)
    batch, channels, height, width = extents
    packed = (batch * height, _blocks(channels) * width, _LANES)
    if image.shape != packed:
        raise ValueError(
            f"image has shape {image.shape}, but shape={tuple(extents)} packs as {packed}"
        )
    return _from_image2d(tuple(extents), image)
