"""What the references have in common: float64 NumPy arrays, and reading between pixels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments
from jaxkernels._src.convolution.spec import ConvSpec

Float64: TypeAlias = npt.NDArray[np.float64]


def widen(x: Any) -> Float64:
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN is no error.
        return np.asarray(x).astype(np.float64)


def as_pixels(y: Float64, like: Any) -> Float64:
    """`y`, rounded and clipped if the image `like` holds integers."""
    if like.dtype.kind not in "iu":
        return y
    limits = np.iinfo(like.dtype)
    return np.rint(y).clip(float(limits.min), float(limits.max))


def conv_operands(spec: ConvSpec, x: Any, weight: Any) -> tuple[Float64, Float64]:
    """`x` as `(N, *spatial, in)`, and `weight` as `(*kernel, in/groups, groups, out/groups)`."""
    x, weight = widen(x), widen(weight)
    if spec.channels_first:
        x, weight = np.moveaxis(x, 1, -1), np.moveaxis(weight, (0, 1), (-1, -2))
    return x, weight.reshape(*weight.shape[:-1], spec.groups, -1)


def mix_channels(values: Float64, weight: Float64) -> Float64:
    """Multiplies `(..., in)` by one tap's `(in/groups, groups, out/groups)`."""
    groups = np.split(values, weight.shape[1], axis=-1)
    return np.concatenate([group @ weight[:, g] for g, group in enumerate(groups)], axis=-1)


def conv_result(spec: ConvSpec, sums: Float64, bias: Any, negative_slope: Any) -> Float64:
    """Adds the bias to channels-last sums, activates, and restores the caller's format."""
    y = sums if bias is None else sums + widen(bias)
    slope = widen(arguments.scalar("negative_slope", negative_slope))
    if spec.activation == "leaky_relu":
        y = np.where(y >= 0, y, slope * y)
    elif spec.activation is not None:
        y = np.clip(y, 0, 6 if spec.activation == "relu6" else None)
    return np.moveaxis(y, -1, 1) if spec.channels_first else y


def _cubic(distance: Float64, a: float = -0.75) -> Float64:
    inner = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    outer = a * distance**3 - 5 * a * distance**2 + 8 * a * distance - 4 * a
    return np.where(distance <= 1, inner, outer)


def _taps(position: Float64, method: str) -> list[tuple[Float64, Float64]]:
    if method == "nearest":
        return [(np.rint(position), np.ones_like(position))]
    cells = [np.floor(position) + i for i in ((0, 1) if method == "linear" else (-1, 0, 1, 2))]
    if method == "linear":
        return [(cell, 1 - abs(position - cell)) for cell in cells]
    return [(cell, _cubic(abs(position - cell))) for cell in cells]


def weighted_taps(
    image: Float64,
    positions: Sequence[Float64],
    method: str = "linear",
    fold: Callable[[Float64, int], Float64] = lambda cell, size: cell,
    fill: Float64 | float = 0,
) -> Iterator[Float64]:
    """The terms that add up to the samples of one `(*spatial, C)` image, with `fill` outside.

    There is an array of positions for each axis. `fold` moves a tap's cell before it is read.
    """
    for taps in itertools.product(*(_taps(position, method) for position in positions)):
        index, weight, inside = [], np.ones(()), np.ones((), bool)
        for (cell, factor), size in zip(taps, image.shape[:-1], strict=True):
            cell = fold(cell, size)
            inside, weight = inside & (cell >= 0) & (cell < size), weight * factor
            index.append(np.where(inside, cell, 0).astype(int))
        weight = weight[..., None]
        outside = np.where(abs(weight) > 0, weight * fill, 0)
        yield np.where(inside[..., None], weight * image[tuple(index)], outside)
