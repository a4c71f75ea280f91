"""Winograd's minimal filtering along one axis, by the Toom-Cook construction.

`outputs = A @ ((G @ weights) * (B @ inputs))`, where `B` has a row for each point.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt
from numpy.polynomial import polynomial

from jaxkernels._src.native.values import Value, fma

Matrix: TypeAlias = npt.NDArray[np.float64]

# For each number of points, all but the one at infinity. Their products are exact in float32, and
# they lie closer together than the usual 1 and 2, which loses a third as much to rounding.
_POINTS = {4: (0, 1, -1), 5: (0, 0.75, -0.75, 1.5), 6: (0, 0.625, -0.625, 1.5, -1.5)}


@dataclasses.dataclass(frozen=True, eq=False)
class Transform:
    input: Matrix  # B
    weight: Matrix  # G
    output: Matrix  # A

    @property
    def noise(self) -> Matrix:
        """For each input, the most that its square adds to the variance of an output's error."""
        gains: Matrix = ((self.output**2 * (self.weight**2).sum(1)) @ self.input**2).max(0)
        return gains


def tile_sizes(taps: int) -> list[int]:
    """The numbers of outputs that a tile can have."""
    return [n + 1 - taps for n in _POINTS if n > taps]


@functools.cache
def transform(outputs: int, taps: int) -> Transform:
    points = np.array(_POINTS[outputs + taps - 1], float)
    others = [np.delete(points, i) for i in range(len(points))]
    rows = [np.append(polynomial.polyfromroots(roots), 0) for roots in others]
    scales = [np.prod(point - roots) for point, roots in zip(points, others, strict=True)]

    def evaluation(terms: int) -> Matrix:
        return np.vstack([polynomial.polyvander(points, terms - 1), np.eye(terms)[-1]])

    return Transform(
        np.array([*rows, polynomial.polyfromroots(points)]),
        evaluation(taps) / np.array([*scales, 1])[:, None],
        evaluation(outputs).T,
    )


def _dot(factors: Matrix, vectors: Sequence[Value]) -> Value:
    terms = [(float(f), v) for f, v in zip(factors, vectors, strict=True) if f]
    (factor, total), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, vector in others:
        total = total + vector if factor == 1 else fma(vector, factor, total)
    return total


def _mirrored(matrix: Matrix) -> list[int]:
    """The rows that differ from the next only in the sign of every other entry."""
    signs = (-1) ** np.arange(matrix.shape[1])
    return [
        i
        for i in range(len(matrix) - 1)
        if np.count_nonzero(matrix[i]) > 1 and np.array_equal(matrix[i] * signs, matrix[i + 1])
    ]


def apply(matrix: Matrix, vectors: Sequence[Value]) -> list[Value]:
    """`matrix @ vectors`. Points of opposite sign share their even and odd terms."""
    matrix, vectors = matrix.copy(), list(vectors)
    pairs = _mirrored(matrix)
    for j in [] if pairs else _mirrored(matrix.T):
        vectors[j : j + 2] = vectors[j] + vectors[j + 1], vectors[j] - vectors[j + 1]
        matrix[1::2, j], matrix[::2, j + 1], matrix[1::2, j + 1] = 0, 0, matrix[1::2, j].copy()
    results = {}
    for i in pairs:
        odd = matrix[i, 1::2]
        scale = float(odd[np.flatnonzero(odd)[-1]])
        even_part, odd_part = _dot(matrix[i, ::2], vectors[::2]), _dot(odd / scale, vectors[1::2])
        results[i], results[i + 1] = (fma(odd_part, s, even_part) for s in (scale, -scale))
    return [results[i] if i in results else _dot(row, vectors) for i, row in enumerate(matrix)]


def apply_both(
    down: Matrix, across: Matrix, square: Sequence[Sequence[Value]]
) -> list[list[Value]]:
    """`down @ square @ across.T`."""
    columns = [apply(down, column) for column in zip(*square, strict=True)]
    return [apply(across, row) for row in zip(*columns, strict=True)]
