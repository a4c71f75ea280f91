"""Chooses the order in which a sweep runs over a value, and the length of its rows.

A value that is not stored has the order in memory of the tensor that it comes from.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import products
from jaxkernels._src.expr.expression import REDUCTIONS
from jaxkernels._src.graph import views
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.graph.views import View

# Vectors along fewer columns would be mostly empty, and more would not stay in the cache.
_LEAST_COLUMNS, _MOST_COLUMNS = 8, 1 << 16
# A row that is not reduced is widened to the first, where it can be, and narrowed to the second.
_WIDE_ROW, _LONG_ROW = 16, 1 << 12


class Space(NamedTuple):
    # The element at each position.
    view: View
    # Those that a new sweep would have, or 0 if none would pay.
    columns: int
    # For scores, whether the left side of their product runs along the columns.
    is_swapped: bool = False


class Layouts:
    """`aliases` has the variables that sweeps have stored, as views of their results."""

    def __init__(self, graph: Graph, aliases: Mapping[Var, tuple[Var, View]]) -> None:
        self._graph, self._aliases = graph, aliases
        self._layouts: dict[Var, View] = {}
        # Scores have the order of the result of a product, which this holds.
        self._products: dict[Var, JaxprEqn] = {}
        self._is_swapped: dict[int, bool] = {}

    def _of(self, atom: Atom) -> View:
        """Where in memory each element of `atom` comes from. Its own axes stay apart in it."""
        source, view = self._graph.source(atom)
        if not isinstance(source, Var):
            return view
        inner = self._aliases[source][1] if source in self._aliases else self._layouts.get(source)
        return (inner and view.then(inner)) or view

    def product(self, atom: Atom) -> JaxprEqn | None:
        """That which has to be computed again, to give `atom`."""
        source = self._graph.source(atom)[0]
        return self._products.get(source) if isinstance(source, Var) else None

    def follow(self, eqn: JaxprEqn) -> bool:
        """Notes the order of the result of `eqn`, and returns whether a sweep can read it so."""
        (result,), shape = eqn.outvars, type_of(eqn.outvars[0]).shape
        layout, product = View.whole(shape), eqn if kind(eqn) == "dot_general" else None
        if kind(eqn) == "concatenate":
            first = self._of(eqn.invars[0]).reshaped(type_of(eqn.invars[0]).shape)
            order = first.order if first else list(range(len(shape)))
            if [axis for axis in order if shape[axis] > 1][-1:] != [eqn.params["dimension"]]:
                return False
            places = [order.index(axis) for axis in range(len(shape))]
            layout = View.whole([shape[axis] for axis in order]).transposed(places)
        elif not product and (alike := [a for a in eqn.invars if type_of(a).shape == shape]):
            leader = max(alike, key=self._rank)
            layout, product = self._of(leader), self.product(leader)
        self._layouts[result] = layout
        self._products |= {result: product} if product else {}
        return True

    def _rank(self, atom: Atom) -> tuple[bool, bool, int]:
        """The backward pass of attention keeps to the order that its forward pass has found."""
        product = self.product(atom)
        return id(product) in self._is_swapped, bool(product), self._of(atom).elements

    def forget(self, variable: Var) -> None:
        """It has been stored."""
        self._layouts.pop(variable, None)
        self._products.pop(variable, None)

    def spaces(self, eqn: JaxprEqn, atom: Atom) -> Iterator[Space]:
        """The ways to run over `atom`, which `eqn` gives or takes."""
        layout, product = self._of(atom), self.product(atom)
        if not product or not (inverse := layout.inverse):
            view = View.whole(layout.shape).transposed(layout.order)
            reduced = view.then(views.of_reduction(eqn)) if kind(eqn) in REDUCTIONS else None
            yield Space(view, _columns(view, reduced) if layout.elements == layout.size else 0)
            return
        for is_swapped, axes in ((False, [0, 1, 2]), (True, [0, 2, 1])):
            order = View.whole(products.sizes(product)).transposed(axes)
            is_allowed = self._is_swapped.get(id(product), is_swapped) == is_swapped
            if is_allowed and (own := order.then(inverse)) and order.shape[2] <= _MOST_COLUMNS:
                yield Space(own, order.shape[2], is_swapped)

    def settle(self, atom: Atom, space: Space) -> None:
        if product := self.product(atom):
            self._is_swapped[id(product)] = space.is_swapped


def _columns(view: View, reduced: View | None) -> int:
    sizes = [size for size in view.shape if size > 1]
    if reduced and any(reduced.strides):
        # The sweep takes the longest run of reduced axes, and XLA any others.
        axes = reduced.merged.axes
        _, longest = max((size * (not stride), i) for i, (size, stride) in enumerate(axes))
        sizes = [math.prod(size for size, _ in axes[longest + 1 :] or axes[longest:])]
        if longest == len(axes) - 1 and sizes[0] <= _MOST_COLUMNS:
            return sizes[0] if sizes[0] >= _LEAST_COLUMNS else 0
    columns = sizes.pop() if sizes else 1
    while sizes and columns < _WIDE_ROW:
        columns *= sizes.pop()
    if columns > _LONG_ROW and not (reduced and reduced.merged.strides[-1]):
        columns = next(n for n in range(_LONG_ROW, 0, -1) if columns % n == 0)
    return columns if _LEAST_COLUMNS <= columns <= _MOST_COLUMNS else 0
