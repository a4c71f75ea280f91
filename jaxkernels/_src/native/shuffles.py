"""Moves the lanes of vectors: joins, transposes, and sums and maxima across them."""

import operator
from collections.abc import Callable, Sequence

from jaxkernels._src.native.values import Value, constant, maximum, shuffle, zeros


def largest(vector: Value) -> Value:
    """The greatest of the lanes. A NaN among them may be lost."""
    while vector.width > 1:
        half = (vector.width + 1) // 2
        vector = maximum(vector[:half], vector[-half:])
    return vector


def concatenate(parts: Sequence[Value]) -> Value:
    if len(parts) == 1:
        return parts[0]
    half = (len(parts) + 1) // 2
    a, b = concatenate(parts[:half]), concatenate(parts[half:])
    width = max(a.width, b.width)
    lanes = [*range(a.width), *range(width, width + b.width)]
    return shuffle(a.padded(width), b.padded(width), lanes)


def interleave(parts: Sequence[Value]) -> Value:
    """The first lane of each of `parts`, then the second of each, and so on."""
    width = parts[0].width
    return concatenate(parts)[
        [i * width + lane for lane in range(width) for i in range(len(parts))]
    ]


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def totals(
    vectors: Sequence[Value],
    join: Callable[[Value, Value], Value] = operator.add,
    neutral: float = 0.0,
) -> Value:
    """A vector that holds the sum of each of `vectors`. They share the shuffles."""
    width, count = _power_of_two(vectors[0].width), len(vectors)
    parts = [vector.padded(width, neutral) for vector in vectors]
    parts += [zeros(width)] * (_power_of_two(count) - count)
    # Each round adds neighbouring lanes, and so halves the lanes that a sum is spread over.
    for _ in range(width.bit_length() - 1):
        if len(parts) == 1:
            parts = [join(parts[0][::2], parts[0][1::2])]
        else:
            even, odd = range(0, 2 * width, 2), range(1, 2 * width, 2)
            pairs = zip(parts[::2], parts[1::2], strict=True)
            parts = [join(shuffle(a, b, even), shuffle(a, b, odd)) for a, b in pairs]
    return concatenate(parts)[:count]


def run_totals(vectors: Sequence[Value], length: int) -> Value:
    """For each run of `length` lanes, its sum in each of `vectors`, which are `length` or fewer.

    `length` is a power of two. No shuffle but the last moves a lane out of its run.
    """
    width, count = vectors[0].width, len(vectors)
    parts = [*vectors, *[zeros(width)] * (length - count)]
    # Each round merges pairs of vectors, and one more bit of a lane's number says whose it is.
    for step in (1 << bit for bit in range(length.bit_length() - 1)):
        kept = [lane + width if lane & step else lane for lane in range(width)]
        moved = [lane + step - 2 * (i & step) for i, lane in enumerate(kept)]
        pairs = zip(parts[::2], parts[1::2], strict=True)
        parts = [shuffle(a, b, kept) + shuffle(a, b, moved) for a, b in pairs]
    return parts[0][[first + i for first in range(0, width, length) for i in range(count)]]


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a matrix whose rows are vectors."""
    size = _power_of_two(max(len(rows), rows[0].width))
    square = [row.padded(size) for row in rows]
    square += [constant(rows[0].element, 0, size)] * (size - len(rows))
    return [column[: len(rows)] for column in transpose_runs(square)[: rows[0].width]]


def transpose_runs(rows: Sequence[Value]) -> list[Value]:
    """Transposes each of the squares that lie side by side in `rows`, a power of two of vectors."""
    rows, width = list(rows), rows[0].width
    for step in (1 << bit for bit in range(len(rows).bit_length() - 1)):
        low = [width + lane - step if lane & step else lane for lane in range(width)]
        high = [lane + step for lane in low]
        for i in (i for i in range(len(rows)) if not i & step):
            a, b = rows[i], rows[i + step]
            rows[i], rows[i + step] = shuffle(a, b, low), shuffle(a, b, high)
    return rows
