"""Winograd's minimal filtering for three taps: `tile` outputs from `tile + 2` products."""

import functools
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

# Points near +-1 in reciprocal pairs keep the matrices well conditioned, and opposite signs keep
# them sparse. The last point, infinity, is implied.
_POINTS = {2: (0, 1, -1), 4: (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)}
TILES = tuple(_POINTS)


class Transforms(NamedTuple):
    """`y = output.T @ ((weight @ w) * (input @ x))`."""

    input: npt.NDArray[np.float64]
    weight: npt.NDArray[np.float64]
    output: npt.NDArray[np.float64]


@functools.cache
def transforms(tile: int) -> Transforms:
    def evaluation(terms: int) -> npt.NDArray[np.float64]:
        finite = np.vander(np.array(_POINTS[tile], np.float64), terms, increasing=True)
        return np.vstack([finite, np.eye(terms)[-1]])

    # Correlation is the transpose of polynomial multiplication by evaluation and interpolation.
    interpolation = np.linalg.inv(evaluation(tile + 2)).T
    interpolation[abs(interpolation) < 1e-12] = 0
    scale = abs(interpolation).max(axis=1, keepdims=True)
    return Transforms(interpolation / scale, evaluation(3) * scale, evaluation(tile))
