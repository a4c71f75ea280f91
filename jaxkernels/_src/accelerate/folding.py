"""Does once, ahead of the calls, the part of a program that depends on its weights alone.

A normalisation is not multiplied into the weights. Its vectors are computed here and applied by the
convolution's epilogue, so that a scale of 0 or an infinity gives what the program as written does.
"""

import dataclasses
import functools
import math
from collections.abc import Hashable, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Var

from jaxkernels._src.expr import layer as any_layer
from jaxkernels._src.graph import building, editing, identity
from jaxkernels._src.graph.building import Replacement
from jaxkernels._src.graph.equations import type_of
from jaxkernels._src.graph.indexed import Graph
from jaxkernels._src.native import primitive, target
from jaxkernels._src.ops.conv import layers
from jaxkernels._src.ops.conv import plan as plans
from jaxkernels._src.ops.conv.native import regions
from jaxkernels._src.ops.conv.native.packing import Packing, Weights

# What the packed weights may take, over the size of the weights.
_GROWTH = 2.3


def _varying(jaxpr: Jaxpr, arguments: Sequence[Var]) -> set[Var]:
    after_effects = [variable for eqn in jaxpr.eqns if eqn.effects for variable in eqn.outvars]
    return editing.depending_on(jaxpr, [*arguments, *after_effects])


def _packing(layer: layers.Convolution) -> Packing | None:
    return plans.packing(layer.problem, layer.plan)


def _bytes(packing: Packing | None) -> int:
    return 4 * packing.size if packing else 0


def _run_packed(layer: Any, x: Any, weight: Any, *operands: Any) -> Any:
    packing = _packing(layer.core)
    assert packing is not None
    return primitive.run(layer, x, *primitive.run(layers.Pack(packing), weight), *operands)


def with_packing(jaxpr: Jaxpr, arguments: Sequence[Var], copied_bytes: int) -> Jaxpr:
    """`jaxpr`, in which a `Pack` feeds each convolution whose weight is known.

    Winograd's transform makes weights up to four times as large. The layers with the most pixels
    gain the most from it, and get the room first. `copied_bytes` of that are spent already.
    """
    varying = _varying(jaxpr, arguments)
    known = [v for v in jaxpr.invars if v not in varying]
    room = _GROWTH * sum(type_of(v).size * type_of(v).dtype.itemsize for v in known) - copied_bytes
    candidates = {
        number: own.core
        for number, eqn in enumerate(jaxpr.eqns)
        if (own := any_layer.of(eqn))
        and isinstance(own.core, layers.Convolution)
        and varying.isdisjoint(editing.variables(eqn.invars[1:2]))
    }
    packed: dict[int, layers.Convolution] = {}
    spent = dict.fromkeys(candidates, 0)
    for form in (Weights.PACKED, Weights.EXPANDED):
        for number in sorted(candidates, key=lambda n: -regions.pairs(candidates[n].problem)):
            layer = dataclasses.replace(
                candidates[number], weights=form, packed_for=target.current()
            )
            if 0 < (size := _bytes(_packing(layer))) <= room + spent[number]:
                room += spent[number] - size
                packed[number], spent[number] = layer, size
    changes = [
        (
            eqn,
            Replacement(
                functools.partial(
                    _run_packed, dataclasses.replace(any_layer.of(eqn), core=packed[number])
                ),
                eqn.invars,
            ),
        )
        for number, eqn in enumerate(jaxpr.eqns)
        if number in packed
    ]
    return building.replaced(Graph(jaxpr), changes)


def split(jaxpr: Jaxpr, arguments: Sequence[Var]) -> tuple[list[Var], Jaxpr]:
    """The values to compute ahead, and the program that takes them and then `arguments`."""
    varying = _varying(jaxpr, arguments)
    # A value larger than all that it is made from, as a broadcast is, is not worth keeping.
    allowed = {v: type_of(v).size for v in jaxpr.invars if v not in varying}
    for eqn in jaxpr.eqns:
        total = sum(
            allowed.get(a, 0) if isinstance(a, Var) else type_of(a).size for a in eqn.invars
        )
        is_pack = isinstance(eqn.params.get("operation"), layers.Pack)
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
    computed = {variable for eqn in eqns for variable in eqn.outvars}
    kept = [v for v in needed if v not in computed and v not in varying]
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
    found |= {key: jax.device_put(weights[v]) for key, v in missing.items() if v in weights}
    missing = {key: variable for key, variable in missing.items() if key not in found}
    if missing:
        pure = [eqn for eqn in jaxpr.eqns if not eqn.effects]
        program = editing.pruned(editing.build(jaxpr, weights, pure, [*missing.values()]))
        results = jax.jit(functools.partial(editing.evaluate, program))(*weights.values())
        found |= zip(missing, results, strict=True)
    store.update(found)
    return [found[key] for key in keys]
