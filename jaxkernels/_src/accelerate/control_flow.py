"""Takes loops and conditionals apart, and runs them again with other bodies."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.graph import editing
from jaxkernels._src.graph.equations import kind, type_of

KINDS = "scan", "while", "cond"
# Takes the constants, what is carried and the slices, and returns what is carried and stacked.
Body = Callable[..., Sequence[Any]]


def can_rebuild(eqn: JaxprEqn) -> bool:
    """Whether `eqn` is a loop or a conditional that `run` can run."""
    return (
        kind(eqn) in KINDS
        # Under `vmap`, a condition may have one answer for each example.
        and not (kind(eqn) == "while" and type_of(editing.bodies(eqn)[0].outvars[0]).shape)
        and all(isinstance(a.aval, jax.core.ShapedArray) for a in (*eqn.invars, *eqn.outvars))
        and not any(body.constvars for body in editing.bodies(eqn))
    )


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """A conditional's branches, or a loop's step without its condition."""
    return editing.bodies(eqn)[kind(eqn) == "while" :]


def places(eqn: JaxprEqn) -> tuple[int, int, int]:
    """Where a body's constants, what is carried and what is sliced start among `eqn`'s inputs."""
    count = len(eqn.invars)
    if kind(eqn) == "cond":
        return 1, count, count
    if kind(eqn) == "while":
        return eqn.params["cond_nconsts"], count - len(eqn.outvars), count
    return 0, *editing.scan_places(eqn)


def run(eqn: JaxprEqn, functions: Sequence[Body], inputs: Sequence[Any]) -> list[Any]:
    """`eqn` on `inputs`, with `functions` in the place of its `bodies`."""
    first, carried, sliced = places(eqn)
    constants, start = inputs[first:carried], list(inputs[carried:sliced])
    if kind(eqn) == "cond":
        return list(lax.switch(inputs[0], functions, *constants))

    def step(*others: Any) -> list[Any]:
        return list(functions[0](*constants, *others))

    def goes_on(state: list[Any]) -> Any:
        return editing.evaluate(editing.bodies(eqn)[0], *inputs[:first], *state)[0]

    if kind(eqn) == "while":
        return lax.while_loop(goes_on, lambda state: step(*state), start)
    return scan(eqn, step, start, inputs[sliced:])


def scan(eqn: JaxprEqn, step: Body, start: Sequence[Any], stacks: Sequence[Any]) -> list[Any]:
    """A scan with the options of `eqn`. `step` takes what is carried, and a slice of each stack."""

    def in_pairs(state: list[Any], slices: list[Any]) -> Any:
        results = list(step(*state, *slices))
        return results[: len(state)], results[len(state) :]

    # A symbolic length cannot be passed.
    length = None if stacks else eqn.params["length"]
    options = {name: eqn.params[name] for name in ("reverse", "unroll")}
    state, stacked = lax.scan(in_pairs, list(start), list(stacks), length, **options)
    return [*state, *stacked]
