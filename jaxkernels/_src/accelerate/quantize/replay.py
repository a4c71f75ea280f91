"""Traces a network again, with something else in the place of its layers."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxkernels._src.accelerate import control_flow
from jaxkernels._src.accelerate.quantize.layers import LinearLayer
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import Atom, type_of


def lean_trace(function: Callable[..., Any], *types: Any) -> tuple[Jaxpr, list[Any]]:
    """`editing.trace`, without the equations and the constants that no result needs."""
    jaxpr, constants = editing.trace(function, *types)
    jaxpr = editing.pruned(jaxpr)
    read = {v for eqn in jaxpr.eqns for v in editing.variables(eqn.invars)}
    read.update(editing.variables(jaxpr.outvars))
    kept = {v: value for v, value in zip(jaxpr.invars, constants, strict=False) if v in read}
    return jaxpr.replace(invars=[*kept, *jaxpr.invars[len(constants) :]]), [*kept.values()]


def scope_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[Any]:
    name = str(eqn.source_info.name_stack)
    return jax.named_scope(name) if name else contextlib.nullcontext()


def bind(eqn: JaxprEqn, *args: Any) -> list[Any]:
    """The primitive of `eqn` on other arguments, which may have other types."""
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*args, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


class Replay:
    """One pass through `network`. A subclass says what a layer becomes, given its `setting`."""

    def __init__(self, network: Network, setting: Any) -> None:
        self.network, self.setting = network, setting
        self.values: dict[Any, Any] = dict(network.weights)

    def read(self, atom: Atom) -> Any:
        return atom.val if isinstance(atom, Literal) else self.values[atom]

    def layer(self, layer: LinearLayer) -> Any:
        raise NotImplementedError

    def equation(self, eqn: JaxprEqn) -> Sequence[Any]:
        if (
            isinstance(layer := self.network.products.get(id(eqn)), LinearLayer)
            and not layer.refusal
        ):
            return [self.layer(layer)]
        args = [*map(self.read, eqn.invars)]
        if bodies := self.network.bodies.get(id(eqn)):
            return control_flow.run(eqn, [functools.partial(self._body, b) for b in bodies], args)
        return bind(eqn, *args)

    def run(self, *args: Any) -> list[Any]:
        self.values.update(zip(self.network.arguments, args, strict=True))
        for eqn in self.network.graph.eqns:
            with scope_of(eqn):
                self.values.update(zip(eqn.outvars, self.equation(eqn), strict=True))
        return [*map(self.read, self.network.jaxpr.outvars)]

    def _body(self, network: Network, *inputs: Any) -> list[Any]:
        own = zip(network.jaxpr.invars, inputs, strict=True)
        args = [value for variable, value in own if variable not in network.weights]
        # A loop would keep the weights that only the body's unused equations read.
        run = type(self)(network, self.setting).run
        jaxpr, constants = lean_trace(run, *map(type_of, network.arguments))
        return editing.evaluate(jaxpr, *constants, *args)
