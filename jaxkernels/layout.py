"""The memory layouts of mobile inference engines, which keep channels in blocks of four lanes.

NC4HW4 is MNN's layout on CPU, and the 2-D image is Paddle-Lite's on OpenCL. The plain side of each
conversion is channels-first. Values are only moved, so the type is kept; it may be an integer type.
"""

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments, dispatch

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


def to_nc4hw4(x: arguments.Array) -> jax.Array:
    """Packs `(N, C, *spatial)`, with 1 to 3 spatial axes, as `(N, ceil(C/4), *spatial, 4)`.

    Element `[n, c, h, w]` goes to `[n, c // 4, h, w, c % 4]`. Unused lanes are 0.
    """
    arguments.array_type("x", x, integers=True)
    arguments.image_shape("x", x, None, channels_first=True)
    return _to_nc4hw4(None, x)


def from_nc4hw4(x: arguments.Array, channels: arguments.Int) -> jax.Array:
    """Unpacks `(N, ceil(channels/4), *spatial, 4)` as `(N, channels, *spatial)`.

    Unused lanes are dropped, whatever they hold.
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


def to_image2d(x: arguments.Array) -> jax.Array:
    """Packs `(N, C, H, W)` as an RGBA image, `(N*H, ceil(C/4)*W, 4)`.

    Element `[n, c, h, w]` goes to `[n*H + h, (c // 4)*W + w, c % 4]`. Unused lanes are 0.
    """
    arguments.array_type("x", x, integers=True)
    arguments.image_shape("x", x, 2, channels_first=True)
    return _to_image2d(None, x)


def from_image2d(image: arguments.Array, shape: arguments.Ints) -> jax.Array:
    """Unpacks an image from `to_image2d` as an array of `shape`, which is `(N, C, H, W)`.

    Unused lanes are dropped, whatever they hold.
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
