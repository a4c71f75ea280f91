"""Moves axes between the two data formats. Works on JAX and NumPy arrays alike."""

from collections.abc import Sequence
from typing import Any, TypeVar

_Array = TypeVar("_Array", bound=Any)


def spatial_axes(ndim: int, channels_first: bool) -> tuple[int, ...]:
    return tuple(range(2, ndim) if channels_first else range(1, ndim - 1))


def resized(shape: Sequence[int], sizes: Sequence[int], channels_first: bool) -> tuple[int, ...]:
    """The shape of a batch of images, with other spatial extents."""
    return (*shape[:2], *sizes) if channels_first else (shape[0], *sizes, shape[-1])


def to_channels_last(x: _Array, channels_first: bool) -> _Array:
    moved: _Array = x.transpose(0, *range(2, x.ndim), 1) if channels_first else x
    return moved


def from_channels_last(x: _Array, channels_first: bool) -> _Array:
    moved: _Array = x.transpose(0, x.ndim - 1, *range(1, x.ndim - 1)) if channels_first else x
    return moved


def weight_to_channels_last(weight: _Array, channels_first: bool) -> _Array:
    moved: _Array = weight.transpose(*range(2, weight.ndim), 1, 0) if channels_first else weight
    return moved
