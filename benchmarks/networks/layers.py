"""Channels-last layers in plain JAX, as one would write them without jaxkernels."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Shape = tuple[int, ...]
Weights = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Layers:
    """`take(name=shape, ...)` gives the weights of the next layer that has any."""

    take: Callable[..., Weights]
    train: bool
    batch_epsilon: float = 1e-5

    def conv(
        self,
        x: jax.Array,
        features: int,
        kernel: int | Shape,
        stride: int | Shape = 1,
        *,
        groups: int = 1,
        bias: bool = False,
    ) -> jax.Array:
        """An odd kernel is padded by half its size, and an even one not at all."""
        kernel, stride = (
            (v,) * (x.ndim - 2) if isinstance(v, int) else v for v in (kernel, stride)
        )
        shapes = {"kernel": (*kernel, x.shape[-1] // groups, features)}
        weights = self.take(**shapes | ({"bias": (features,)} if bias else {}))
        y = lax.conv_general_dilated(
            x,
            weights["kernel"],
            stride,
            [(size // 2 * (size % 2),) * 2 for size in kernel],
            dimension_numbers=_dimension_numbers(x),
            feature_group_count=groups,
        )
        return y + weights["bias"] if bias else y

    def upsample(self, x: jax.Array, features: int) -> jax.Array:
        """A transposed convolution that doubles each axis."""
        twos = (2,) * (x.ndim - 2)
        weights = self.take(transposed_kernel=(*twos, x.shape[-1], features), bias=(features,))
        y = lax.conv_transpose(
            x, weights["transposed_kernel"], twos, "VALID", dimension_numbers=_dimension_numbers(x)
        )
        return y + weights["bias"]

    def dense(self, x: jax.Array, features: int) -> jax.Array:
        weights = self.take(kernel=(x.shape[-1], features), bias=(features,))
        return x @ weights["kernel"] + weights["bias"]

    def batch_norm(self, x: jax.Array) -> jax.Array:
        if self.train:
            return self._normalize(x, tuple(range(x.ndim - 1)), self.batch_epsilon)
        weights = self.take(**dict.fromkeys(("scale", "bias", "mean", "variance"), x.shape[-1:]))
        factor = lax.rsqrt(weights["variance"] + self.batch_epsilon) * weights["scale"]
        return (x - weights["mean"]) * factor + weights["bias"]

    def instance_norm(self, x: jax.Array) -> jax.Array:
        return self._normalize(x, _spatial_axes(x), 1e-5)

    def layer_norm(self, x: jax.Array) -> jax.Array:
        return self._normalize(x, (-1,), 1e-6)

    def _normalize(self, x: jax.Array, axes: Sequence[int], epsilon: float) -> jax.Array:
        return self._standardize(
            x, x.mean(axes, keepdims=True), x.var(axes, keepdims=True), epsilon
        )

    def _standardize(
        self, x: jax.Array, mean: jax.Array, variance: jax.Array, epsilon: float = 1e-6
    ) -> jax.Array:
        weights = self.take(scale=x.shape[-1:], bias=x.shape[-1:])
        return (x - mean) * (lax.rsqrt(variance + epsilon) * weights["scale"]) + weights["bias"]

    def max_pool(self, x: jax.Array, window: int, stride: int, padding: int = 0) -> jax.Array:
        rank = x.ndim - 2
        pads = [(0, 0), *[(padding, padding)] * rank, (0, 0)]
        return lax.reduce_window(
            x, -jnp.inf, lax.max, (1, *[window] * rank, 1), (1, *[stride] * rank, 1), pads
        )

    # The rest is for the networks that are defined once. Its formulas are those of Flax.

    def attention(
        self,
        x: jax.Array,
        heads: int,
        context: jax.Array | None = None,
        bias: jax.Array | None = None,
    ) -> jax.Array:
        width, size = x.shape[-1], x.shape[-1] // heads

        def split(x: jax.Array) -> jax.Array:
            weights = self.take(split_kernel=(width, heads, size), bias=(heads, size))
            return jnp.tensordot(x, weights["split_kernel"], 1) + weights["bias"]

        context = x if context is None else context
        query, key, value = split(x), split(context), split(context)
        scores = jnp.einsum("...qhd,...khd->...hqk", query / math.sqrt(size), key)
        probabilities = jax.nn.softmax(scores if bias is None else scores + bias)
        y = jnp.einsum("...hqk,...khd->...qhd", probabilities, value)
        weights = self.take(merge_kernel=(heads, size, width), bias=(width,))
        return jnp.tensordot(y, weights["merge_kernel"], 2) + weights["bias"]

    def token_norm(self, x: jax.Array) -> jax.Array:
        return self._standardize(x, *(moment[..., None] for moment in _moments(x, (-1,))))

    def group_norm(self, x: jax.Array, groups: int) -> jax.Array:
        moments = _moments(x.reshape(*x.shape[:-1], groups, -1), (1, 2, 4))
        spread = (jnp.repeat(moment, x.shape[-1] // groups, -1) for moment in moments)
        return self._standardize(x, *(jnp.expand_dims(moment, (1, 2)) for moment in spread))

    def embedding(self, *shape: int) -> jax.Array:
        return self.take(embedding=shape)["embedding"]

    def with_class_token(self, x: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.tile(self.embedding(1, 1, x.shape[-1]), (len(x), 1, 1)), x], 1)

    def constant(self, make: Callable[..., np.ndarray], *sizes: int) -> np.ndarray:
        return make(*sizes)

    def extents(self, x: jax.Array) -> Shape:
        return x.shape[1:-1]

    def channels(self, x: jax.Array) -> int:
        return x.shape[-1]

    def tokens(self, x: jax.Array) -> jax.Array:
        return x.reshape(len(x), -1, x.shape[-1])

    def image(self, x: jax.Array, extents: Shape) -> jax.Array:
        return x.reshape(len(x), *extents, -1)

    def cells(self, images: Sequence[jax.Array]) -> jax.Array:
        """The pixels of all the images, along one axis."""
        return jnp.concatenate([self.tokens(image) for image in images], 1)

    def concatenate(self, images: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate(images, -1)

    def resize(self, x: jax.Array, extents: Shape, method: str) -> jax.Array:
        return jax.image.resize(x, (len(x), *extents, x.shape[-1]), method)

    def roll(self, x: jax.Array, shift: int) -> jax.Array:
        return jnp.roll(x, (shift, shift), (1, 2))

    gelu = staticmethod(jax.nn.gelu)
    leaky_relu = staticmethod(jax.nn.leaky_relu)
    relu = staticmethod(jax.nn.relu)
    silu = staticmethod(jax.nn.silu)
    transpose = staticmethod(jnp.transpose)


def _moments(x: jax.Array, axes: Shape) -> tuple[jax.Array, jax.Array]:
    mean = x.mean(axes)
    return mean, jnp.maximum(0.0, lax.square(x).mean(axes) - lax.square(mean))


def avg_pool(x: jax.Array, window: int) -> jax.Array:
    sizes = (1, window, window, 1)
    return lax.reduce_window(x, 0.0, lax.add, sizes, sizes, "VALID") / window**2


def global_avg_pool(x: jax.Array, *, keepdims: bool = False) -> jax.Array:
    return x.mean(_spatial_axes(x), keepdims=keepdims)


def _spatial_axes(x: jax.Array) -> Shape:
    return tuple(range(1, x.ndim - 1))


def _dimension_numbers(x: jax.Array) -> tuple[str, str, str]:
    axes = "DHW"[2 - x.ndim :]
    return f"N{axes}C", f"{axes}IO", f"N{axes}C"
