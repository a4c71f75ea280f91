"""What the references have in common: float64 NumPy arrays, and reading between pixels."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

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
