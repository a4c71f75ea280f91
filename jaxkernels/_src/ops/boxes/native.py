"""Greedy suppression, a task for each image.

The candidates are sorted, and each is compared with the boxes kept so far, a vector of them at a
time, until one suppresses it.
"""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from jaxkernels._src.native import kernel
from jaxkernels._src.native.control import Variable, loop, repeat_while, when
from jaxkernels._src.native.ir import F32
from jaxkernels._src.native.refs import Ref
from jaxkernels._src.native.values import Index, Value, constant, index, maximum, minimum

_NO_CANDIDATE = int(np.iinfo(np.int32).max)
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
# Vectors of kept boxes between two branches.
_VECTORS = 2


def _sorted_candidates(keys: Ref) -> tuple[Ref, Value]:
    """The candidates' indices by rising key, and their number. A radix sort, which is stable."""
    order, spare = (kernel.private(keys.size, dtype=np.int32) for _ in range(2))
    places = kernel.private(_DIGITS, dtype=np.int32)
    found = Variable(0)
    for i in loop(keys.size):
        with when(keys[i].load() < _NO_CANDIDATE):
            order[found.value].store(i)
            found.value += 1
    count = found.value

    def place_of(box: Value, shift: int) -> Ref:
        return places[((keys[box].load() + 2**31) >> shift) & (_DIGITS - 1)]

    for shift in range(0, 32, _DIGIT_BITS):
        for digit in loop(_DIGITS):
            places[digit].store(0)
        for i in loop(count):
            place_of(order[i].load(), shift).add(index(1))
        total = Variable(0)
        for digit in loop(_DIGITS):
            members = places[digit].load()
            places[digit].store(total.value)
            total.value += members
        for i in loop(count):
            box = order[i].load()
            place = place_of(box, shift)
            spare[place.load()].store(box)
            place.add(index(1))
        order, spare = spare, order
    return order, count


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """The IoU of boxes that are x1, y1, x2, y2 and the area."""
    width, height = (
        maximum(minimum(a[axis + 2], b[axis + 2]) - maximum(a[axis], b[axis]), 0.0)
        for axis in range(2)
    )
    intersection = width * height
    return intersection / (a[4] + b[4] - intersection)


class _Kept:
    """The boxes kept so far, one array for each coordinate."""

    def __init__(self, most: int) -> None:
        self.lanes = kernel.target().lanes
        self.step = _VECTORS * self.lanes
        capacity = most + -most % self.step
        self.fields = [kernel.private(capacity) for _ in range(5)]
        self.classes = kernel.private(capacity, dtype=np.int32)
        self.count = Variable(0)
        # An empty place overlaps by NaN, which is above no threshold.
        for start in loop(0, capacity, self.lanes):
            for field in self.fields:
                field[start].store(constant(F32, np.nan, self.lanes))

    def append(self, box: Sequence[Value], label: Value | None) -> None:
        for field, value in zip(self.fields, box, strict=True):
            field[self.count.value].store(value)
        if label is not None:
            self.classes[self.count.value].store(label)
        self.count.value += 1

    def suppresses(self, box: Sequence[Value], label: Value | None, threshold: Value) -> Value:
        def clashes(start: Index) -> Value:
            clash = _overlap([f[start].load(self.lanes) for f in self.fields], box) > threshold
            if label is None:
                return clash
            return clash & self.classes[start].load(self.lanes).equals(label)

        start, found = Variable(0), Variable(index(0) > 0)
        for _ in repeat_while(lambda: (start.value < self.count.value) & ~found.value):
            vectors = (clashes(start.value + i * self.lanes) for i in range(_VECTORS))
            found.value = functools.reduce(operator.or_, vectors).any()
            start.value += self.step
        return found.value


def _suppress_image(
    indices: Ref, boxes: Ref, keys: Ref, threshold: Value, classes: Ref | None
) -> None:
    order, candidates = _sorted_candidates(keys)
    kept, rank = _Kept(min(indices.size, keys.size)), Variable(0)
    for _ in repeat_while(lambda: (rank.value < candidates) & (kept.count.value < indices.size)):
        candidate = order[rank.value].load()
        x1, y1, x2, y2 = (boxes[candidate, i].load() for i in range(4))
        box = x1, y1, x2, y2, (x2 - x1) * (y2 - y1)
        label = None if classes is None else classes[candidate].load()
        with when(~kept.suppresses(box, label, threshold)):
            indices[kept.count.value].store(candidate)
            kept.append(box, label)
        rank.value += 1
    for unused in loop(kept.count.value, indices.size):
        indices[unused].store(-1)


def forward(spec: None, boxes: Ref, keys: Ref, threshold: Ref, *others: Ref) -> None:
    """`others` are the classes, if there are any, and the result."""
    *classes, indices = others
    for n in kernel.parallel(boxes.shape[0]):
        labels = classes[0][n] if classes else None
        _suppress_image(indices[n], boxes[n], keys[n], threshold.load(), labels)
