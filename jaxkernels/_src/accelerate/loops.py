"""Rewrites the bodies of loops and conditionals, and moves the work on their weights out."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate import folding
from jaxkernels._src.accelerate.rules.match import Context
from jaxkernels._src.expr import storage
from jaxkernels._src.graph import building, editing
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive
from jaxkernels._src.native.primitive import Description, Shape

# Takes a jaxpr, and which of its inputs are no fixed weights, if any are.
Rewrite = Callable[[Jaxpr, Sequence[Var] | None], Jaxpr]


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


class _Body(NamedTuple):
    """`ahead` takes the fixed inputs to the values that `rest` takes ahead of the other inputs."""

    ahead: Jaxpr
    rest: Jaxpr
    is_fixed: Sequence[bool]

    @classmethod
    def of(cls, jaxpr: Jaxpr, is_fixed: Sequence[bool], rewrite: Rewrite) -> "_Body":
        arguments = [v for v, fixed in zip(jaxpr.invars, is_fixed, strict=True) if not fixed]
        whole = rewrite(jaxpr, arguments if any(is_fixed) else None)
        if not any(is_fixed):
            return cls(editing.build(whole, [], [], []), whole, is_fixed)
        wanted, rest = folding.split(whole, arguments)
        weights = itertools.compress(jaxpr.invars, is_fixed)
        return cls(
            editing.pruned(editing.build(whole, weights, whole.eqns, wanted)), rest, is_fixed
        )

    def others(self, inputs: Sequence[Any]) -> list[Any]:
        return [x for x, fixed in zip(inputs, self.is_fixed, strict=True) if not fixed]

    def bound(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
        """The body as a function of all its inputs, of which it ignores the fixed ones."""
        values = editing.evaluate(self.ahead, *itertools.compress(inputs, self.is_fixed))
        return lambda inputs: editing.evaluate(self.rest, *values, *self.others(inputs))


def rewritten(eqn: JaxprEqn, context: Context, rewrite: Rewrite) -> JaxprEqn | Replacement:
    name, bodies = kind(eqn), editing.bodies(eqn)
    is_fixed = [*map(context.is_weight, eqn.invars)]
    has_arrays = all(isinstance(a.aval, jax.core.ShapedArray) for a in (*eqn.invars, *eqn.outvars))
    if eqn.effects or not has_arrays or any(body.constvars for body in bodies):
        name = ""
    if name == "scan":
        return Replacement(_scan(eqn, *bodies, is_fixed, rewrite), eqn.invars)  # type: ignore[arg-type, call-arg]
    if name == "cond" and any(is_fixed[1:]):
        branches = [_Body.of(body, is_fixed[1:], rewrite) for body in bodies]
        return Replacement(
            lambda i, *x: lax.switch(i, [b.bound(x) for b in branches], x), eqn.invars
        )
    # Under `vmap`, a condition may have one answer for each example.
    if name == "while" and not type_of(bodies[0].outvars[0]).shape:
        first, carried = eqn.params["cond_nconsts"], len(eqn.outvars)
        if any(weights := is_fixed[first:-carried]):
            body = _Body.of(bodies[1], [*weights, *[False] * carried], rewrite)
            return Replacement(
                functools.partial(_while, bodies[0], body, first, carried), eqn.invars
            )
    return editing.with_bodies(eqn, lambda body: rewrite(body, None))


def _while(condition: Jaxpr, body: _Body, first: int, carried: int, *inputs: Any) -> Any:
    step = body.bound(inputs[first:])
    return lax.while_loop(
        lambda state: editing.evaluate(condition, *inputs[:first], *state)[0],
        lambda state: step([*inputs[first:-carried], *state]),
        list(inputs[-carried:]),
    )


def _scan(
    eqn: JaxprEqn, jaxpr: Jaxpr, is_fixed: list[bool], rewrite: Rewrite
) -> Callable[..., Any]:
    # The inputs are constants, then what is carried, then what is sliced.
    first, last = editing.scan_places(eqn)
    carried, length = last - first, eqn.params["length"]
    body = _Body.of(jaxpr, [*is_fixed[:first], *[False] * carried, *is_fixed[last:]], rewrite)
    changing = editing.depending_on(body.ahead, set(jaxpr.invars[last:]))
    is_sliced = [v in changing for v in body.ahead.outvars]
    is_sliced += body.others([i >= last for i in range(len(eqn.invars))])
    rest, is_indexed = _indexing(body.rest, is_sliced, length)

    def run(*inputs: Any) -> Any:
        def ahead(slices: Sequence[Any], flag: bool) -> list[Any]:
            fixed = itertools.compress([*inputs[:last], *slices], body.is_fixed)
            values = editing.evaluate(body.ahead, *fixed)
            return [v for v, sliced in zip(values, is_sliced, strict=False) if sliced == flag]

        weights = [
            x if fixed else None for x, fixed in zip(inputs[last:], is_fixed[last:], strict=True)
        ]
        once = iter(
            ahead(
                [x if x is None else jnp.zeros_like(x, shape=x.shape[1:]) for x in weights], False
            )
        )
        each = iter(
            lax.scan(lambda _, slices: (None, ahead(slices, True)), None, weights, length)[1]
        )
        arrays = [next(each if sliced else once) for sliced in is_sliced[: len(body.ahead.outvars)]]
        start = len(arrays) + is_fixed[:first].count(False)
        arrays += body.others(inputs)
        xs = {i: a for i, a in enumerate(arrays) if is_sliced[i] and not is_indexed[i]}

        def step(state: list[Any], own: tuple[Any, dict[int, Any]]) -> Any:
            changed = own[1] | dict(enumerate(state, start))
            results = editing.evaluate(
                rest, own[0], *(changed.get(i, a) for i, a in enumerate(arrays))
            )
            return results[:carried], results[carried:]

        options = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
        numbers = jnp.arange(length, dtype=jnp.int32)
        state, ys = lax.scan(step, list(inputs[first:last]), (numbers, xs), **options)
        return [*state, *ys]

    return run


def _indexing(body: Jaxpr, is_sliced: Sequence[bool], length: int) -> tuple[Jaxpr, list[bool]]:
    """A body that takes its step's number first, and the inputs that it now takes whole.

    XLA would copy each step's slice. A kernel can read it where it lies.
    """
    graph, number = Graph(body), Var(jax.core.ShapedArray((), jnp.int32))
    whole = {
        v: Var(jax.core.ShapedArray((length, *type_of(v).shape), type_of(v).dtype))
        for v in itertools.compress(body.invars, is_sliced)
        if storage.is_large(v)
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
    return editing.build(new, inputs, new.eqns, new.outvars), [v in whole for v in body.invars]
