"""Networks that are defined once, and run on the layers of either JAX or PyTorch.

Images have their library's own order of axes, so only `net` looks inside them. Tokens are
`(batch, ..., channels)` in both.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from benchmarks.networks.architectures import CLASSES, conv_norm
from benchmarks.networks.layers import Layers

# A JAX array or a PyTorch tensor.
Array = Any


def _mlp(net: Layers, x: Array, hidden: int, features: int) -> Array:
    return net.dense(net.gelu(net.dense(x, hidden)), features)


def _encoder(net: Layers, x: Array, width: int, heads: int, depth: int, widening: int = 4) -> Array:
    for _ in range(depth):
        x = x + net.attention(net.token_norm(x), heads)
        x = x + _mlp(net, net.token_norm(x), widening * width, width)
    return net.token_norm(x)


def _patches(net: Layers, x: Array, width: int, patch: int) -> Array:
    return net.tokens(net.conv(x, width, patch, patch, bias=True))


def vit_small(net: Layers, x: Array) -> Array:
    x = net.with_class_token(_patches(net, x, 384, 16))
    x = _encoder(net, x + net.embedding(*x.shape[1:]), 384, heads=6, depth=12)
    return net.dense(x[:, 0], CLASSES)


def vit_blocks(net: Layers, x: Array) -> Array:
    x = _patches(net, x, 384, 14)
    x = _encoder(net, x + net.embedding(*x.shape[1:]), 384, heads=6, depth=4)
    return net.dense(x.mean(1), CLASSES)


def _to_windows(net: Layers, x: Array, rows: int, columns: int, size: int) -> Array:
    """To `(batch, windows, size * size, channels)`."""
    x = x.reshape(-1, rows // size, size, columns // size, size, x.shape[-1])
    x = net.transpose(x, (0, 1, 3, 2, 4, 5))
    return x.reshape(-1, rows * columns // size**2, size**2, x.shape[-1])


def _from_windows(net: Layers, x: Array, rows: int, columns: int, size: int) -> Array:
    """To `(batch, rows, columns, channels)`."""
    x = x.reshape(-1, rows // size, columns // size, size, size, x.shape[-1])
    return net.transpose(x, (0, 1, 3, 2, 4, 5)).reshape(-1, rows, columns, x.shape[-1])


def _relative_places(size: int) -> np.ndarray:
    """For each pair of a window's tokens, the column of the bias table that holds their offset."""
    row, column = np.divmod(np.arange(size**2), size)
    place = row * (2 * size - 1) + column
    return place[:, None] - place + place[-1]


def _seam_mask(rows: int, columns: int, size: int) -> np.ndarray:
    """Keeps apart the tokens that only the roll has brought into one window."""
    wrapped_row, wrapped_column = (np.arange(n) >= n - size // 2 for n in (rows, columns))
    region = (2 * wrapped_row[:, None] + wrapped_column).reshape(rows // size, size, -1, size)
    region = region.swapaxes(1, 2).reshape(-1, 1, size**2)
    return np.float32(-100) * (region[..., None] != region[..., None, :])


def _window_attention(
    net: Layers, x: Array, rows: int, columns: int, heads: int, *, shifted: bool
) -> Array:
    # Seven at the network's own size.
    size = max(n for n in range(1, 8) if rows % n == columns % n == 0)
    shift = size // 2 if shifted and max(rows, columns) > size else 0
    bias = net.embedding(heads, (2 * size - 1) ** 2)[:, net.constant(_relative_places, size)]
    if shift:
        x, bias = net.roll(x, -shift), bias + net.constant(_seam_mask, rows, columns, size)
    x = net.attention(_to_windows(net, x, rows, columns, size), heads, bias=bias)
    x = _from_windows(net, x, rows, columns, size)
    return net.roll(x, shift) if shift else x


def swin_tiny(net: Layers, x: Array) -> Array:
    rows, columns = (extent // 4 for extent in net.extents(x))
    x = net.token_norm(_patches(net, x, 96, 4)).reshape(-1, rows, columns, 96)
    for stage, depth in enumerate((2, 2, 6, 2)):
        width = 96 << stage
        if stage:
            x = _to_windows(net, x, rows, columns, 2)
            rows, columns = rows // 2, columns // 2
            x = net.dense(net.token_norm(x.reshape(-1, rows, columns, 2 * width)), width)
        for block in range(depth):
            y = net.token_norm(x)
            x = x + _window_attention(net, y, rows, columns, width // 32, shifted=block % 2 == 1)
            x = x + _mlp(net, net.token_norm(x), 4 * width, width)
    return net.dense(net.token_norm(x).mean((1, 2)), CLASSES)


def segformer_b0(net: Layers, x: Array) -> Array:
    levels = []
    for stage, (width, reduction) in enumerate(((32, 8), (64, 4), (160, 2), (256, 1))):
        x = net.conv(x, width, *((3, 2) if stage else (7, 4)), bias=True)
        extents = net.extents(x)
        x = net.token_norm(net.tokens(x))
        for _ in range(2):
            y, context = net.token_norm(x), None
            if reduction > 1:
                context = net.token_norm(_patches(net, net.image(y, extents), width, reduction))
            x = x + net.attention(y, width // 32, context)
            y = net.image(net.dense(net.token_norm(x), 4 * width), extents)
            y = net.tokens(net.conv(y, 4 * width, 3, groups=4 * width, bias=True))
            x = x + net.dense(net.gelu(y), width)
        x = net.token_norm(x)
        levels.append(net.image(net.dense(x, 256), extents))
        x = net.image(x, extents)
    coarse = [net.resize(level, net.extents(levels[0]), "bilinear") for level in levels[:0:-1]]
    x = net.relu(conv_norm(net, net.concatenate([*coarse, levels[0]]), 256, 1))
    return net.conv(x, 150, 1, bias=True)


def _unet(net: Layers, x: Array, widths: Sequence[int], after_conv: Callable[..., Array]) -> Array:
    def block(x: Array, width: int) -> Array:
        return after_conv(net.conv(after_conv(net.conv(x, width, 3)), width, 3))

    skips = []
    for width in widths[:-1]:
        skips.append(block(x, width))
        x = net.max_pool(skips[-1], 2, 2)
    x = block(x, widths[-1])
    for width in reversed(widths[:-1]):
        x = block(net.concatenate([skips.pop(), net.upsample(x, width)]), width)
    return net.conv(x, 4, 1, bias=True)


def unet2d(net: Layers, x: Array, widths: Sequence[int] = (32, 64, 128, 256)) -> Array:
    return _unet(net, x, widths, lambda y: net.relu(net.batch_norm(y)))


def unet3d(net: Layers, x: Array) -> Array:
    return _unet(net, x, (16, 32, 64, 128), lambda y: net.leaky_relu(net.instance_norm(y)))


def _doubled(net: Layers, x: Array) -> Array:
    rows, columns = net.extents(x)
    return net.resize(x, (2 * rows, 2 * columns), "nearest")


def ddpm_unet(net: Layers, x: Array) -> Array:
    """At one time step, whose embedding is a weight."""
    time = net.silu(net.dense(net.silu(net.dense(net.embedding(1, 64), 256)), 256))

    def norm_conv(x: Array, width: int) -> Array:
        return net.conv(net.silu(net.group_norm(x, 32)), width, 3, bias=True)

    def block(x: Array, width: int) -> Array:
        y = norm_conv(x, width) + net.image(net.dense(time, width)[None], (1, 1))
        y = norm_conv(y, width)
        x = y + (x if net.channels(x) == width else net.conv(x, width, 1, bias=True))
        if width < 256:
            return x
        return x + net.image(net.attention(net.tokens(net.group_norm(x, 32)), 4), net.extents(x))

    x, skips = net.conv(x, 64, 3, bias=True), []
    for width in (64, 128, 256):
        skips.append(block(x, width))
        x = net.conv(skips[-1], width, 3, 2, bias=True) if width < 256 else block(skips[-1], width)
    for width in (256, 128, 64):
        x = block(net.concatenate([x, skips.pop()]), width)
        if skips:
            x = net.conv(_doubled(net, x), width // 2, 3, bias=True)
    return norm_conv(x, 3)


def _unit(net: Layers, x: Array, width: int, kernel: int = 1, stride: int = 1) -> Array:
    return net.silu(conv_norm(net, x, width, kernel, stride))


def detector(net: Layers, x: Array) -> Array:
    """Like YOLOv5's smallest. It gives 255 numbers for each cell of three scales."""

    def partial_stage(x: Array, width: int, depth: int = 1, *, residual: bool = False) -> Array:
        y = _unit(net, x, width // 2)
        for _ in range(depth):
            z = _unit(net, _unit(net, y, width // 2), width // 2, 3)
            y = y + z if residual else z
        return _unit(net, net.concatenate([y, _unit(net, x, width // 2)]), width)

    levels = [_unit(net, x, 16, 3, 2)]
    for width, depth in ((32, 1), (64, 2), (128, 3), (256, 1)):
        x = _unit(net, levels[-1], width, 3, 2)
        levels.append(partial_stage(x, width, depth, residual=True))
    pooled = [_unit(net, levels.pop(), 128)]
    for _ in range(3):
        pooled.append(net.max_pool(pooled[-1], 5, 1, 2))
    x, laterals = _unit(net, net.concatenate(pooled), 256), []
    for width in (128, 64):
        laterals.append(_unit(net, x, width))
        x = partial_stage(net.concatenate([_doubled(net, laterals[-1]), levels.pop()]), width)
    scales = [x]
    for width in (64, 128):
        x = net.concatenate([_unit(net, scales[-1], width, 3, 2), laterals.pop()])
        scales.append(partial_stage(x, 2 * width))
    return net.cells([net.conv(x, 255, 1, bias=True) for x in scales])


def mixer_small(net: Layers, x: Array) -> Array:
    x = _patches(net, x, 512, 16)
    for _ in range(8):
        y = net.transpose(net.token_norm(x), (0, 2, 1))
        x = x + net.transpose(_mlp(net, y, 256, x.shape[1]), (0, 2, 1))
        x = x + _mlp(net, net.token_norm(x), 2048, 512)
    return net.dense(net.token_norm(x).mean(1), CLASSES)


def mobilevit(net: Layers, x: Array) -> Array:
    """Like MobileViT-XS: pixels attend to those at the same corner of every 2x2 patch."""

    def inverted_residual(x: Array, width: int, stride: int) -> Array:
        wide = 4 * net.channels(x)
        y = net.silu(conv_norm(net, _unit(net, x, wide), wide, 3, stride, groups=wide))
        y = conv_norm(net, y, width, 1)
        return x + y if (net.channels(x), 1) == (width, stride) else y

    x = _unit(net, x, 16, 3, 2)
    for width, stride in ((32, 1), (48, 2), (48, 1), (48, 1)):
        x = inverted_residual(x, width, stride)
    for width, hidden, depth in ((64, 96, 2), (80, 120, 4), (96, 144, 3)):
        x = inverted_residual(x, width, 2)
        rows, columns = net.extents(x)
        y = net.tokens(net.conv(_unit(net, x, width, 3), hidden, 1))
        y = net.transpose(_to_windows(net, y, rows, columns, 2), (0, 2, 1, 3))
        y = net.transpose(_encoder(net, y, hidden, 4, depth, widening=2), (0, 2, 1, 3))
        y = _from_windows(net, y, rows, columns, 2).reshape(-1, rows * columns, hidden)
        y = _unit(net, net.image(y, (rows, columns)), width)
        x = _unit(net, net.concatenate([x, y]), width, 3)
    return net.dense(net.tokens(_unit(net, x, 384)).mean(1), CLASSES)
