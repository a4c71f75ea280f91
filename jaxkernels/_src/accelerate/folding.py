"""Does once, ahead of the calls, the part of a program that depends on its weights alone.

A normalisation is not multiplied into the weights. Its vectors are computed here and applied by the
convolution's epilogue, so that a scale of 0 or an infinity gives what the program as written does.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.accelerate.rules import products
from jaxkernels._src.expr import layer as any_layer
from jaxkernels._src.graph import building, editing, identity
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive, target
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv.native.packing import Weights

# What the packed weights may take, over the size of the weights.
_GROWTH = 2.3


def not_fixed(jaxpr: Jaxpr, arguments: Iterable[Var]) -> set[Var]:
    """The variables that may differ from call to call, if of the inputs only `arguments` do."""
    impure = [v for eqn in jaxpr.eqns if not editing.is_pure(eqn) for v in eqn.outvars]
    return editing.depending_on(jaxpr, [*arguments, *impure])


def part(jaxpr: Jaxpr, inputs: Iterable[Var], wanted: Iterable[Var]) -> Jaxpr:
    """The program that computes `wanted` from `inputs`, and has no effects."""
    pure = [eqn for eqn in jaxpr.eqns if not eqn.effects]
    return editing.pruned(editing.build(jaxpr, inputs, pure, list(wanted)))


def computed(jaxpr: Jaxpr, wanted: Iterable[Var], weights: Mapping[Var, Any]) -> dict[Var, Any]:
    """`weights`, and the `wanted` variables, which follow from them."""
    found = dict(weights)
    if missing := [v for v in dict.fromkeys(wanted) if v not in weights]:
        program = jax.jit(functools.partial(editing.evaluate, part(jaxpr, weights, missing)))
        found.update(zip(missing, program(*weights.values()), strict=True))
    return found


def _run_packed(layer: Any, x: Any, weight: Any, *operands: Any) -> Any:
    (packed,) = primitive.run(layers.Pack(layer.core.packing), weight)
    return primitive.run(layer, x, packed, *operands)


def with_packing(jaxpr: Jaxpr, arguments: Sequence[Var], copied_bytes: int) -> Jaxpr:
    """`jaxpr`, in which a `Pack` feeds each layer whose weight is known.

    Winograd's transform makes weights up to four times as large. The layers with the most pixels
    gain the most from it, and get the room first. `copied_bytes` of that are spent already.
    """
    varying = not_fixed(jaxpr, arguments)
    read = {v for eqn in jaxpr.eqns for v in editing.variables(eqn.invars)}
    known = [type_of(v) for v in jaxpr.invars if v not in varying and v in read]
    room = _GROWTH * sum(own.size * own.dtype.itemsize for own in known) - copied_bytes
    candidates: list[tuple[JaxprEqn, Any]] = [
        (eqn, layer)
        for eqn in jaxpr.eqns
        if (layer := any_layer.of(eqn))
        and isinstance(layer.core, layers.Convolution | products.Product)
        and varying.isdisjoint(editing.variables(eqn.invars[1:2]))
    ]
    changes, spent = {}, collections.Counter[int]()
    for form in (Weights.PACKED, Weights.EXPANDED):
        for eqn, layer in sorted(candidates, key=lambda pair: -pair[1].core.uses):
            core = dataclasses.replace(layer.core, weights=form, packed_for=target.current())
            if (packing := core.packing) and (size := 4 * packing.size) <= room + spent[id(eqn)]:
                room, spent[id(eqn)] = room + spent[id(eqn)] - size, size
                run = functools.partial(_run_packed, dataclasses.replace(layer, core=core))
                changes[id(eqn)] = eqn, Replacement(run, eqn.invars)
    return building.replaced(Graph(jaxpr), changes.values())


def _packs(eqn: JaxprEqn) -> bool:
    inner = (own for body in editing.bodies(eqn) for own in body.eqns)
    return isinstance(primitive.chosen(eqn), layers.Pack) or any(map(_packs, inner))


def split(jaxpr: Jaxpr, arguments: Sequence[Var]) -> tuple[list[Var], Jaxpr]:
    """The values to compute ahead, and the program that takes them and then `arguments`."""
    varying = not_fixed(jaxpr, arguments)
    # A value larger than all that it is made from, as a broadcast is, is not worth keeping.
    allowed = {v: type_of(v).size for v in jaxpr.invars if v not in varying}
    for eqn in jaxpr.eqns:
        total = sum(
            allowed.get(a, 0) if isinstance(a, Var) else type_of(a).size for a in eqn.invars
        )
        is_pack = _packs(eqn)
        allowed |= {v: math.inf if is_pack else total for v in eqn.outvars if v not in varying}

    results, inputs = set(editing.variables(jaxpr.outvars)), set(jaxpr.invars)

    def is_kept(variable: Var) -> bool:
        # A result is made anew by each call, so that the caller may donate or delete it.
        is_result = variable in results and variable not in inputs
        return variable in allowed and type_of(variable).size <= allowed[variable] and not is_result

    needed, eqns = dict.fromkeys(editing.variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or any(v in needed and not is_kept(v) for v in eqn.outvars):
            eqns.append(eqn)
            needed |= dict.fromkeys(editing.variables(eqn.invars))
    later = {variable for eqn in eqns for variable in eqn.outvars}
    kept = [v for v in needed if v not in later and v not in varying]
    return kept, editing.build(jaxpr, [*kept, *arguments], eqns[::-1], jaxpr.outvars)


class _Memory:
    """Equal for views of the same memory, which it keeps alive."""

    def __init__(self, view: Any) -> None:
        self._view = view
        self._key = view.ctypes.data, view.shape, view.strides, view.dtype

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Memory) and self._key == other._key


def _key(jaxpr: Jaxpr, variable: Var, producers: Any, weights: dict[Var, Any]) -> Hashable:
    """Equal for values that are computed in the same way from the same weights."""
    eqns: list[JaxprEqn] = []
    seen, inputs, stack = set(), [], [(variable, False)]
    while stack:
        current, is_ready = stack.pop()
        if is_ready:
            eqns.append(producers[current])
        elif current not in seen and current in producers:
            seen.update(producers[current].outvars)
            stack += [
                (current, True),
                *((v, False) for v in editing.variables(producers[current].invars)),
            ]
        elif current not in seen:
            seen.add(current)
            inputs.append(current)
    sources = [weights[v] for v in inputs]
    return (
        identity.Identity(editing.build(jaxpr, inputs, eqns, [variable])),
        *(_Memory(w) if isinstance(w, np.ndarray) else identity.SameObject(w) for w in sources),
    )


def values(
    jaxpr: Jaxpr,
    wanted: Sequence[Var],
    weights: dict[Var, Any],
    store: MutableMapping[Hashable, Any],
) -> list[jax.Array]:
    """The `wanted` variables of `jaxpr`. Those that `store` lacks are computed and added to it."""
    producers = {v: eqn for eqn in jaxpr.eqns for v in eqn.outvars}
    keys = [_key(jaxpr, variable, producers, weights) for variable in wanted]
    found = {key: value for key in keys if (value := store.get(key)) is not None}
    missing = {
        key: variable for key, variable in zip(keys, wanted, strict=True) if key not in found
    }
    new = computed(jaxpr, missing.values(), weights)
    found |= {key: jax.device_put(new[variable]) for key, variable in missing.items()}
    store.update(found)
    return [found[key] for key in keys]
