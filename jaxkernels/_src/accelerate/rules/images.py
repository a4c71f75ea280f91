"""Brings an array of any rank into the form that the kernels for pools and resizes take."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxkernels._src.accelerate.rules.match import Context

# With fewer in an image and its result, XLA takes a few microseconds.
FEW_ELEMENTS = 1 << 12
# With fewer channels, a channels-first image is better left as it is.
_MANY_CHANNELS = 8


class Spatial(NamedTuple):
    """`rank` neighbouring axes, from `first` on."""

    first: int
    rank: int
    # Whether the axis ahead of them is moved behind them, where the convolutions have it.
    moves_channels: bool

    @classmethod
    def of(cls, shape: Sequence[int], axes: Sequence[int], context: Context) -> Self:
        """Those from the least of `axes` to the greatest."""
        first, last = min(axes), max(axes)
        is_first = first > 0 and last == len(shape) - 1
        moves = is_first and context.has_convolution and shape[first - 1] >= _MANY_CHANNELS
        return cls(first, last - first + 1, moves)

    def apply(self, function: Callable[..., jax.Array], *images: jax.Array) -> jax.Array:
        """`function` of `images` as `(N, *spatial, C)`, with its result in their form again."""
        first, rank = self.first - self.moves_channels, self.rank
        if self.moves_channels:
            images = tuple(jnp.moveaxis(image, first, -1) for image in images)
        before, after = images[0].shape[:first], images[0].shape[first + rank :]
        shapes = [(math.prod(before), *i.shape[first:][:rank], math.prod(after)) for i in images]
        y = function(*map(jnp.reshape, images, shapes))
        y = y.reshape(*before, *y.shape[1:-1], *after)
        return jnp.moveaxis(y, -1, first) if self.moves_channels else y
