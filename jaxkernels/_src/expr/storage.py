"""Decides which elementwise values between layers are stored, and which are computed again."""

from collections.abc import Set

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import layer, operations, products, reading
from jaxkernels._src.expr.expression import REDUCTIONS
from jaxkernels._src.graph import editing, flattening, views
from jaxkernels._src.graph.equations import Atom, kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive

# XLA takes a few microseconds over a smaller array.
_LEAST_SIZE = 1 << 14
# A value that takes more than this to compute again is stored.
_MAX_TENSORS, _MAX_EQUATIONS = 4, 96


def is_large(atom: Atom) -> bool:
    return isinstance(atom, Var) and size_of(atom) >= _LEAST_SIZE


def is_reduction(eqn: JaxprEqn) -> bool:
    """Whether a sweep can compute it."""
    is_known = kind(eqn) in REDUCTIONS and reading.dtype_of(eqn.invars[0]) in operations.FLOATS
    return is_known and size_of(eqn.outvars[0]) < size_of(eqn.invars[0])


def scores(graph: Graph) -> products.Scores:
    return products.find(graph, _LEAST_SIZE, reading.is_elementwise)


def _is_computable(eqn: JaxprEqn) -> bool:
    is_concatenation = kind(eqn) == "concatenate" and all(map(reading.dtype_of, eqn.invars))
    return is_concatenation or reading.is_elementwise(eqn)


class Storage:
    def __init__(self, graph: Graph, pinned: Set[Var]) -> None:
        self._graph, self.scores = graph, scores(graph)
        eqns = [e for e in graph.eqns if _is_computable(e) or self._gives_scores(e)]
        # What a sweep can compute one element at a time, and that of it which is not stored.
        self.computable = {eqn.outvars[0] for eqn in eqns}
        self.lazy = set(filter(is_large, self.computable)) - self._in_memory() - pinned
        # The results of kernels, other than the gradients of weights, and what sweeps read.
        self.images = {
            variable
            for eqn in graph.eqns
            if eqn.primitive.name.startswith("native")
            and not getattr(primitive.chosen(eqn), "gives_weights", False)
            for variable in filter(is_large, eqn.outvars)
        }
        # For each computable value, the stored ones that it reads and the equations in between.
        self._sources: dict[Var, dict[Var, None]] = {}
        self._equations: dict[Var, frozenset[Var]] = {}
        for eqn in eqns:
            self._limit(eqn)

    def _gives_scores(self, eqn: JaxprEqn) -> bool:
        return id(eqn) in self.scores.equations and eqn.outvars[0] in self.scores.values

    def _in_memory(self) -> set[Var]:
        """What is returned or read from memory, or is used several times over by a broadcast."""
        found, scores, masks = set(self._graph.results), self.scores.values, self._masks()
        for eqn in reversed(self._graph.eqns):
            inputs, is_move = editing.variables(eqn.invars), kind(eqn) in views.MOVES
            if id(eqn) in self.scores.equations:
                found.update(v for v in inputs if v not in scores)
            elif flattening.reads_memory(eqn) or (is_move and not found.isdisjoint(eqn.outvars)):
                found.update(inputs)
            elif is_move or reading.is_elementwise(eqn):
                size = size_of(eqn.outvars[0])
                found.update(v for v in inputs if size_of(v) < size and v not in masks)
            takes_scores = id(eqn) in self.scores.equations or is_reduction(eqn)
            if not takes_scores and scores.isdisjoint(eqn.outvars):
                # Left to compute them as it goes, XLA would repeat their product.
                found.update(scores.intersection(inputs))
        return found

    def _masks(self) -> set[Var]:
        """The booleans and integers that follow from small arrays alone, as a causal mask does."""
        found = set[Var]()
        for eqn in self._graph.eqns if self.scores.values else ():
            is_step = kind(eqn) in views.MOVES or not self.computable.isdisjoint(eqn.outvars)
            if is_step and all(atom in found for atom in filter(is_large, eqn.invars)):
                found.update(v for v in eqn.outvars if reading.dtype_of(v) not in operations.FLOATS)
        return found

    def _inputs(self, eqn: JaxprEqn) -> list[Var]:
        return editing.variables(self._graph.source(atom)[0] for atom in eqn.invars)

    def _limit(self, eqn: JaxprEqn) -> None:
        """Stores the largest inputs of `eqn`, until it is cheap enough to compute again."""
        result, inputs = eqn.outvars[0], dict.fromkeys(self._inputs(eqn))
        lazy = [v for v in inputs if v in self.lazy]
        # Scores take far longer to store than to compute, however many tensors they read.
        waiting = [v for v in lazy if v not in self.scores.values]
        waiting.sort(key=lambda v: (self._read(v), len(self._equations[v])))
        while True:
            own = (self._sources[v] if v in self.lazy else [v] for v in inputs)
            self._sources[result] = {source: None for sources in own for source in sources}
            earlier = (self._equations[v] for v in lazy if v in self.lazy)
            self._equations[result] = frozenset([result]).union(*earlier)
            is_cheap = self._read(result) <= _MAX_TENSORS * size_of(result)
            if not waiting or (is_cheap and len(self._equations[result]) <= _MAX_EQUATIONS):
                return
            self.lazy.remove(waiting.pop())

    def _read(self, variable: Var) -> int:
        """The elements that computing it reads."""
        size = size_of(variable)
        return sum(min(size_of(v), size) for v in self._sources[variable] if is_large(v))

    def sources(self, eqn: JaxprEqn) -> list[Var]:
        """The stored values from which a sweep computes the result of `eqn`."""
        inputs = self._inputs(eqn)
        return [*{s: None for v in inputs for s in (self._sources[v] if v in self.lazy else [v])}]

    def follow(self, eqn: JaxprEqn) -> None:
        """What XLA makes of an image is one too."""
        is_xla = not eqn.primitive.name.startswith(("native", "dot_general", "conv_general"))
        if is_xla and not self.images.isdisjoint(editing.variables(eqn.invars)):
            self.images.update(filter(is_large, eqn.outvars))

    def is_worth_a_sweep(self, eqn: JaxprEqn) -> bool:
        """Work that has nothing to do with a layer, as an optimizer's, XLA can do in place."""
        result = eqn.outvars[0]
        if not any(map(is_large, (*eqn.invars, result))):
            return False
        if not self.scores.values.isdisjoint((result, *editing.variables(eqn.invars))):
            return True
        if is_reduction(eqn) and size_of(result) > 1 and not self._is_global_max_pool(eqn):
            return True
        return not self.images.isdisjoint(self.sources(eqn)) or self._feeds_a_layer(result)

    def _is_global_max_pool(self, eqn: JaxprEqn) -> bool:
        """Of a stored array that nothing else reads. XLA does that at the speed of memory."""
        image = eqn.invars[0]
        is_over_pixels = type_of(image).ndim - 1 not in eqn.params["axes"]
        if kind(eqn) == "reduce_sum" or not is_over_pixels or not isinstance(image, Var):
            return False
        return image not in self.lazy and len(self._graph.users(image)) == 1

    def _feeds_a_layer(self, variable: Var) -> bool:
        return any(
            (layer.of(user) and user.invars[0] is variable)
            or (kind(user) in views.MOVES and any(map(self._feeds_a_layer, user.outvars)))
            for user in self._graph.users(variable)
        )
