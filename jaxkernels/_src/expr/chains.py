"""Reads a kernel's epilogue from the elementwise equations that follow it.

It knows no idioms. Shapes and strides alone say whether an operand is a scalar, a vector along the
channels or a whole tensor, through any reshapes, transposes and broadcasts.
"""

import dataclasses
import heapq
import itertools
import math
from typing import Any, NamedTuple, TypeGuard, cast

from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import reading
from jaxkernels._src.expr.program import Operand, Program, Step
from jaxkernels._src.graph import editing, views
from jaxkernels._src.graph.editing import Atom, type_of
from jaxkernels._src.graph.views import View

_MAX_STEPS = 96
# With more, a chain of derivatives would have XLA write tensors that it would otherwise never form.
_MAX_TENSORS = 2

# Equations sort by position, then by number. Each starts at `(number,)`, and one that is moved to
# follow `(7,)` gets a position such as `(7, -1)`, which sorts ahead of `(8,)`.
Position = tuple[int, ...]


class Graph:
    """A flat jaxpr, whose equations are known by their numbers and may be moved."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.eqns, self.producers = jaxpr.eqns, editing.producers(jaxpr)
        self.positions: list[Position] = [(number,) for number in range(len(self.eqns))]
        self.results = {v: i for i, v in enumerate(editing.variables(jaxpr.outvars))}
        self.taken: set[int] = set()
        # Those of the taken equations that an epilogue does compute. XLA keeps the others.
        self.fused: set[int] = set()
        self.users: dict[Var, list[int]] = {}
        self._numbers = {v: number for number, eqn in enumerate(self.eqns) for v in eqn.outvars}
        for number, eqn in enumerate(self.eqns):
            for variable in editing.variables(eqn.invars):
                self.users.setdefault(variable, []).append(number)

    def defined_at(self, atom: Atom) -> Position:
        number = self._numbers.get(atom) if isinstance(atom, Var) else None
        return (-1,) if number is None else self.positions[number]

    def reads_memory(self, number: int) -> bool:
        """Whether an equation needs its arguments stored. XLA can fuse those of the others."""
        eqn = self.eqns[number]
        name = eqn.primitive.name
        is_reduction = name.startswith("reduce_") and "window" not in name
        is_fusable = reading.is_elementwise(eqn) or is_reduction or name in views.MOVES
        return number in self.fused or not is_fusable


class Argument(NamedTuple):
    """An operand of the epilogue, and the order in which the kernel needs its axes."""

    kind: Operand
    atom: Any
    order: tuple[int, ...] | None = None


@dataclasses.dataclass(frozen=True)
class Fusion:
    program: Program
    arguments: list[Argument]
    # For each of the program's results: the variable that it defines, as a view of it.
    results: list[tuple[Var, View]]


class Chain:
    """The equations that can be computed from a kernel's sums, one element at a time."""

    def __init__(self, graph: Graph, anchor: int, channel_axis: int) -> None:
        (sums,) = graph.eqns[anchor].outvars
        whole = View.whole(type_of(sums).shape)
        self._graph, self._anchor = graph, anchor
        self._channels, self._channel_stride = (field[channel_axis] for field in whole)
        self._steps = [Step("sums", str(type_of(sums).dtype))]
        self._arguments: list[Argument] = []
        # Each variable's step and view, and each step's first variable.
        self._values: dict[Var, tuple[int, View]] = {sums: (0, whole)}
        self._variables = {0: sums}
        self._members: list[int] = []
        self._latest = graph.positions[anchor]
        self._grow(sums)

    def _grow(self, sums: Var) -> None:
        """Takes users in program order. Whatever depends on one that is refused comes after it."""
        graph, limit = self._graph, None
        waiting: list[tuple[Position, int]] = []
        seen: set[int] = set()

        def visit(variable: Var) -> None:
            for number in set(graph.users.get(variable, ())) - seen:
                seen.add(number)
                heapq.heappush(waiting, (graph.positions[number], number))

        visit(sums)
        while waiting:
            position, number = heapq.heappop(waiting)
            eqn = graph.eqns[number]
            others = [graph.defined_at(a) for a in eqn.invars if not self._has(a)]
            is_ready = limit is None or all(place < limit for place in others)
            if is_ready and number not in graph.taken and self._take(eqn):
                self._members.append(number)
                self._latest = max([self._latest, *others])
                visit(eqn.outvars[0])
            elif limit is None:
                limit = position

    def _has(self, atom: Atom) -> TypeGuard[Var]:
        return isinstance(atom, Var) and atom in self._values

    def _take(self, eqn: JaxprEqn) -> bool:
        name = eqn.primitive.name
        if eqn.primitive.multiple_results or len(self._steps) >= _MAX_STEPS:
            return False
        (result,), own = eqn.outvars, [self._values[a] for a in eqn.invars if self._has(a)]
        step, view = own[0]
        if name in views.MOVES:
            moved = view.through(eqn) if type_of(result).size == math.prod(view.shape) else None
            if moved:
                self._values[result] = step, moved
            return bool(moved)
        is_aligned = type_of(result).shape == view.shape and all(other == view for _, other in own)
        if not (is_aligned and reading.is_elementwise(eqn)):
            return False
        others = {i: self._read(a, view) for i, a in enumerate(eqn.invars) if not self._has(a)}
        arguments = [*self._arguments, *others.values()]
        tensors = sum(isinstance(a, Argument) and a.kind is Operand.TENSOR for a in arguments)
        if any(other is None for other in others.values()) or tensors > _MAX_TENSORS:
            return False
        inputs = [
            self._add_input(others[i], atom) if i in others else self._values[cast(Var, atom)][0]
            for i, atom in enumerate(eqn.invars)
        ]
        self._values[result] = len(self._steps), view
        self._variables[len(self._steps)] = result
        self._steps.append(reading.step(eqn, inputs))
        return True

    def _read(self, atom: Atom, like: View) -> Argument | float | None:
        """`atom` as an operand of sums that are arranged as `like`, or its value if it is known."""
        producers = self._graph.producers
        source, view = views.source(atom, producers)
        if (size := type_of(source).size) == 1:
            number = reading.constant(source, producers)
            return Argument(Operand.SCALAR, source) if number is None else number
        step, end = self._channel_stride, self._channel_stride * self._channels
        along_channels = tuple(
            stride // step if 0 < step <= stride and stride * extent <= end else 0
            for extent, stride in zip(*like, strict=True)
        )
        if size == self._channels and view.strides == along_channels:
            return Argument(Operand.CHANNELS, source)
        if view.strides == like.strides:
            return Argument(Operand.TENSOR, source)
        is_whole = size == math.prod(like.shape)
        return Argument(Operand.TENSOR, atom, tuple(like.order)) if is_whole else None

    def _add_input(self, found: Any, atom: Atom) -> int:
        dtype = str(type_of(atom).dtype)
        if isinstance(found, Argument):
            self._steps.append(Step("operand", dtype, (), len(self._arguments)))
            self._arguments.append(found)
        else:
            self._steps.append(Step("constant", dtype, (), found.hex()))
        return len(self._steps) - 1

    def _stored_steps(self) -> list[int]:
        """The steps that other kernels read, and one from which XLA can compute any that it needs.

        So a forward pass stores its result and one residual, however many JAX has asked for.
        """
        graph, members = self._graph, set(self._members)
        needed, stored, returned = set(), set(), {}
        for variable, (step, _) in self._values.items():
            users = [number for number in graph.users.get(variable, ()) if number not in members]
            if variable in graph.results:
                returned[graph.results[variable]] = step
            if users or variable in graph.results:
                needed.add(step)
            if any(map(graph.reads_memory, users)):
                stored.add(step)
        if returned and not stored:
            stored.add(returned[min(returned)])

        def suffices(candidates: set[int]) -> bool:
            known: list[bool] = []
            for i, step in enumerate(self._steps):
                known.append(i in candidates or (i > 0 and all(known[j] for j in step.inputs)))
            return all(known[step] for step in needed)

        # Whatever reads the step can compute a mask as it goes, so that the mask is never stored.
        masked: list[bool] = []
        for own in self._steps:
            is_mask = own.operation == "operand" and own.dtype == "bool"
            masked.append(is_mask or any(masked[i] for i in own.inputs))
        best_first = sorted(self._variables, key=lambda step: (masked[step], -step))
        options = [stored, *(stored | {step} for step in best_first)]
        return sorted(next(option for option in options if suffices(option))) or [0]

    def fuse(self) -> Fusion:
        """Claims the chain, and moves it and its kernel to where all their operands exist."""
        graph, stored = self._graph, self._stored_steps()
        # Ahead of any chain that was moved to the same place before, which may read this one.
        position = (*self._latest, -1 - len(graph.taken))
        for number in (self._anchor, *self._members):
            graph.positions[number] = position
            graph.taken.add(number)

        live = set(stored)
        for i in reversed(range(len(self._steps))):
            live.update(self._steps[i].inputs if i in live else ())
        computed = {self._variables[step] for step in live if step in self._variables}
        graph.fused.update(n for n in self._members if graph.eqns[n].outvars[0] in computed)
        numbers = dict(zip(sorted(live), itertools.count()))
        steps, arguments = [], list[Argument]()
        for step in (self._steps[i] for i in numbers):
            if step.operation == "operand":
                arguments.append(self._arguments[int(step.detail or 0)])
                step = step._replace(detail=len(arguments) - 1)
            steps.append(step._replace(inputs=tuple(numbers[i] for i in step.inputs)))
        kinds = tuple(argument.kind for argument in arguments)
        variables = [self._variables[step] for step in stored]
        return Fusion(
            Program(tuple(steps), kinds, tuple(numbers[step] for step in stored)),
            arguments,
            [(variable, self._values[variable][1]) for variable in variables],
        )
