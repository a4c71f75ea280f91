"""Gives the elementwise work and the reductions between layers to as few sweeps as it can.

An elementwise value is stored only if something needs it in memory. Otherwise each sweep computes
it again from what is stored, which costs less than reading it would. Results that are ready at the
same time and read the same image share a sweep, and so does what follows a reduction of its rows.
Whatever does not fit one stays with XLA.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import reading, storage, sweep_results
from jaxkernels._src.expr.attention_kernel import Attention
from jaxkernels._src.expr.expression import PRODUCTS, REDUCTIONS
from jaxkernels._src.expr.layouts import Layouts
from jaxkernels._src.expr.reading import Argument, Reader
from jaxkernels._src.expr.sweep_kernel import ELEMENTS, ROWS, Sweep
from jaxkernels._src.expr.sweep_results import Result
from jaxkernels._src.graph import building, editing, views
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive

_MAX_STEPS = 256


class _Output(NamedTuple):
    variable: Var
    # The kernel's own result. A reduction may leave the rest of its work to XLA.
    array: Var
    result: Result


@dataclasses.dataclass(eq=False)
class _Group:
    """One sweep."""

    place: JaxprEqn
    level: int
    reader: Reader
    pixels: int = 0
    outputs: list[_Output] = dataclasses.field(default_factory=list)


class _Planner:
    def __init__(self, graph: Graph, pinned: Set[Var]) -> None:
        self._graph, self._storage = graph, storage.Storage(graph, pinned)
        self.outputs: dict[Var, tuple[_Group, _Output]] = {}
        self._aliases: dict[Var, tuple[Var, View]] = {}
        self._layouts = Layouts(graph, self._aliases)
        # How many sweeps must run in turn to give a value. Those of one level are independent.
        # A sweep reads only values of lower levels, so that none waits for its own results.
        self._levels: dict[Var, int] = {}
        # Scores that a reduction or a product turned out to need in memory. The levels took them
        # for not stored, so a plan that has any is void.
        self.stored_late: set[Var] = set()
        self._readers: dict[tuple[int, Var], _Group] = {}
        for eqn in graph.eqns:
            self._visit(eqn)

    def _level(self, atoms: Sequence[Atom]) -> int:
        sources = [self._graph.source(atom)[0] for atom in atoms]
        return max([0, *(self._levels.get(v, 0) for v in editing.variables([*atoms, *sources]))])

    def _visit(self, eqn: JaxprEqn) -> None:
        # No sweep may carry an effect ahead of an earlier one.
        level = max(self._levels.values(), default=0) + 1 if eqn.effects else 0
        level = max(level, self._level(eqn.invars))
        self._levels |= dict.fromkeys(eqn.outvars, level)
        scores = self._storage.scores
        self._storage.follow(eqn)
        if eqn.outvars and (result := eqn.outvars[0]) in self._storage.computable:
            if not (is_readable := self._layouts.follow(eqn)) or result not in self._storage.lazy:
                self._store(eqn, is_readable)
        elif storage.is_reduction(eqn) or id(eqn) in scores.equations:
            inputs = editing.variables(eqn.invars)
            atom = next((v for v in inputs if v in scores.values), eqn.invars[0])
            if not self._add(eqn, atom) and self._layouts.product(atom):
                source: Any = self._graph.source(atom)[0]
                self.stored_late.add(source)
                self._store(self._graph.producer(source), True)
                self._add(eqn, atom)

    def _store(self, eqn: Any, is_readable: bool) -> None:
        if is_readable:
            self._add(eqn, eqn.outvars[0])
        self._storage.lazy.discard(eqn.outvars[0])
        self._layouts.forget(eqn.outvars[0])

    def _add(self, eqn: JaxprEqn, atom: Atom) -> bool:
        """Computes `atom` in a sweep, and stores it or hands it to a reduction or product."""
        sources = self._storage.sources(eqn)
        level, is_worth = self._level(sources) + 1, self._storage.is_worth_a_sweep(eqn)
        groups = [self.outputs[v][0] for v in sources if v in self.outputs]
        if is_worth:
            groups += [self._readers[level, v] for v in sources if (level, v) in self._readers]
        for space in self._layouts.spaces(eqn, atom) if groups or is_worth else ():
            view, columns = space.view, space.columns
            rows = view.size // (columns or 1)
            reader = Reader(self._graph, rows, columns, self._aliases, can_spread=True)
            new = [_Group(eqn, level, reader)] if columns and is_worth else []
            for group in dict.fromkeys([*groups, *new]):
                if self._join(group, eqn, atom, view):
                    for source in filter(storage.is_large, sources):
                        self._readers[group.level, source] = group
                    self._layouts.settle(atom, space)
                    return True
        return False

    def _result(
        self, reader: Reader, eqn: JaxprEqn, atom: Atom, view: View, pixels: int
    ) -> Result | None:
        variable = eqn.outvars[0]
        is_per_row = atom is variable and view.size == reader.rows
        if view.size != reader.rows * reader.columns and not is_per_row:
            return None
        positions = View.along([*view.axes, (reader.columns, 0)]) if is_per_row else view
        step = reader.read(atom, positions, lambda v: v is variable or v in self._storage.lazy)
        if kind(eqn) in REDUCTIONS:
            return sweep_results.reduction(reader, eqn, step, view, pixels)
        if atom is not variable:
            return sweep_results.product(reader, eqn, atom, step, view, pixels)
        varies_along_rows = is_per_row and not reader.finish([step])[0].is_per_row[-1]
        if varies_along_rows or not reader.steps[step].inputs:
            return None
        return Result(step, ROWS if is_per_row else ELEMENTS, view)

    def _join(self, group: _Group, eqn: JaxprEqn, atom: Atom, view: View) -> bool:
        reader, variable = group.reader.branch(), eqn.outvars[0]
        result = self._result(reader, eqn, atom, view, group.pixels)
        new = reader.arguments[len(group.reader.arguments) :]
        if not result or len(reader.steps) > _MAX_STEPS or any(map(reader.wastes_memory, new)):
            return False
        atoms = [argument.atom for argument in new]
        if self._level(atoms) >= group.level or any(map(self._layouts.product, atoms)):
            return False
        pixels, shared = result.pixels or group.pixels, sweep_results.rows_of_a_matrix(reader)
        forms = {result.form, *(output.result.form for output in group.outputs)}
        suits_products = shared >= sweep_results.LEAST_PIXELS and shared % (pixels or 1) == 0
        if shared and not (suits_products and forms.isdisjoint(REDUCTIONS)):
            return False
        group.reader, group.pixels = reader, pixels
        dtype = "float32" if result.form in REDUCTIONS else reader.steps[result.step].dtype
        array = Var(jax.core.ShapedArray((result.view.size,), jnp.dtype(dtype)))
        group.outputs.append(output := _Output(variable, array, result))
        for own in (variable, array):
            self.outputs[own], self._levels[own] = (group, output), group.level
        if result.view.inverse and dtype == reading.dtype_of(variable):
            self._aliases[variable] = array, result.view.inverse
        atoms.append(variable)
        self._storage.images.update(a for a in atoms if storage.is_large(a) and isinstance(a, Var))
        return True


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
            _, arguments, _ = group.reader.finish([output.result.step])
            waiting += editing.variables([output.array, *(a.atom for a in arguments)])
        elif eqn := graph.producer(variable):
            waiting += editing.variables(eqn.invars)
    return used


def _replacements(
    graph: Graph, group: _Group, outputs: Sequence[_Output], computed: list[Var]
) -> Iterator[tuple[Any, Replacement]]:
    whole, arguments, variables = group.reader.finish([output.result.step for output in outputs])
    computed += variables
    rows = group.reader.rows
    pixels = group.pixels or sweep_results.rows_of_a_matrix(group.reader) or rows
    forms = tuple(output.result.form for output in outputs)
    kernel = Sweep if {*PRODUCTS}.isdisjoint(whole.operations) else Attention
    sweep = kernel((rows // pixels, pixels, group.reader.columns), whole, forms)

    def run(*arrays: jax.Array) -> list[jax.Array]:
        results = primitive.run(sweep, *map(Argument.prepared, arguments, arrays))
        return [result.reshape(-1) for result in results]

    yield group.place, Replacement(run, [a.atom for a in arguments], [o.array for o in outputs])
    for output in outputs:
        eqn = graph.producer(output.variable)
        finish = functools.partial(_finish, output, kind(eqn))
        yield eqn, Replacement(finish, [output.array], [output.variable])


def _finish(output: _Output, name: str, array: jax.Array) -> jax.Array:
    view, aval = output.result.view, type_of(output.variable)
    if axes := [axis for axis, (size, stride) in enumerate(view.axes) if size > 1 and not stride]:
        reduce = getattr(lax, name) if name in REDUCTIONS else lax.reduce_sum
        array = reduce(array.reshape(view.shape), axes)
        view = view.transposed([axis for axis in range(len(view.shape)) if axis not in axes])
    whole: jax.Array = views.undone(view, array, aval.shape).astype(aval.dtype)
    return whole


def swept(jaxpr: Jaxpr, pinned: Set[Var]) -> tuple[Jaxpr, list[Var]]:
    """A flat `jaxpr` with sweeps, and what each computes. None computes again what is `pinned`."""
    graph, computed = Graph(jaxpr), list[Var]()
    while not (planner := _Planner(graph, pinned)).stored_late <= pinned:
        pinned = pinned | planner.stored_late
    outputs = planner.outputs
    used, changes = _used(graph, outputs), list[tuple[Any, Replacement]]()
    for group in dict.fromkeys(group for group, _ in outputs.values()):
        if own := [output for output in group.outputs if output.array in used]:
            changes += _replacements(graph, group, own, computed)
    return building.replaced(graph, changes), computed
