"""What the rules for convolutions, pools and dense layers have in common."""

import dataclasses
import functools
from collections.abc import Callable, Sequence, Set
from typing import Any, TypeAlias

from jax.extend.core import JaxprEqn, Var

from jaxkernels._src.expr import products, storage
from jaxkernels._src.graph import editing, narrowing
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import Atom
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import choice

# Below this many multiplications, XLA takes a few microseconds. `choice.FEW_PRODUCTS` is the higher
# limit for an operator by itself.
FEW_PRODUCTS = 1 << 14


@dataclasses.dataclass(frozen=True)
class Context:
    """What a rule may know of the flat program around an equation."""

    graph: Graph
    # What depends on the arguments of a prepared function. It is `None` for any other.
    varying: Set[Var] | None
    has_convolution: bool

    @functools.cached_property
    def scores(self) -> products.Scores:
        return storage.scores(self.graph)

    def is_weight(self, atom: Atom) -> bool:
        return self.varying is not None and not (isinstance(atom, Var) and atom in self.varying)


# A string is the reason why the equation stays with XLA.
Match: TypeAlias = Replacement | str


def refusal(eqn: JaxprEqn, *, is_tiny: bool) -> str | None:
    arrays = editing.shapes((*eqn.invars, *eqn.outvars))
    return choice.refusal(eqn.primitive.name, None, arrays, is_tiny=is_tiny)


def on_bytes(
    context: Context, narrow: Any, run: Callable[..., Any], atoms: Sequence[Atom], result: Any
) -> Replacement:
    """`run(*atoms)`. If there are `narrow` types, it takes those and gives int32 sums."""
    if not narrow:
        return Replacement(run, atoms)
    (x, first), (y, second) = map(functools.partial(narrowing.cast, context.graph), atoms, narrow)
    return Replacement(lambda a, b: run(first(a), second(b)).astype(result), [x, y])
