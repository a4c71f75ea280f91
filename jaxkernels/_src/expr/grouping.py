"""Gives the elementwise work and the sums between layers to as few sweeps as it can.

An elementwise value is stored only if something needs it in memory. Otherwise each sweep computes
it again from what is stored, which costs less than reading it would. Results that are ready at the
same time and read the same image share a sweep. Whatever does not fit one stays with XLA.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import reading
from jaxkernels._src.expr.formulas import Formula, Layouts, Target
from jaxkernels._src.expr.sweep import Concatenation
from jaxkernels._src.graph import editing, flattening, views
from jaxkernels._src.graph.editing import Atom, type_of
from jaxkernels._src.graph.views import View
from jaxkernels._src.native import primitive

# XLA takes a few microseconds over a smaller array.
_LEAST_SIZE = 1 << 14
# A value that takes more than this to compute again is stored.
_MAX_TENSORS, _MAX_EQUATIONS = 4, 96


@dataclasses.dataclass(eq=False)
class _Group:
    """One kernel, and the arguments that it takes."""

    place: JaxprEqn
    level: int
    order: Sequence[int]
    targets: list[Target]
    inlined: set[Var]
    kernel: Any = None
    arguments: Sequence[Atom] = ()


def _is_large(atom: Atom) -> bool:
    return isinstance(atom, Var) and getattr(atom.aval, "size", 0) >= _LEAST_SIZE


def _is_elementwise(eqn: JaxprEqn) -> bool:
    return reading.is_elementwise(eqn) and _is_large(eqn.outvars[0])


def _is_gathering(eqn: JaxprEqn) -> bool:
    """Whether a sweep can compute the arguments of this sum or concatenation as it goes."""
    is_known = eqn.primitive.name in ("reduce_sum", "concatenate") and reading.has_types(eqn)
    return is_known and any(map(_is_large, (*eqn.invars, *eqn.outvars)))


class _Planner:
    def __init__(self, jaxpr: Jaxpr, images: set[Var]) -> None:
        self.layouts = Layouts(editing.producers(jaxpr))
        self.groups: dict[Var, _Group] = {}
        # What is computed from the result of a layer, with no other layer in between.
        self._images = images
        # How many sweeps must run in turn to give a value. Those of one level are independent.
        self._levels: dict[Var, int] = {}
        # For each elementwise value, the values that computing it again goes through.
        self._formulas: dict[Var, frozenset[Var]] = {}
        self._readers: dict[tuple[int, Var], _Group] = {}
        self._stored = self._find_stored(jaxpr)
        for eqn in jaxpr.eqns:
            self._visit(eqn)

    def _find_stored(self, jaxpr: Jaxpr) -> set[Var]:
        stored = set(editing.variables(jaxpr.outvars))
        for eqn in jaxpr.eqns:
            if not (_is_elementwise(eqn) or _is_gathering(eqn)):
                stored.update(editing.variables(eqn.invars))
        tensors: dict[Var, frozenset[Var]] = {}
        for eqn in filter(_is_elementwise, jaxpr.eqns):
            result, inputs = eqn.outvars[0], editing.variables(eqn.invars)
            stored.update(v for v in inputs if type_of(v).shape != type_of(result).shape)
            waiting = sorted(
                (v for v in inputs if v in tensors and v not in stored),
                key=lambda v: (len(tensors[v]), len(self._formulas[v])),
            )
            while True:
                others = (
                    views.source(v, self.layouts.producers)[0] for v in inputs if v not in waiting
                )
                read: Any = frozenset(filter(_is_large, others))
                tensors[result] = read.union(*(tensors[v] for v in waiting))
                self._formulas[result] = frozenset([result]).union(
                    *(self._formulas[v] for v in waiting)
                )
                if (
                    len(tensors[result]) <= _MAX_TENSORS
                    and len(self._formulas[result]) <= _MAX_EQUATIONS
                ):
                    break
                stored.add(waiting.pop())
        return stored

    def _visit(self, eqn: JaxprEqn) -> None:
        inputs = editing.variables(eqn.invars)
        level = max((self._levels.get(v, 0) for v in inputs), default=0)
        self._levels |= dict.fromkeys(eqn.outvars, level)
        if primitive.is_chosen(eqn) or self._images.isdisjoint(inputs):
            return
        self._images.update(filter(_is_large, eqn.outvars))
        result = eqn.outvars[0]
        if _is_elementwise(eqn) and result in self._stored:
            self._add(eqn, Target(result, result), set(self._formulas[result]))
        elif _is_gathering(eqn) and eqn.primitive.name == "reduce_sum":
            target = Target(result, eqn.invars[0], tuple(eqn.params["axes"]))
            self._add(eqn, target, self._inlined(eqn.invars[0]))
        elif _is_gathering(eqn):
            self._add_concatenation(eqn, level + 1)

    def _inlined(self, atom: Atom) -> set[Var]:
        is_lazy = isinstance(atom, Var) and atom not in self._stored
        return set(self._formulas.get(atom, ())) if isinstance(atom, Var) and is_lazy else set()

    def _add(self, eqn: JaxprEqn, target: Target, inlined: set[Var]) -> None:
        formula = Formula(self.layouts, inlined, [target])
        if (order := formula.order) is None:
            return
        sources = editing.variables(source for source, _ in formula.operands)
        level = 1 + max(self._levels.get(source, 0) for source in sources)
        # A sweep that stores one of the operands can go on to compute this result, too.
        candidates = [self.groups[source] for source in sources if source in self.groups]
        candidates += [self._readers[level, v] for v in sources if (level, v) in self._readers]
        for group in [*candidates, _Group(eqn, level, order, [], set())]:
            if self._join(group, target, inlined):
                self._levels[target.variable] = group.level
                self._readers |= {(group.level, v): group for v in filter(_is_large, sources)}
                return

    def _join(self, group: _Group, target: Target, inlined: set[Var]) -> bool:
        targets, inlined = [*group.targets, target], group.inlined | inlined
        if isinstance(group.kernel, Concatenation) or len(inlined) > 2 * _MAX_EQUATIONS:
            return False
        if type_of(target.summand).shape != type_of(targets[0].summand).shape:
            return False
        formula = Formula(self.layouts, inlined, targets)
        arguments = [source for source, _ in formula.operands]
        if any(self._levels.get(v, 0) >= group.level for v in editing.variables(arguments)):
            return False
        if not (sweep := formula.sweep(group.order)):
            return False
        group.targets, group.inlined, group.kernel, group.arguments = (
            targets,
            inlined,
            sweep,
            arguments,
        )
        view = formula.view(target, group.order)
        kept = [axis for axis in range(len(view.shape)) if axis not in target.axes]
        self._define(target.variable, group, view.transposed(kept))
        return True

    def _define(self, variable: Var, group: _Group, view: View) -> None:
        self.groups[variable], self.layouts.stored[variable] = group, view

    def _add_concatenation(self, eqn: JaxprEqn, level: int) -> None:
        formulas = [Formula(self.layouts, self._inlined(p), [Target(None, p)]) for p in eqn.invars]
        result, order = eqn.outvars[0], formulas[0].order
        axis, shape = eqn.params["dimension"], type_of(result).shape
        if not order or [a for a in order if shape[a] > 1][-1] != axis or 0 in shape:
            return
        parts: Any = tuple(f.sweep(order) if f.shape[axis] > 1 else None for f in formulas)
        if all(parts):
            arguments = [source for formula in formulas for source, _ in formula.operands]
            group = _Group(
                eqn, level, order, [Target(result, result)], set(), Concatenation(parts), arguments
            )
            strides = dict(zip(order, View.whole([shape[a] for a in order]).strides, strict=True))
            self._define(result, group, View(shape, tuple(strides[a] for a in range(len(shape)))))
            self._levels[result] = level


def _in_order(jaxpr: Jaxpr, planner: _Planner) -> Iterator[JaxprEqn | _Group]:
    """The equations and the groups that the results need, each after all that it reads."""
    producers: dict[Var, Any] = {**planner.layouts.producers, **planner.groups}
    done: set[int] = set()
    stack = [(variable, False) for variable in reversed(editing.variables(jaxpr.outvars))]
    while stack:
        variable, is_ready = stack.pop()
        if (node := producers.get(variable)) is None or id(node) in done:
            continue
        if is_ready:
            done.add(id(node))
            yield node
        else:
            inputs = node.arguments if isinstance(node, _Group) else node.invars
            stack += [(variable, True), *((v, False) for v in reversed(editing.variables(inputs)))]


def swept(jaxpr: Jaxpr, images: set[Var]) -> Jaxpr:
    """A flat `jaxpr` without effects, with sweeps for what is computed from `images`."""
    planner, builder = _Planner(jaxpr, set(images)), flattening.Builder(jaxpr)
    stored = planner.layouts.stored
    for node in _in_order(jaxpr, planner):
        if isinstance(node, _Group):
            variables = [target.variable for target in node.targets]
            layouts = [stored.get(a) if isinstance(a, Var) else None for a in node.arguments]
            run = functools.partial(_run, node.kernel, layouts, [stored[v] for v in variables])
            builder.define(variables, builder.call(node.place, run, *node.arguments))
        else:
            builder.keep(node)
    return builder.finish()


def _run(
    kernel: Any, layouts: Sequence[View | None], results: Sequence[View], *arrays: jax.Array
) -> list[jax.Array]:
    """An argument with a layout is the transpose of another sweep's result, which this undoes."""
    stored = [
        a.transpose(view.order) if view else a for a, view in zip(arrays, layouts, strict=True)
    ]
    return [view.of(y) for view, y in zip(results, primitive.run(kernel, *stored), strict=True)]
