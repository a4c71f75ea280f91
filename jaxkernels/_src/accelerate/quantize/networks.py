"""A traced function as a flat program whose layers, and their weights, are known."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxkernels._src.accelerate import control_flow, folding, watch
from jaxkernels._src.accelerate.quantize import channels, layers
from jaxkernels._src.accelerate.quantize.channels import Channels
from jaxkernels._src.accelerate.quantize.layers import LinearLayer, Numbers
from jaxkernels._src.accelerate.rules import resize_steps
from jaxkernels._src.graph import building, editing, flattening, simplifying
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.constants import Constants
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive


class Network:
    """`weights` are the values of some of the inputs of `jaxpr`, by their places."""

    def __init__(self, jaxpr: Jaxpr, weights: Mapping[int, Any]) -> None:
        self.jaxpr = _plain(jaxpr, weights)
        self.graph = Graph(self.jaxpr)
        self.weights = {self.jaxpr.invars[place]: value for place, value in weights.items()}
        self.arguments = [v for v in self.jaxpr.invars if v not in self.weights]
        self.varying = folding.not_fixed(self.jaxpr, self.arguments)
        eqns = [eqn for eqn in self.graph.eqns if not self.varying.isdisjoint(eqn.outvars)]
        constants = Constants(self.graph)

        def match(eqn: JaxprEqn) -> LinearLayer | str:
            read = resize_steps.READERS["dot_general"]
            is_resize = kind(eqn) == "dot_general" and read(eqn, self.graph, constants)
            return "it is a resize" if is_resize else layers.match(eqn, self.varying)

        # These two are by the `id` of an equation.
        self.products = {
            id(eqn): match(eqn)
            for eqn in eqns
            if eqn.primitive.name in layers.PRODUCTS and _is_inexact(eqn.invars[0])
        }
        self.bodies: dict[int, list[Network]] = {}
        every = [own for own in self.products.values() if isinstance(own, LinearLayer)]
        # Those that may be rounded.
        self.layers = [layer for layer in every if not layer.refusal]
        loops = [eqn for eqn in eqns if _can_enter(eqn)]
        wanted = [layer.eqn.invars[layer.side] for layer in every]
        for layer in every:
            wanted += [a for _, a in layer.followers(self.graph, self.varying) if a is not None]
        wanted += [atom for eqn in loops for atom in self._fixed(eqn).values()]
        value = self._evaluated(wanted)
        for layer in every:
            layer.fold(self.graph, self.varying, value)
        for eqn in loops:
            known = {
                place: np.broadcast_to(value(atom), type_of(atom).shape)
                for place, atom in self._fixed(eqn).items()
            }
            self.bodies[id(eqn)] = [Network(body, known) for body in control_flow.bodies(eqn)]

    def nested(self) -> Iterator["Network"]:
        """This one, and those of its loops and conditionals."""
        yield self
        for body in itertools.chain(*self.bodies.values()):
            yield from body.nested()

    def path(self, layer: LinearLayer) -> list[tuple[Any, Channels]]:
        """The layer's input, and then each array that could be rounded in the last one's place."""
        found = [(layer.x, layer.inputs)]
        while eqn := self.graph.producer(found[-1][0]):
            earlier = channels.of_arguments(self.graph, eqn, found[-1][1])
            if len(earlier) != 1 or not isinstance(eqn.invars[0], Var):
                break
            found.append((eqn.invars[0], earlier[0]))
        return found

    def _fixed(self, eqn: JaxprEqn) -> dict[int, Atom]:
        """The weights that `eqn` passes to its bodies unchanged, by their places there."""
        first, carried, _ = control_flow.places(eqn)
        return {
            place: atom
            for place, atom in enumerate(eqn.invars[first:carried])
            if _is_inexact(atom) and self.varying.isdisjoint(editing.variables([atom]))
        }

    def _evaluated(self, atoms: Sequence[Atom]) -> Callable[[Atom], Numbers]:
        """Gives the value of each of these fixed `atoms`, with size 1 along what is broadcast."""
        sources = editing.variables(self.graph.source(atom)[0] for atom in atoms)
        values = folding.computed(self.jaxpr, sources, self.weights)

        def value(atom: Atom) -> Numbers:
            source, view = self.graph.source(atom)
            whole = source.val if isinstance(source, Literal) else values[source]
            flat = np.asarray(whole, type_of(source).dtype).reshape(-1)[view.offset :]
            shape = type_of(atom).shape
            view = view.reshaped(shape) or view
            strides = [stride * flat.strides[0] for stride in view.strides]
            array = np.lib.stride_tricks.as_strided(
                flat.view(f"u{flat.itemsize}"), view.shape, strides
            )
            array = array.view(flat.dtype).reshape(shape)
            return np.asarray(array[tuple(slice(None if s else 1) for s in array.strides)])

        return value


def of(jaxpr: Jaxpr, weights: Sequence[Any]) -> Network:
    """The network of a whole function, which takes `weights` first. Its layers get their keys."""
    with jax.core.eval_context():
        network = Network(jaxpr, dict(enumerate(weights)))
    uses = collections.defaultdict(list)
    for layer in (layer for inner in network.nested() for layer in inner.layers):
        form = layer.weight.shape, layer.order, layer.spacing
        uses[watch.digest(layer.matrix()), form].append(layer)
    # If a weight has more or fewer uses than in the samples, there is no telling which is which.
    for weight, users in uses.items():
        for number, layer in enumerate(users):
            layer.key = weight, number, len(users)
    return network


def _is_inexact(atom: Atom) -> bool:
    return bool(jnp.issubdtype(type_of(atom).dtype, jnp.inexact))


def _can_enter(eqn: JaxprEqn) -> bool:
    return control_flow.can_rebuild(eqn) and flattening.is_layer(eqn)


def _plain(jaxpr: Jaxpr, weights: Mapping[int, Any]) -> Jaxpr:
    """Flat, with `lax` in the place of our own layers, and with stacks of layers unrolled."""

    def rule(varying: set[Var], _: Graph, eqn: JaxprEqn) -> Replacement | None:
        operation = primitive.operation_of(eqn)
        if operation and operation.name.startswith(("conv", "max_pool")):
            run = functools.partial(primitive.over_depth, operation.on_xla, eqn.params["depth"])
            return Replacement(run, eqn.invars)
        # A function that is accelerated in bfloat16 has not been inlined.
        if kind(eqn) == "deferred":
            return Replacement(functools.partial(editing.evaluate, eqn.params["jaxpr"]), eqn.invars)
        if kind(eqn) == "scan" and _can_enter(eqn) and eqn.params["length"]:
            sliced = editing.variables(eqn.invars[control_flow.places(eqn)[2] :])
            # Each step has its own weights, and so needs its own ranges and its own choice of type.
            if any(v not in varying and type_of(v).ndim > 2 for v in sliced):
                return Replacement(functools.partial(_unrolled, eqn), eqn.invars)
        return None

    flat = flattening.flattened(jaxpr)
    while True:
        arguments = [v for place, v in enumerate(flat.invars) if place not in weights]
        new = building.rewritten(flat, functools.partial(rule, folding.not_fixed(flat, arguments)))
        if new is flat:
            return simplifying.shared(flat)
        flat = new


def _unrolled(eqn: JaxprEqn, *inputs: Any) -> list[Any]:
    (body,), (_, carried, sliced) = editing.bodies(eqn), control_flow.places(eqn)
    state, direction = inputs[carried:sliced], -1 if eqn.params["reverse"] else 1
    ys = []
    for step in range(eqn.params["length"])[::direction]:
        slices = (lax.index_in_dim(x, step, keepdims=False) for x in inputs[sliced:])
        results = editing.evaluate(body, *inputs[:carried], *state, *slices)
        state = tuple(results[: len(state)])
        ys.append(results[len(state) :])
    return [*state, *map(jnp.stack, zip(*ys[::direction], strict=True))]
