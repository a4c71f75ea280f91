"""torchvision's networks, in plain JAX. Each takes its weights in its `state_dict`'s order."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax.nn import gelu, hard_sigmoid, hard_swish, relu, relu6, sigmoid, silu

from benchmarks.networks.layers import Layers, Shape, avg_pool, global_avg_pool

Activation = Callable[[jax.Array], jax.Array]

CLASSES = 1000


def conv_norm(
    net: Layers,
    x: jax.Array,
    features: int,
    kernel: int | Shape,
    stride: int | Shape = 1,
    groups: int = 1,
) -> jax.Array:
    return net.batch_norm(net.conv(x, features, kernel, stride, groups=groups))


def _shortcut(net: Layers, x: jax.Array, features: int, stride: int) -> jax.Array:
    return x if (x.shape[-1], 1) == (features, stride) else conv_norm(net, x, features, 1, stride)


def _squeeze_and_excite(
    net: Layers, x: jax.Array, width: int, activation: Activation, gate: Activation = sigmoid
) -> jax.Array:
    squeezed = activation(net.conv(global_avg_pool(x, keepdims=True), width, 1, bias=True))
    return x * gate(net.conv(squeezed, x.shape[-1], 1, bias=True))


def _resnet_blocks(depths: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The width and the stride of each."""
    for stage, depth in enumerate(depths):
        for block in range(depth):
            yield 64 << stage, 2 if stage and not block else 1


def _basic_blocks(net: Layers, x: jax.Array) -> jax.Array:
    for width, stride in _resnet_blocks((2, 2, 2, 2)):
        y = conv_norm(net, relu(conv_norm(net, x, width, 3, stride)), width, 3)
        x = relu(y + _shortcut(net, x, width, stride))
    return global_avg_pool(x)


def _resnet_stem(net: Layers, x: jax.Array) -> jax.Array:
    return net.max_pool(relu(conv_norm(net, x, 64, 7, 2)), 3, 2, 1)


def resnet18(net: Layers, x: jax.Array) -> jax.Array:
    return net.dense(_basic_blocks(net, _resnet_stem(net, x)), CLASSES)


def r3d18(net: Layers, x: jax.Array) -> jax.Array:
    return net.dense(_basic_blocks(net, relu(conv_norm(net, x, 64, (3, 7, 7), (1, 2, 2)))), 400)


def resnet50(net: Layers, x: jax.Array, groups: int = 1, widening: int = 1) -> jax.Array:
    x = _resnet_stem(net, x)
    for width, stride in _resnet_blocks((3, 4, 6, 3)):
        y = relu(conv_norm(net, x, width * widening, 1))
        y = relu(conv_norm(net, y, width * widening, 3, stride, groups))
        x = relu(conv_norm(net, y, 4 * width, 1) + _shortcut(net, x, 4 * width, stride))
    return net.dense(global_avg_pool(x), CLASSES)


def resnext50(net: Layers, x: jax.Array) -> jax.Array:
    return resnet50(net, x, groups=32, widening=2)


def _inverted_residuals(
    net: Layers, x: jax.Array, stages: Sequence[Shape], activation: Activation, *, excite: bool
) -> jax.Array:
    """A stage is its expansion, kernel, stride, width and depth."""
    x = activation(conv_norm(net, x, 32, 3, 2))
    for expansion, kernel, first_stride, width, depth in stages:
        for stride in (first_stride, *[1] * (depth - 1)):
            wide = expansion * x.shape[-1]
            y = activation(conv_norm(net, x, wide, 1)) if expansion > 1 else x
            y = activation(conv_norm(net, y, wide, kernel, stride, groups=wide))
            if excite:
                y = _squeeze_and_excite(net, y, x.shape[-1] // 4, activation)
            y = conv_norm(net, y, width, 1)
            x = x + y if (x.shape[-1], 1) == (width, stride) else y
    return net.dense(global_avg_pool(activation(conv_norm(net, x, 1280, 1))), CLASSES)


def mobilenet_v2(net: Layers, x: jax.Array) -> jax.Array:
    stages = [(1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 3, 2, 32, 3), (6, 3, 2, 64, 4)]
    stages += [(6, 3, 1, 96, 3), (6, 3, 2, 160, 3), (6, 3, 1, 320, 1)]
    return _inverted_residuals(net, x, stages, relu6, excite=False)


def efficientnet_b0(net: Layers, x: jax.Array) -> jax.Array:
    stages = [(1, 3, 1, 16, 1), (6, 3, 2, 24, 2), (6, 5, 2, 40, 2), (6, 3, 2, 80, 3)]
    stages += [(6, 5, 1, 112, 3), (6, 5, 2, 192, 4), (6, 3, 1, 320, 1)]
    return _inverted_residuals(net, x, stages, silu, excite=True)


def mobilenet_v3_large(net: Layers, x: jax.Array) -> jax.Array:
    # Each block's kernel, hidden width, squeezed width, width and stride.
    blocks = [(3, 16, 0, 16, 1), (3, 64, 0, 24, 2), (3, 72, 0, 24, 1), (5, 72, 24, 40, 2)]
    blocks += [*[(5, 120, 32, 40, 1)] * 2, (3, 240, 0, 80, 2), (3, 200, 0, 80, 1)]
    blocks += [*[(3, 184, 0, 80, 1)] * 2, (3, 480, 120, 112, 1), (3, 672, 168, 112, 1)]
    blocks += [(5, 672, 168, 160, 2), *[(5, 960, 240, 160, 1)] * 2]
    net = dataclasses.replace(net, batch_epsilon=1e-3)
    x = hard_swish(conv_norm(net, x, 16, 3, 2))
    for kernel, wide, squeezed, width, stride in blocks:
        activation = relu if width <= 40 else hard_swish
        y = activation(conv_norm(net, x, wide, 1)) if wide > x.shape[-1] else x
        y = activation(conv_norm(net, y, wide, kernel, stride, groups=wide))
        if squeezed:
            y = _squeeze_and_excite(net, y, squeezed, relu, hard_sigmoid)
        y = conv_norm(net, y, width, 1)
        x = x + y if (x.shape[-1], 1) == (width, stride) else y
    x = global_avg_pool(hard_swish(conv_norm(net, x, 960, 1)))
    return net.dense(hard_swish(net.dense(x, 1280)), CLASSES)


def convnext_tiny(net: Layers, x: jax.Array) -> jax.Array:
    x = net.layer_norm(net.conv(x, 96, 4, 4, bias=True))
    for width, depth in ((96, 3), (192, 3), (384, 9), (768, 3)):
        if width != x.shape[-1]:
            x = net.conv(net.layer_norm(x), width, 2, 2, bias=True)
        for _ in range(depth):
            scale = net.take(scale=(width,))["scale"]
            y = net.layer_norm(net.conv(x, width, 7, groups=width, bias=True))
            x = x + scale * net.dense(gelu(net.dense(y, 4 * width), approximate=False), width)
    return net.dense(net.layer_norm(global_avg_pool(x)), CLASSES)


def regnet_y_800mf(net: Layers, x: jax.Array) -> jax.Array:
    x = relu(conv_norm(net, x, 32, 3, 2))
    for width, depth in ((64, 1), (144, 3), (320, 8), (784, 2)):
        for stride in (2, *[1] * (depth - 1)):
            shortcut = _shortcut(net, x, width, stride)
            y = relu(conv_norm(net, x, width, 1))
            y = relu(conv_norm(net, y, width, 3, stride, groups=width // 16))
            y = _squeeze_and_excite(net, y, x.shape[-1] // 4, relu)
            x = relu(shortcut + conv_norm(net, y, width, 1))
    return net.dense(global_avg_pool(x), CLASSES)


def densenet121(net: Layers, x: jax.Array) -> jax.Array:
    def norm_conv(x: jax.Array, features: int, kernel: int) -> jax.Array:
        return net.conv(relu(net.batch_norm(x)), features, kernel)

    x = _resnet_stem(net, x)
    for stage, depth in enumerate((6, 12, 24, 16)):
        if stage:
            x = avg_pool(norm_conv(x, x.shape[-1] // 2, 1), 2)
        for _ in range(depth):
            x = jnp.concatenate([x, norm_conv(norm_conv(x, 128, 1), 32, 3)], -1)
    return net.dense(global_avg_pool(relu(net.batch_norm(x))), CLASSES)


def vgg11(net: Layers, x: jax.Array) -> jax.Array:
    for widths in ((64,), (128,), (256, 256), (512, 512), (512, 512)):
        for width in widths:
            x = relu(net.conv(x, width, 3, bias=True))
        x = net.max_pool(x, 2, 2)
    # Flattened in the order of torchvision's weights.
    x = jnp.moveaxis(x, -1, 1).reshape(len(x), -1)
    return net.dense(relu(net.dense(relu(net.dense(x, 4096)), 4096)), CLASSES)
