"""Computes the values of a flat program that depend on none of its inputs."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
import numpy.typing as npt
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.graph import editing, flattening, identity
from jaxkernels._src.graph.equations import Atom, kind, type_of
from jaxkernels._src.graph.indexed import Graph

_MAX_SIZE = 1 << 23


@dataclasses.dataclass(frozen=True)
class _Program:
    key: identity.Identity
    jaxpr: Jaxpr = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=32)
def _result(program: _Program) -> npt.NDArray[Any]:
    # Under `jit`, as in the program itself: how XLA divides decides which pixel is the nearest.
    function = jax.jit(functools.partial(editing.evaluate, program.jaxpr))
    with jax.core.eval_context(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        return np.asarray(function.lower().compile()()[0])


def _is_cheap(eqn: JaxprEqn) -> bool:
    if not kind(eqn) or eqn.effects or flattening.reads_memory(eqn):
        return False
    types = map(type_of, eqn.outvars)
    return all(
        isinstance(own, jax.core.ShapedArray) and own.size <= _MAX_SIZE and own.sharding.mesh.empty
        for own in types
    )


class Constants:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._known = graph, set[Var]()
        for eqn in graph.eqns:
            if self._known.issuperset(editing.variables(eqn.invars)) and _is_cheap(eqn):
                self._known.update(eqn.outvars)

    def __contains__(self, atom: Atom) -> bool:
        return not isinstance(atom, Var) or atom in self._known

    def __getitem__(self, atom: Atom) -> npt.NDArray[Any]:
        if not isinstance(atom, Var):
            return np.asarray(atom.val)
        eqns = [eqn for eqn in self._graph.eqns if not self._known.isdisjoint(eqn.outvars)]
        jaxpr = editing.pruned(editing.build(self._graph.jaxpr, [], eqns, [atom]))
        return _result(_Program(identity.Identity(jaxpr), jaxpr))
