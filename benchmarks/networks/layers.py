"""Channels-last layers in plain JAX, as one would write them without jaxkernels."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

Shape = tuple[int, ...]
Weights = Mapping[str, jax.Array]


@dataclasses.dataclass(frozen=True)
class Layers:
    """The layers that have weights. `take(name=shape, ...)` gives those of the next one."""

    take: Callable[..., Weights]
    train: bool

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
            return self._normalize(x, tuple(range(x.ndim - 1)), 1e-5)
        weights = self.take(**dict.fromkeys(("scale", "bias", "mean", "variance"), x.shape[-1:]))
        factor = lax.rsqrt(weights["variance"] + 1e-5) * weights["scale"]
        return (x - weights["mean"]) * factor + weights["bias"]

    def instance_norm(self, x: jax.Array) -> jax.Array:
        return self._normalize(x, _spatial_axes(x), 1e-5)

    def layer_norm(self, x: jax.Array) -> jax.Array:
        return self._normalize(x, (-1,), 1e-6)

    def _normalize(self, x: jax.Array, axes: Sequence[int], epsilon: float) -> jax.Array:
        weights = self.take(scale=x.shape[-1:], bias=x.shape[-1:])
        mean, variance = x.mean(axes, keepdims=True), x.var(axes, keepdims=True)
        return (x - mean) * (lax.rsqrt(variance + epsilon) * weights["scale"]) + weights["bias"]


def max_pool(x: jax.Array, window: int, stride: int, padding: int = 0) -> jax.Array:
    rank = x.ndim - 2
    pads = [(0, 0), *[(padding, padding)] * rank, (0, 0)]
    return lax.reduce_window(
        x, -jnp.inf, lax.max, (1, *[window] * rank, 1), (1, *[stride] * rank, 1), pads
    )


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
