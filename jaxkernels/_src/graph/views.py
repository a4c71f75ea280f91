"""Follows an array through the operations that only move or repeat its elements."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.graph.editing import Atom, type_of

MOVES = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})


class View(NamedTuple):
    """Which element of some row-major array each position holds, as NumPy's strides say it.

    The stride of an axis is 0 if it repeats one element, or has only one.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "View":
        strides = (math.prod(shape[i + 1 :]) * (size > 1) for i, size in enumerate(shape))
        return cls(tuple(shape), tuple(strides))

    @property
    def order(self) -> list[int]:
        """The axes, from the one whose elements lie farthest apart. Those of size 1 stay put."""
        long = [axis for axis, size in enumerate(self.shape) if size > 1]
        moved = dict(zip(long, sorted(long, key=lambda axis: -self.strides[axis]), strict=True))
        return [moved.get(axis, axis) for axis in range(len(self.shape))]

    def of(self, array: Any) -> Any:
        """This view of a row-major `array`, none of whose elements it repeats."""
        order = self.order
        return array.reshape(self.transposed(order).shape).transpose(np.argsort(order).tolist())

    def transposed(self, order: Sequence[int]) -> "View":
        return View(*(tuple(field[axis] for axis in order) for field in self))

    def reshaped(self, shape: Sequence[int]) -> "View | None":
        """`None` if that would take a copy."""
        # Runs of axes that step through the array as one, from the last.
        runs: list[tuple[int, int]] = []
        for size, stride in reversed([axis for axis in zip(*self, strict=True) if axis[0] > 1]):
            if runs and stride == runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * size, runs[-1][1]
            else:
                runs.append((size, stride))
        strides: list[int] = []
        for size in reversed(shape):
            if size > 1 and (not runs or runs[0][0] % size):
                return None
            strides.insert(0, runs[0][1] if size > 1 else 0)
            if size > 1:
                left, stride = runs.pop(0)
                runs[:0] = [(left // size, stride * size)] if left > size else []
        return View(tuple(shape), tuple(strides))

    def through(self, eqn: JaxprEqn) -> "View | None":
        """The view that `eqn` makes of this one, if it is one of `MOVES` and needs no copy."""
        name, params, shape = eqn.primitive.name, eqn.params, type_of(eqn.outvars[0]).shape
        if name == "transpose":
            return self.transposed(params["permutation"])
        if name == "broadcast_in_dim":
            strides = dict(zip(params["broadcast_dimensions"], self.strides, strict=True))
            return View(shape, tuple(strides.get(axis, 0) for axis in range(len(shape))))
        if name not in MOVES:
            return None
        return (
            self.transposed(order)
            if (order := params.get("dimensions")) and name == "reshape"
            else self
        ).reshaped(shape)


def source(
    atom: Atom, producers: Mapping[Var, JaxprEqn], layouts: Mapping[Var, View] | None = None
) -> tuple[Atom, View]:
    """The earliest array of which `atom` is a view, and that view.

    It is a view of that array's memory if `layouts` has the array, and else of its row-major order.
    """
    moves, layouts = [], layouts or {}
    while isinstance(atom, Var) and atom in producers and atom not in layouts:
        if producers[atom].primitive.name not in MOVES:
            break
        moves.append(producers[atom])
        atom = moves[-1].invars[0]
    view = (layouts.get(atom) if isinstance(atom, Var) else None) or View.whole(type_of(atom).shape)
    for eqn in reversed(moves):
        if moved := view.through(eqn):
            view = moved
        else:
            atom = eqn.outvars[0]
            view = View.whole(type_of(atom).shape)
    return atom, view


def permuted_source(atom: Atom, producers: Mapping[Var, JaxprEqn]) -> tuple[Atom, View]:
    """As `source`, of a view that repeats no element."""
    found, view = source(atom, producers)
    is_whole = type_of(found).size == type_of(atom).size
    return (found, view) if is_whole else (atom, View.whole(type_of(atom).shape))
