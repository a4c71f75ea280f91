"""Gives each layer the elementwise equations that follow it, to run on its sums in registers."""

import dataclasses
import functools
import heapq
import math
from collections.abc import Sequence, Set
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import expression, layer, reading
from jaxkernels._src.expr.expression import Step
from jaxkernels._src.expr.layer import Layer
from jaxkernels._src.expr.reading import Argument, Reader
from jaxkernels._src.graph import building, editing, flattening, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive

_MAX_STEPS = 128
# With more, a chain of derivatives would have XLA write tensors that it would otherwise never form.
_MAX_TENSORS = 2
# A kernel for so few channels may not run its vectors along them.
_FEW_CHANNELS = 8

# Equations sort by position. Each starts at `(number,)`, and one that is moved to follow `(7,)`
# gets a position such as `(7, -1)`, which sorts ahead of `(8,)`.
_Position = tuple[int, ...]


class _Order:
    """When each equation runs, as chains take equations and move them to their kernels."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.positions: dict[int, _Position] = {id(e): (i,) for i, e in enumerate(graph.eqns)}
        self.taken: set[int] = set()
        # The variables that the chains compute.
        self.computed: list[Var] = []
        self.fused: set[Var] = set()

    def defined_at(self, atom: Atom) -> _Position:
        eqn = self.graph.producer(atom)
        return self.positions[id(eqn)] if eqn else (-1,)

    def reads_memory(self, eqn: JaxprEqn) -> bool:
        return flattening.reads_memory(eqn) or not self.fused.isdisjoint(eqn.outvars)


class _Chain:
    """The equations that can be computed from a kernel's sums, one element at a time."""

    def __init__(self, order: _Order, anchor: JaxprEqn, own: Layer) -> None:
        (sums,), shape, axis = anchor.outvars, own.core.shape, own.core.channel_axis
        self._order, self._graph, self._anchor, self._layer = order, order.graph, anchor, own
        self._reader = Reader(self._graph, math.prod(shape) // shape[axis], shape[axis])
        self._is_channels_last = axis == len(shape) - 1
        # From the positions, which run along the channels, to the elements of the kernel's results.
        others = [other for other in range(len(shape)) if other != axis]
        self._layout = View.whole(shape).transposed([*others, axis])
        self._reader.add(Step("sums", reading.dtype_of(sums)), sums, self._layout)
        # Each variable's step, and the element of it that each position holds.
        self._values: dict[Var, tuple[int, View]] = {sums: (0, self._layout)}
        self._members: dict[int, JaxprEqn] = {}
        self._latest = order.positions[id(anchor)]
        self._grow(sums)

    def _grow(self, sums: Var) -> None:
        """Takes users in program order. Whatever depends on one that is refused comes after it."""
        order, limit = self._order, None
        waiting: list[tuple[_Position, int]] = []
        seen: dict[int, JaxprEqn] = {}

        def visit(variable: Var) -> None:
            for eqn in self._graph.users(variable):
                if id(eqn) not in seen:
                    seen[id(eqn)] = eqn
                    heapq.heappush(waiting, (order.positions[id(eqn)], id(eqn)))

        visit(sums)
        while waiting:
            position, key = heapq.heappop(waiting)
            inputs = editing.variables(seen[key].invars)
            others = [order.defined_at(v) for v in inputs if v not in self._values]
            is_ready = limit is None or all(place < limit for place in others)
            if is_ready and key not in order.taken and self._take(seen[key], inputs):
                self._members[key] = seen[key]
                self._latest = max([self._latest, *others])
                visit(seen[key].outvars[0])
            elif limit is None:
                limit = position

    def _take(self, eqn: JaxprEqn, inputs: Sequence[Var]) -> bool:
        first = next(v for v in inputs if v in self._values)
        (step, view), results = self._values[first], eqn.outvars
        if len(results) != 1 or size_of(result := results[0]) != view.size:
            return False
        if move := views.of_move(eqn, result):
            if moved := move.inverse and view.then(move.inverse):
                self._values[result] = step, moved
            return bool(moved)
        if not reading.is_elementwise(eqn) or len(self._reader.steps) >= _MAX_STEPS:
            return False
        reader = self._reader.branch()
        step = reader.read(result, view, lambda variable: variable is result)
        new = reader.arguments[len(self._reader.arguments) :]
        tensors = sum(argument.size >= view.size for argument in reader.arguments)
        is_computed = step in reader.variables
        if not is_computed or tensors > _MAX_TENSORS or not all(map(self._can_read, new)):
            return False
        self._reader, self._values[result] = reader, (step, view)
        return True

    def _can_read(self, argument: Argument) -> bool:
        reader, operand = self._reader, argument.operand
        is_own = isinstance(argument.atom, Var) and argument.atom in self._values
        if is_own or reader.wastes_memory(argument):
            return False
        is_tensor = operand.is_all_of(argument.size, reader.rows * reader.columns)
        is_regular = is_tensor or reader.columns > _FEW_CHANNELS
        return operand.is_same_for_all_rows or (self._is_channels_last and is_regular)

    def _stored_steps(self, pinned: Set[Var]) -> list[int]:
        """The steps that are needed in memory, and one from which all others can be computed.

        So a forward pass stores its result and one residual, however many JAX has asked for.
        """
        graph, steps = self._graph, self._reader.steps
        needed, stored = set(), set()
        for variable, (step, _) in self._values.items():
            users = [eqn for eqn in graph.users(variable) if id(eqn) not in self._members]
            if users or variable in graph.results:
                needed.add(step)
            if variable in pinned or any(map(self._order.reads_memory, users)):
                stored.add(step)
        if not stored:
            results = editing.variables(graph.jaxpr.outvars)
            stored.update([self._values[v][0] for v in results if v in self._values][:1])
        # Whatever reads the step can compute a mask as it goes, so that the mask is never stored.
        masked: list[bool] = []
        for own in steps:
            is_mask = own.operation == "operand" and own.dtype == "bool"
            masked.append(is_mask or any(masked[i] for i in own.inputs))
        best_first = sorted(self._reader.variables, key=lambda step: (masked[step], -step))
        options = [stored, *(stored | {step} for step in best_first)]
        suffices = (o for o in options if 0 not in expression.needed(steps, needed, o))
        return sorted(next(suffices)) or [0]

    def fuse(self, pinned: Set[Var]) -> Replacement:
        """Claims the chain, and moves it and its kernel to where all their operands exist."""
        order, stored = self._order, self._stored_steps(pinned)
        # Ahead of any chain that was moved to the same place before, which may read this one.
        position = (*self._latest, -1 - len(order.taken))
        for key in (id(self._anchor), *self._members):
            order.positions[key] = position
            order.taken.add(key)
        epilogue, arguments, computed = self._reader.finish(stored)
        order.computed += computed
        order.fused.update(computed)
        order.taken.update(id(self._graph.producer(variable)) for variable in computed)
        results = [self._reader.variables[step] for step in stored]
        layouts = [(self._values[v][1], type_of(v).shape) for v in results]
        whole = dataclasses.replace(self._layer, epilogue=epilogue)
        run = functools.partial(_run, whole, arguments, self._layout, layouts)
        return Replacement(run, [*self._anchor.invars, *(a.atom for a in arguments)], results)


def _run(
    whole: Layer, arguments: Sequence[Argument], layout: View, results: Any, *arrays: jax.Array
) -> list[jax.Array]:
    count = len(arrays) - len(arguments)
    operands = map(Argument.prepared, arguments, arrays[count:])
    stored = primitive.run(whole, *arrays[:count], *operands)
    return [
        views.undone(view, array, shape, layout)
        for array, (view, shape) in zip(stored, results, strict=True)
    ]


def fused(jaxpr: Jaxpr, pinned: Set[Var]) -> tuple[Jaxpr, list[Var]]:
    """A flat `jaxpr` with epilogues, and what they compute. Of that, they store what is `pinned`.

    Any other value that is needed and not stored keeps its equation, and is computed again.
    """
    order = _Order(Graph(jaxpr))
    # Where two layers meet in a residual sum, the later one takes it.
    changes = [
        (eqn, _Chain(order, eqn, own).fuse(pinned))
        for eqn in reversed(jaxpr.eqns)
        if (own := layer.of(eqn))
    ]
    return building.replaced(order.graph, changes), order.computed
