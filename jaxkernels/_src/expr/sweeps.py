"""Gives the elementwise work and the reductions between layers to as few sweeps as it can.

An elementwise value is stored only if something needs it in memory. Otherwise each sweep computes
it again from what is stored, which costs less than reading it would. Results that are ready at the
same time and read the same image share a sweep, and so does what follows a reduction of its rows.
Whatever does not fit one stays with XLA.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import expression, reading, storage
from jaxkernels._src.expr.expression import REDUCTIONS, Step
from jaxkernels._src.expr.reading import Argument, Reader
from jaxkernels._src.expr.sweep_kernel import ELEMENTS, ROWS, Sweep
from jaxkernels._src.graph import building, editing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive

# Vectors along fewer columns would be mostly empty, and more would not stay in the cache.
_LEAST_COLUMNS, _MOST_COLUMNS = 8, 1 << 16
# A row that is not reduced is widened to the first, where it can be, and narrowed to the second.
_WIDE_ROW, _LONG_ROW = 16, 1 << 12
# A reduction that leaves a larger share of the elements to XLA gains nothing.
_LEAST_PIXELS = 4
_MAX_STEPS = 256


class _Output(NamedTuple):
    variable: Var
    # The kernel's own result. A reduction may leave the rest of its work to XLA.
    array: Var
    step: int
    form: str
    # For each element of `array`, the element of `variable` that it is or adds to.
    view: View
    reduction: str = ""


@dataclasses.dataclass(eq=False)
class _Group:
    """One sweep."""

    place: JaxprEqn
    level: int
    reader: Reader
    # Those of an image, over which results are reduced. It is 0 until there is such a result.
    pixels: int = 0
    outputs: list[_Output] = dataclasses.field(default_factory=list)


class _Planner:
    def __init__(self, graph: Graph, pinned: Set[Var]) -> None:
        self._graph, self._storage = graph, storage.Storage(graph, pinned)
        self.outputs: dict[Var, tuple[_Group, _Output]] = {}
        self._aliases: dict[Var, tuple[Var, View]] = {}
        # For a value that is not stored, the order in memory of the tensor that it comes from.
        self._layouts: dict[Var, View] = {}
        # How many sweeps must run in turn to give a value. Those of one level are independent.
        self._levels: dict[Var, int] = {}
        self._readers: dict[tuple[int, Var], _Group] = {}
        for eqn in graph.eqns:
            self._visit(eqn)

    def _level(self, atoms: Sequence[Atom]) -> int:
        return max((self._levels.get(v, 0) for v in editing.variables(atoms)), default=0)

    def _visit(self, eqn: JaxprEqn) -> None:
        # No sweep may carry an effect ahead of an earlier one.
        level = max(self._levels.values(), default=0) + 1 if eqn.effects else 0
        self._levels |= dict.fromkeys(eqn.outvars, level or self._level(eqn.invars))
        if storage.is_reduction(eqn):
            self._add(eqn, eqn.invars[0])
        elif eqn.outvars and (result := eqn.outvars[0]) in self._storage.computable:
            if layout := self._layout_of_result(eqn):
                self._layouts[result] = layout
            if not layout or result not in self._storage.lazy:
                if layout:
                    self._add(eqn, result)
                self._storage.lazy.discard(result)
                self._layouts.pop(result, None)

    def _layout(self, atom: Atom) -> View:
        """Where in memory each element of `atom` comes from. Its own axes stay apart in it."""
        source, view = self._graph.source(atom)
        if not isinstance(source, Var):
            return view
        inner = self._aliases[source][1] if source in self._aliases else self._layouts.get(source)
        return (inner and view.then(inner)) or view

    def _layout_of_result(self, eqn: JaxprEqn) -> View | None:
        shape = type_of(eqn.outvars[0]).shape
        if kind(eqn) != "concatenate":
            layouts = [self._layout(a) for a in eqn.invars if type_of(a).shape == shape]
            return max(layouts, key=lambda layout: layout.elements, default=View.whole(shape))
        first = self._layout(eqn.invars[0]).reshaped(type_of(eqn.invars[0]).shape)
        order = first.order if first else range(len(shape))
        if [axis for axis in order if shape[axis] > 1][-1:] != [eqn.params["dimension"]]:
            return None
        places = [order.index(axis) for axis in range(len(shape))]
        return View.whole([shape[axis] for axis in order]).transposed(places)

    def _add(self, eqn: JaxprEqn, atom: Atom) -> None:
        """Computes `atom` in a sweep, and stores it or applies the reduction `eqn` to it."""
        sources = self._storage.sources(eqn)
        layout, level = self._layout(atom), self._level(sources) + 1
        # From the positions of a sweep, which follow the memory, to the elements of `atom`.
        view = View.whole(layout.shape).transposed(layout.order)
        groups = [self.outputs[v][0] for v in sources if v in self.outputs]
        if layout.elements == layout.size and self._storage.is_worth_a_sweep(eqn):
            groups += [self._readers[level, v] for v in sources if (level, v) in self._readers]
            if columns := _columns(view, _reduced(eqn, view)):
                reader = Reader(self._graph, view.size // columns, columns, self._aliases)
                groups.append(_Group(eqn, level, reader))
        for group in dict.fromkeys(groups):
            if self._join(group, eqn, atom, view):
                self._readers |= {(group.level, v): group for v in sources if storage.is_large(v)}
                return

    def _join(self, group: _Group, eqn: JaxprEqn, atom: Atom, view: View) -> bool:
        reader, variable = group.reader.branch(), eqn.outvars[0]
        rows, columns = reader.rows, reader.columns
        reduction, is_per_row = kind(eqn) if atom is not variable else "", view.size == rows
        if view.size != rows * columns and (reduction or not is_per_row):
            return False
        positions = View.along([*view.axes, (columns, 0)]) if is_per_row else view
        step = reader.read(atom, positions, lambda v: v is variable or v in self._storage.lazy)
        new = reader.arguments[len(group.reader.arguments) :]
        if len(reader.steps) > _MAX_STEPS or self._level([a.atom for a in new]) >= group.level:
            return False
        if any(map(reader.wastes_memory, new)) or not (reduction or reader.steps[step].inputs):
            return False
        if is_per_row and not reader.finish([step])[0].is_per_row[-1]:
            return False
        form, dtype, pixels = ROWS if is_per_row else ELEMENTS, reading.dtype_of(variable), 0
        if reduction:
            target = _reduced(eqn, view)
            if not (parts := target and target.split(rows, columns)):
                return False
            if not any(parts[1].strides):
                form, view = ROWS, parts[0]
                is_whole = view.elements == rows
                dtype, name = (dtype, variable) if is_whole else ("float32", None)
                step = reader.add(Step(reduction, dtype, (step,)), name, target)
            else:
                *kept, (pixels, stride) = parts[0].axes or [(1, 1)]
                if stride or pixels < _LEAST_PIXELS or group.pixels not in (0, pixels):
                    return False
                form, dtype, view = reduction, "float32", View.along([*kept, *parts[1].axes])
        group.reader, group.pixels = reader, pixels or group.pixels
        array = Var(jax.core.ShapedArray((view.size,), jnp.dtype(dtype)))
        group.outputs.append(output := _Output(variable, array, step, form, view, reduction))
        for own in (variable, array):
            self.outputs[own], self._levels[own] = (group, output), group.level
        if view.inverse and dtype == reading.dtype_of(variable):
            self._aliases[variable] = array, view.inverse
        self._storage.images.add(variable)
        return True


def _reduced(eqn: JaxprEqn, view: View) -> View | None:
    """For a `view` of a reduction's argument, the element of the result that each one adds to."""
    if kind(eqn) not in REDUCTIONS:
        return None
    shape, axes = type_of(eqn.invars[0]).shape, eqn.params["axes"]
    kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
    return view.then(views.broadcast(kept, shape))


def _columns(view: View, reduced: View | None) -> int | None:
    """The length of a row, for a new sweep that starts with this work."""
    sizes = [size for size in view.shape if size > 1]
    if reduced and any(reduced.strides):
        # The sweep takes the longest run of reduced axes, and XLA any others.
        axes = reduced.merged.axes
        _, longest = max((size * (not stride), i) for i, (size, stride) in enumerate(axes))
        sizes = [math.prod(size for size, _ in axes[longest + 1 :] or axes[longest:])]
        if longest == len(axes) - 1 and sizes[0] <= _MOST_COLUMNS:
            return sizes[0] if sizes[0] >= _LEAST_COLUMNS else None
    columns = sizes.pop() if sizes else 1
    while sizes and columns < _WIDE_ROW:
        columns *= sizes.pop()
    if columns > _LONG_ROW and not (reduced and reduced.merged.strides[-1]):
        columns = next(n for n in range(_LONG_ROW, 0, -1) if columns % n == 0)
    return columns if _LEAST_COLUMNS <= columns <= _MOST_COLUMNS else None


def _used(graph: Graph, outputs: dict[Var, tuple[_Group, _Output]]) -> set[Var]:
    """The variables that the program needs, once the sweeps compute theirs."""
    with_effects = itertools.chain(*(eqn.invars for eqn in graph.eqns if eqn.effects))
    used, waiting = set[Var](), editing.variables([*graph.jaxpr.outvars, *with_effects])
    while waiting:
        if (variable := waiting.pop()) in used:
            continue
        used.add(variable)
        if variable in outputs:
            group, output = outputs[variable]
            steps = (
                group.reader.steps[i] for i in expression.needed(group.reader.steps, [output.step])
            )
            arguments = (
                group.reader.arguments[s.detail] for s in steps if s.operation == "operand"
            )
            waiting += editing.variables([output.array, *(a.atom for a in arguments)])
        elif eqn := graph.producer(variable):
            waiting += editing.variables(eqn.invars)
    return used


def _replacements(
    graph: Graph, group: _Group, outputs: Sequence[_Output], computed: list[Var]
) -> Iterator[tuple[Any, Replacement]]:
    whole, arguments, variables = group.reader.finish([output.step for output in outputs])
    computed += variables
    rows, pixels = group.reader.rows, group.pixels or group.reader.rows
    forms = tuple(output.form for output in outputs)
    sweep = Sweep((rows // pixels, pixels, group.reader.columns), whole, forms)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        results = primitive.run(sweep, *map(Argument.prepared, arguments, arrays))
        return [result.reshape(-1) for result in results]

    yield group.place, Replacement(run, [a.atom for a in arguments], [o.array for o in outputs])
    for output in outputs:
        finish = Replacement(functools.partial(_finish, output), [output.array], [output.variable])
        yield graph.producer(output.variable), finish


def _finish(output: _Output, array: jax.Array) -> jax.Array:
    view, result = output.view, type_of(output.variable)
    if axes := [axis for axis, (size, stride) in enumerate(view.axes) if size > 1 and not stride]:
        array = getattr(lax, output.reduction)(array.reshape(view.shape), axes)
        view = view.transposed([axis for axis in range(len(view.shape)) if axis not in axes])
    whole: jax.Array = views.undone(view, array, result.shape).astype(result.dtype)
    return whole


def swept(jaxpr: Jaxpr, pinned: Set[Var]) -> tuple[Jaxpr, list[Var]]:
    """A flat `jaxpr` with sweeps, and what each computes. None computes again what is `pinned`."""
    graph, computed = Graph(jaxpr), list[Var]()
    outputs = _Planner(graph, pinned).outputs
    used, changes = _used(graph, outputs), list[tuple[Any, Replacement]]()
    for group in dict.fromkeys(group for group, _ in outputs.values()):
        if own := [output for output in group.outputs if output.array in used]:
            changes += _replacements(graph, group, own, computed)
    return building.replaced(graph, changes), computed
