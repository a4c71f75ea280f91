"""Follows an array through the operations that only move, pick or repeat its elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jaxkernels._src.graph.equations import kind, type_of

MOVES = frozenset(
    ("broadcast_in_dim", "reshape", "slice", "split", "squeeze", "tile", "transpose", "unstack")
)


class View(NamedTuple):
    """Which element of some row-major array each position holds, as NumPy's strides say it.

    Positions count in row-major order, so a view may stand for an array of any shape of its size.
    The stride of an axis is 0 if it repeats one element, or has only one.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "View":
        strides = (math.prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape))
        return cls(tuple(shape), tuple(strides))

    @classmethod
    def along(cls, axes: Sequence[tuple[int, int]], offset: int = 0) -> "View":
        """From the size and the stride of each axis."""
        return cls(tuple(n for n, _ in axes), tuple(s * (n > 1) for n, s in axes), offset)

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(self.shape, self.strides, strict=True))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def elements(self) -> int:
        """How many different ones it holds."""
        return math.prod(size for size, stride in self.axes if stride)

    @property
    def is_whole(self) -> bool:
        """Whether each position holds the element of its own number."""
        return self.merged == View.whole([self.size]).merged

    @property
    def order(self) -> list[int]:
        """The axes, from the one whose elements lie farthest apart. Those of stride 0 stay put."""
        long = [axis for axis, stride in enumerate(self.strides) if stride]
        moved = dict(zip(long, sorted(long, key=lambda axis: -self.strides[axis]), strict=True))
        return [moved.get(axis, axis) for axis in range(len(self.shape))]

    @property
    def merged(self) -> "View":
        """With as few axes as can say the same."""
        axes: list[tuple[int, int]] = []
        for size, stride in self.axes:
            if size != 1:
                joins = axes and axes[-1][1] == size * stride
                axes.append((size * axes.pop()[0] if joins else size, stride))
        return View.along(axes, self.offset)

    @property
    def inverse(self) -> "View | None":
        """The position of each element, if the view holds each of the first so many once."""
        if not self.transposed(self.order).is_whole:
            return None
        return View.whole(self.shape).transposed(self.order)

    def transposed(self, order: Sequence[int]) -> "View":
        """`order` may leave axes out, which are then read at 0."""
        return View.along([(self.shape[a], self.strides[a]) for a in order], self.offset)

    def then(self, other: "View") -> "View | None":
        """This view of the array that is the view `other`. `None` if no strides can say it.

        An axis that spans several of `other` is split, and none are joined.
        """
        inner = other.merged
        # Our strides count positions in `inner`, whose axis `k` has steps of `places[k]` positions.
        places = View.whole(inner.shape).strides
        # The furthest index that we reach along each axis. Past its end, the strides would change.
        reach = [self.offset // p % n for n, p in zip(inner.shape, places, strict=True)]
        offset = inner.offset + sum(i * s for i, s in zip(reach, inner.strides, strict=True))
        axes: list[tuple[int, int]] = []
        for size, stride in reversed(self.axes):
            while size > 1 and stride:
                k = next(k for k, place in enumerate(places) if place <= stride)
                step, rest = divmod(stride, places[k])
                count = min(size, -(-inner.shape[k] // step))
                reach[k] += (count - 1) * step
                if rest or size % count or reach[k] >= inner.shape[k]:
                    return None
                axes.append((count, step * inner.strides[k]))
                size, stride = size // count, stride * count
            axes += [(size, 0)] * (size != 1)
        return View.along(axes[::-1], offset)

    def split(self, *sizes: int) -> "list[View] | None":
        """A view for each axis of an array of these `sizes`. The first has the offset."""
        parts, left = [], self.merged.axes
        for size in reversed(sizes):
            axes: list[tuple[int, int]] = []
            while size > 1:
                own, stride = left.pop()
                count = min(own, size)
                if max(own, size) % count:
                    return None
                axes.insert(0, (count, stride))
                left += [(own // count, stride * count)] * (own > count)
                size //= count
            parts.append(View.along(axes))
        return [parts[-1]._replace(offset=self.offset), *reversed(parts[:-1])]

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """`None` if that would take a copy."""
        parts = self.split(*shape) if shape else []
        if parts is None or any(len(part.shape) > 1 for part in parts):
            return None
        return View(tuple(shape), tuple(sum(part.strides) for part in parts), self.offset)

    def at(self, position: Any) -> Any:
        """The element at a position, which may be a value in a kernel."""
        total = self.offset
        for i, (size, stride) in reversed(list(enumerate(self.axes))):
            if stride:
                total = (position % size if i else position) * stride + total
            position = position // size if i else position
        return total

    def of(self, array: Any) -> Any:
        """This view of a JAX array."""
        order = self.order
        back = np.argsort(order).tolist()
        if not self.offset and self.size == array.size and self.inverse:
            return lax.transpose(lax.reshape(array, self.transposed(order).shape), back)
        x = array.reshape(-1)[self.offset :]
        for size, stride in self.transposed(order).axes:
            if stride:
                x = x[..., : size * stride]
                if missing := size * stride - x.shape[-1]:
                    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)])
            x = x.reshape(*x.shape[:-1], size if stride else 1, -1)
        return jnp.broadcast_to(x[..., :1].reshape(x.shape[:-1]).transpose(back), self.shape)


def broadcast(shape: Sequence[int], to: Sequence[int]) -> View:
    """How an elementwise equation of shape `to` reads an operand."""
    return View(tuple(to), View.whole(shape).strides or (0,) * len(to))


def of_reduction(eqn: JaxprEqn) -> View:
    """For each element of the argument, the element of the result that it adds to."""
    shape, axes = type_of(eqn.invars[0]).shape, eqn.params["axes"]
    return broadcast([1 if axis in axes else size for axis, size in enumerate(shape)], shape)


def of_move(eqn: JaxprEqn, result: Any) -> View | None:
    """One of the results of `eqn` as a view of its argument, if it is one of `MOVES`."""
    name, params = kind(eqn), eqn.params
    if name not in MOVES:
        return None
    shape, whole = type_of(result).shape, View.whole(type_of(eqn.invars[0]).shape)
    if 0 in shape:
        return None
    if name == "transpose":
        return whole.transposed(params["permutation"])
    if name == "broadcast_in_dim":
        strides = dict(zip(params["broadcast_dimensions"], whole.strides, strict=True))
        return View(shape, tuple(strides.get(axis, 0) for axis in range(len(shape))))
    if name == "tile":
        copies = [(count, 0) for count in params["reps"]]
        return View.along([*itertools.chain(*zip(copies, whole.axes, strict=True))])
    if name == "slice":
        steps = np.multiply(whole.strides, params["strides"] or 1).astype(int).tolist()
        offset = int(np.dot(params["start_indices"], whole.strides))
        return View.along([*zip(shape, steps, strict=True)], offset)
    if name in ("split", "unstack"):
        axis, number = params["axis"], eqn.outvars.index(result)
        sizes = [int(size) for size in params.get("sizes", [1] * len(eqn.outvars))]
        part = [(sizes[number] if a == axis else n, s) for a, (n, s) in enumerate(whole.axes)]
        return View.along(part, sum(sizes[:number]) * whole.strides[axis])
    order = params["dimensions"] if name == "reshape" else None
    return whole.transposed(order) if order else View.whole(shape)


def undone(view: View, array: Any, shape: Sequence[int], layout: View | None = None) -> Any:
    """The array of `shape` of which `array`, or its view `layout`, is that permuting `view`."""
    inverse = view.inverse
    assert inverse is not None
    if (both := inverse.then(layout) if layout else inverse) and both.is_whole:
        return lax.reshape(array, shape)
    return lax.reshape(inverse.merged.of(layout.merged.of(array) if layout else array), shape)
