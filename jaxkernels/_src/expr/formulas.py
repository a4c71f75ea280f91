"""Reads the elementwise equations behind some variables as one `Sweep`."""

import math
from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import reading
from jaxkernels._src.expr.program import Step
from jaxkernels._src.expr.sweep import Kept, Result, Sweep
from jaxkernels._src.graph import views
from jaxkernels._src.graph.editing import Atom, type_of
from jaxkernels._src.graph.views import View

# With fewer channels, vectors along them would be mostly empty.
_LEAST_CHANNELS = 8


class Target(NamedTuple):
    """A variable to compute: the sum of `summand` over some axes, or `summand` itself."""

    variable: Any
    summand: Atom
    axes: tuple[int, ...] = ()


class Layouts:
    """How variables lie in memory. A sweep stores its results with their axes in its own order."""

    def __init__(self, producers: Mapping[Var, JaxprEqn]) -> None:
        self.producers = producers
        self.stored: dict[Var, View] = {}

    def source(self, atom: Atom, shape: Sequence[int]) -> tuple[Atom, View]:
        """The array that an operand reads, and where in it each element of `shape` lies."""
        source, view = views.source(atom, self.producers, self.stored)
        return source, View(tuple(shape), view.strides or (0,) * len(shape))


class Formula:
    """The steps that compute `targets`. Variables outside `inlined` are its operands."""

    def __init__(self, layouts: Layouts, inlined: Set[Var], targets: Sequence[Target]) -> None:
        self._layouts, self._inlined, self.targets = layouts, inlined, targets
        self.shape: tuple[int, ...] = type_of(targets[0].summand).shape
        self.operands: list[tuple[Atom, View]] = []
        self._steps: list[Step] = []
        self._known: dict[Any, int] = {}
        self._results = [self._read(target.summand) for target in targets]

    def _add(self, step: Step) -> int:
        if step not in self._known:
            self._known[step] = len(self._steps)
            self._steps.append(step)
        return self._known[step]

    def _read(self, atom: Atom) -> int:
        producers, dtype = self._layouts.producers, str(type_of(atom).dtype)
        if isinstance(atom, Var) and atom in self._inlined and type_of(atom).shape == self.shape:
            if atom not in self._known:
                eqn = producers[atom]
                self._known[atom] = self._add(reading.step(eqn, [*map(self._read, eqn.invars)]))
            return self._known[atom]
        source, view = self._layouts.source(atom, self.shape)
        if (number := reading.constant(source, producers)) is not None:
            return self._add(Step("constant", dtype, (), number.hex()))
        key = id(source), view
        if key not in self._known:
            self._known[key] = self._add(Step("operand", dtype, (), len(self.operands)))
            self.operands.append((source, view))
        return self._known[key]

    @property
    def order(self) -> list[int] | None:
        """The order in memory of the first operand that is a whole tensor."""
        whole = (v for a, v in self.operands if type_of(a).size == math.prod(self.shape))
        return next((view.order for view in whole), None)

    def view(self, target: Target, order: Sequence[int]) -> View:
        """Where each element goes in the result for `target`, whose axes lie in `order`."""
        kept = [1 if axis in target.axes else self.shape[axis] for axis in order]
        strides = dict(zip(order, View.whole(kept).strides, strict=True))
        return View(self.shape, tuple(strides[axis] for axis in range(len(order))))

    def sweep(self, order: Sequence[int]) -> Sweep | None:
        """`None` unless the axes, taken in `order`, merge into images, pixels and channels."""
        arrays = [v for _, v in self.operands] + [self.view(t, order) for t in self.targets]
        *outer, last = [
            (self.shape[axis], [view.strides[axis] for view in arrays])
            for axis in order
            if self.shape[axis] > 1
        ]
        merged: list[tuple[int, list[int]]] = []
        for size, strides in outer:
            if merged and merged[-1][1] == [stride * size for stride in strides]:
                size *= merged.pop()[0]
            merged.append((size, strides))
        if len(merged) > 2 or not merged or last[0] < _LEAST_CHANNELS or max(last[1]) > 1:
            return None
        axes = [(1, [0] * len(arrays))] * (2 - len(merged)) + [*merged, last]
        (images, pixels, channels), columns = zip(*axes, strict=True)
        strides_of, count = list(zip(*columns, strict=True)), len(self.operands)
        outputs = []
        for step, (per_image, per_pixel, per_channel) in zip(
            self._results, strides_of[count:], strict=True
        ):
            has = bool(per_image or (images == 1 and per_pixel)), bool(per_pixel), bool(per_channel)
            if has not in [kept.value for kept in Kept]:
                return None
            outputs.append(Result(step, Kept(has)))
        return Sweep(
            (images, pixels, channels),
            tuple(self._steps),
            tuple(strides_of[:count]),
            tuple(outputs),
        )
