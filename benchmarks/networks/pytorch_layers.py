"""The layers of `layers.Layers` on PyTorch's own operators, for the networks defined once.

An image is `(batch, channels, *extents)`, in either memory format.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.networks.layers import Shape


class Layers:
    def __init__(self, weights: Iterator[dict[str, Tensor]], constants: dict[Any, Tensor]):
        self._weights, self._constants = weights, constants

    def conv(
        self,
        x: Tensor,
        features: int,
        kernel: int,
        stride: int = 1,
        *,
        groups: int = 1,
        bias: bool = False,
    ) -> Tensor:
        weights, padding = next(self._weights), kernel // 2 * (kernel % 2)
        convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
        return convolve(x, weights["kernel"], weights.get("bias"), stride, padding, 1, groups)

    def upsample(self, x: Tensor, features: int) -> Tensor:
        weights = next(self._weights)
        convolve = torch.conv_transpose2d if x.ndim == 4 else torch.conv_transpose3d
        return convolve(x, weights["transposed_kernel"], weights["bias"], 2)

    def max_pool(self, x: Tensor, window: int, stride: int, padding: int = 0) -> Tensor:
        pool = functional.max_pool2d if x.ndim == 4 else functional.max_pool3d
        return pool(x, window, stride, padding)

    def dense(self, x: Tensor, features: int = 0, kind: str = "kernel") -> Tensor:
        weights = next(self._weights)
        return functional.linear(x, weights[kind], weights["bias"])

    def attention(
        self, x: Tensor, heads: int, context: Tensor | None = None, bias: Tensor | None = None
    ) -> Tensor:
        def split(x: Tensor) -> Tensor:
            # The fused kernel takes exactly four axes.
            *_, tokens, width = (int(size) for size in x.shape)
            y = self.dense(x, kind="split_kernel")
            return y.reshape(-1, tokens, heads, width // heads).transpose(1, 2)

        context = x if context is None else context
        query, key, value = split(x), split(context), split(context)
        if bias is not None:
            bias = bias[None] if bias.ndim == 3 else bias.repeat(int(x.shape[0]), 1, 1, 1)
            bias = bias.to(query.dtype)
        y = functional.scaled_dot_product_attention(query, key, value, bias)
        return self.dense(y.transpose(1, 2).reshape(x.shape), kind="merge_kernel")

    def batch_norm(self, x: Tensor) -> Tensor:
        weights = next(self._weights)
        stored = weights.get("mean"), weights.get("variance")
        return functional.batch_norm(
            x, *stored, weights["scale"], weights["bias"], training="mean" not in weights
        )

    def instance_norm(self, x: Tensor) -> Tensor:
        weights = next(self._weights)
        return functional.instance_norm(x, weight=weights["scale"], bias=weights["bias"])

    def token_norm(self, x: Tensor) -> Tensor:
        weights = next(self._weights)
        return functional.layer_norm(x, [int(x.shape[-1])], weights["scale"], weights["bias"], 1e-6)

    def group_norm(self, x: Tensor, groups: int) -> Tensor:
        weights = next(self._weights)
        return functional.group_norm(x, groups, weights["scale"], weights["bias"], 1e-6)

    def embedding(self, *shape: int) -> Tensor:
        return next(self._weights)["embedding"]

    def with_class_token(self, x: Tensor) -> Tensor:
        return torch.cat([self.embedding().expand(int(x.shape[0]), 1, -1), x], 1)

    def constant(self, make: Callable[..., Any], *sizes: int) -> Tensor:
        if (key := f"{make.__name__}{sizes}") not in self._constants:
            self._constants[key] = torch.from_numpy(make(*sizes))
        return self._constants[key]

    def extents(self, x: Tensor) -> Shape:
        return int(x.shape[2]), int(x.shape[3])

    def channels(self, x: Tensor) -> int:
        return int(x.shape[1])

    def tokens(self, x: Tensor) -> Tensor:
        return x.flatten(2).transpose(1, 2)

    def image(self, x: Tensor, extents: Shape) -> Tensor:
        return x.reshape(-1, *extents, int(x.shape[-1])).permute(0, 3, 1, 2)

    def cells(self, images: Sequence[Tensor]) -> Tensor:
        return torch.cat([image.flatten(2) for image in images], 2)

    def concatenate(self, images: Sequence[Tensor]) -> Tensor:
        return torch.cat(images, 1)

    def resize(self, x: Tensor, extents: Shape, method: str) -> Tensor:
        return functional.interpolate(x, extents, mode=method)

    def roll(self, x: Tensor, shift: int) -> Tensor:
        return torch.roll(x, (shift, shift), (1, 2))

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x, approximate="tanh")

    leaky_relu = staticmethod(functional.leaky_relu_)
    relu = staticmethod(torch.relu_)
    silu = staticmethod(functional.silu)
    transpose = staticmethod(torch.permute)
