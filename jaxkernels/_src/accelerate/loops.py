"""Rewrites the bodies of loops and conditionals, and moves the work on their weights out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import control_flow, folding
from jaxkernels._src.accelerate.rules.match import Context
from jaxkernels._src.expr import storage
from jaxkernels._src.graph import building, editing
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import kind, size_of, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive
from jaxkernels._src.native.primitive import Description, Shape

# Takes a jaxpr, and which of its inputs are no fixed weights, if any are.
Rewrite = Callable[[Jaxpr, Sequence[Var] | None], Jaxpr]
# What a scan may keep for all its steps together, over the size of its weights.
_MAX_STACKED = 4


@dataclasses.dataclass(frozen=True)
class Indexed:
    """Takes a step's number, and then the arguments of `kernel`. Some hold all the steps'."""

    kernel: Any
    stacked: tuple[int, ...]

    @property
    def name(self) -> Any:
        return self.kernel.name

    def describe(self) -> Description:
        description: Description = self.kernel.describe()
        return description

    def results(self, *arrays: Shape) -> Any:
        own = (Shape(a.shape[i in self.stacked :], a.dtype) for i, a in enumerate(arrays[1:]))
        return self.kernel.results(*own)

    def write(self, *refs: Any) -> None:
        step = refs[0].load()
        self.kernel.write(*(r[step] if i in self.stacked else r for i, r in enumerate(refs[1:])))


class _Body:
    """A rewritten body. `rest` takes the `kept` values, which follow from its `weights` alone."""

    def __init__(self, jaxpr: Jaxpr, is_weight: Sequence[bool], rewrite: Rewrite) -> None:
        self.inputs = jaxpr.invars
        self.weights = set(itertools.compress(self.inputs, is_weight))
        arguments = [v for v in self.inputs if v not in self.weights]
        self.whole = whole = rewrite(jaxpr, arguments if self.weights else None)
        self.kept, self.rest = folding.split(whole, arguments) if self.weights else ([], whole)

    def computed(self, wanted: Sequence[Var], inputs: Mapping[Var, Any]) -> list[Any]:
        return editing.evaluate(folding.part(self.whole, inputs, wanted), *inputs.values())

    def bound(self, inputs: Sequence[Any]) -> control_flow.Body:
        """Does the work on the weights among `inputs`. The body ignores those that it gets."""
        kept = self.computed(self.kept, dict(zip(self.inputs, inputs, strict=True)))
        is_read = [v not in self.weights for v in self.inputs]
        return lambda *now: editing.evaluate(self.rest, *kept, *itertools.compress(now, is_read))


def rewritten(eqn: JaxprEqn, context: Context, rewrite: Rewrite) -> JaxprEqn | Replacement:
    if control_flow.can_rebuild(eqn) and not eqn.effects:
        first, carried, sliced = control_flow.places(eqn)
        is_weight = [*map(context.is_weight, eqn.invars)]
        is_weight[carried:sliced] = [False] * (sliced - carried)
        if kind(eqn) == "scan" or any(is_weight[first:]):
            bodies = [_Body(body, is_weight[first:], rewrite) for body in control_flow.bodies(eqn)]
            if kind(eqn) == "scan" and _keeps_too_much(eqn, bodies[0]):
                is_weight[sliced:] = [False] * len(is_weight[sliced:])
                bodies = [_Body(control_flow.bodies(eqn)[0], is_weight, rewrite)]

            def run(*inputs: Any) -> list[Any]:
                if kind(eqn) == "scan":
                    return _scan(eqn, bodies[0], inputs)
                return control_flow.run(eqn, [b.bound(inputs[first:]) for b in bodies], inputs)

            return Replacement(run, eqn.invars)
    return editing.with_bodies(eqn, lambda body: rewrite(body, None))


def _keeps_too_much(eqn: JaxprEqn, body: _Body) -> bool:
    """Steps that pick or change the same weights, as by their number, would each keep a copy."""
    stacked = editing.depending_on(body.whole, body.inputs[control_flow.places(eqn)[2] :])
    weights = (atom for atom, v in zip(eqn.invars, body.inputs, strict=True) if v in body.weights)
    kept: int = eqn.params["length"] * sum(size_of(v) for v in body.kept if v in stacked)
    return kept > _MAX_STACKED * sum(map(size_of, weights))


def _scan(eqn: JaxprEqn, body: _Body, inputs: Sequence[Any]) -> list[Any]:
    """Each step may have weights of its own, so a scan ahead of this one does the work on those."""
    (_, carried, sliced), length = control_flow.places(eqn), eqn.params["length"]
    # The array of a variable that is `stacked` holds its values in all the steps.
    arrays = dict(zip(body.inputs, inputs, strict=True))
    stacked = editing.depending_on(body.whole, body.inputs[sliced:])
    weights = [v for v in body.inputs[sliced:] if v in body.weights]
    once = [v for v in body.kept if v not in stacked]
    each = [v for v in body.kept if v in stacked and v not in arrays]

    def ahead(_: None, slices: list[Any]) -> tuple[None, list[Any]]:
        return None, body.computed(each, arrays | dict(zip(weights, slices, strict=True)))

    _, stacks = lax.scan(ahead, None, [arrays[v] for v in weights], length)
    arrays.update(zip([*once, *each], [*body.computed(once, arrays), *stacks], strict=True))
    rest, indexed = _indexing(body.rest, stacked, length)
    xs = [v for v in body.rest.invars if v in stacked and v not in indexed]

    def step(*given: Any) -> list[Any]:
        *values, number = given
        now = arrays | dict(zip([*body.inputs[carried:sliced], *xs], values, strict=True))
        return editing.evaluate(rest, number, *(now[v] for v in body.rest.invars))

    numbers = jnp.arange(length, dtype=jnp.int32)
    return control_flow.scan(eqn, step, inputs[carried:sliced], [*(arrays[v] for v in xs), numbers])


def _indexing(body: Jaxpr, stacked: Set[Var], length: int) -> tuple[Jaxpr, Set[Var]]:
    """A body that takes its step's number first, and the inputs whose whole stack it now takes.

    XLA would copy each step's slice. A kernel can read it where it lies.
    """
    graph, number = Graph(body), Var(jax.core.ShapedArray((), jnp.int32))
    whole = {
        v: Var(jax.core.ShapedArray((length, *type_of(v).shape), type_of(v).dtype))
        for v in body.invars
        if v in stacked
        and storage.is_large(v)
        and v not in graph.results
        and all(map(primitive.chosen, graph.users(v)))
    }

    def rule(_: Graph, eqn: JaxprEqn) -> Replacement | None:
        arguments = [whole.get(a, a) if isinstance(a, Var) else a for a in eqn.invars]
        places = tuple(i for i, atom in enumerate(eqn.invars) if arguments[i] is not atom)
        run = functools.partial(primitive.run, Indexed(primitive.chosen(eqn), places))
        return Replacement(run, [number, *arguments]) if places else None

    new = building.rewritten(body, rule)
    inputs = [number, *(whole.get(v, v) for v in body.invars)]
    return editing.build(new, inputs, new.eqns, new.outvars), whole.keys()
