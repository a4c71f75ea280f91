"""What the matchers of convolutions, pools and dense layers have in common."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, NamedTuple, TypeAlias

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.graph import editing
from jaxkernels._src.graph.editing import Atom
from jaxkernels._src.native import choice

# Below this many multiplications, XLA takes a few microseconds.
FEW_PRODUCTS = 1 << 14


@dataclasses.dataclass(frozen=True)
class Context:
    """What a matcher may know of the flat program around an equation."""

    producers: Mapping[Var, JaxprEqn]
    # What depends on the arguments of a prepared function. It is `None` for any other.
    varying: Set[Var] | None
    has_convolution: bool

    def producer(self, atom: Atom, name: str) -> JaxprEqn | None:
        """The equation that computes `atom`, if it applies the primitive `name`."""
        eqn = self.producers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn and eqn.primitive.name == name else None

    def is_weight(self, atom: Atom) -> bool:
        return self.varying is not None and not (isinstance(atom, Var) and atom in self.varying)


class Replacement(NamedTuple):
    """`function(*arguments)` gives an equation's results."""

    function: Callable[..., Any]
    arguments: Sequence[Atom]


# A string is the reason why the equation stays with XLA.
Match: TypeAlias = Replacement | str


def refusal(eqn: JaxprEqn, *, is_tiny: bool) -> str | None:
    arrays = editing.shapes((*eqn.invars, *eqn.outvars))
    return choice.refusal(eqn.primitive.name, None, arrays, is_tiny=is_tiny)
