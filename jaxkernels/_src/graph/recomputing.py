"""Keeps the scores of attention out of the residuals of a forward pass."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params

# Fewer are as quickly stored as computed again.
_MANY_SCORES = 1 << 20


def _scores(name: str, avals: Any, params: Any) -> int:
    """The size of a batched product's result, if that is larger than its operands. Otherwise 0."""
    if name != "dot_general" or "dimension_numbers" not in params:
        return 0
    (summed, _), (batch, _) = params["dimension_numbers"]
    left, right = avals
    if not batch or any(map(jax.export.is_symbolic_dim, (*left.shape, *right.shape))):
        return 0
    count, depth = (math.prod(left.shape[axis] for axis in axes) for axes in (batch, summed))
    size: int = left.size * right.size // max(count * depth**2, 1)
    return size if size >= max(left.size + right.size, _MANY_SCORES) else 0


def _sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for eqn in jaxpr.eqns:
        yield _scores(eqn.primitive.name, [atom.aval for atom in eqn.invars], eqn.params)
        for inner in jaxprs_in_params(eqn.params):
            yield from _sizes(inner)


def without_scores(function: Callable[..., Any], jaxpr: Jaxpr) -> Callable[..., Any]:
    """`function`, which runs `jaxpr`. Its derivative computes any scores again, on a CPU."""
    if jax.default_backend() != "cpu" or not (sizes := set(_sizes(jaxpr)) - {0}):
        return function

    def is_saved(primitive: Any, *avals: Any, **params: Any) -> bool:
        if primitive.name in ("dot_general", "reduce_sum"):
            return not _scores(primitive.name, avals, params)
        # Their maximum is not saved either, since it must have the bits of the scores.
        shapes = (*(getattr(aval, "shape", ()) for aval in avals), params.get("shape", ()))
        return sizes.isdisjoint(map(math.prod, shapes))

    return jax.checkpoint(function, policy=is_saved, prevent_cse=False)
