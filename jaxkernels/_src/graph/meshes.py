"""Meshes with explicit axes, on which an array's type says how the devices share it."""

from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, jaxprs_in_params

from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.graph.equations import Atom, types_of

_CONTROL_FLOW = "cond", "jit", "remat2", "scan", "while"


def spans_devices(aval: Any) -> bool:
    mesh = aval.sharding.mesh
    return any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)


def _names_axes(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and any(aval.sharding.spec)


def is_explicitly_sharded(aval: Any) -> bool:
    """Whether a kernel, whose results name no axis of the mesh, cannot stand in for this type."""
    return spans_devices(aval) or _names_axes(aval)


def unsharded(flat: Jaxpr) -> Jaxpr:
    """On a mesh of one device, the same program with no axis in the types of its inner values."""
    sharded = [aval for eqn in flat.eqns for aval in types_of(eqn) if _names_axes(aval)]
    if not sharded or any(map(spans_devices, sharded)):
        return flat
    return _unsharded(flat, keeps_signature=True)


def _whole(value: Any) -> Any:
    """A sharding or a type without the mesh's axes. Anything else stays as it is."""
    if isinstance(value, jax.NamedSharding):
        return value.update(spec=jax.P(*[None] * len(value.spec)))
    return value.update(sharding=_whole(value.sharding)) if _names_axes(value) else value


def _unsharded(flat: Jaxpr, *, keeps_signature: bool = False) -> Jaxpr:
    inputs = [*flat.constvars, *flat.invars]
    new_inputs = inputs if keeps_signature else [Var(_whole(v.aval)) for v in inputs]
    eqns: list[JaxprEqn] = []
    known: dict[Var, Atom] = {}

    def typed(atom: Atom, aval: Any) -> Atom:
        if not (_names_axes(aval) or _names_axes(atom.aval)):
            return atom
        with jax.sharding.use_abstract_mesh(aval.sharding.mesh):
            *_, move = jax.make_jaxpr(lambda x: jax.reshard(x, aval.sharding))(atom.aval).eqns
        eqns.append(move.replace(invars=[atom]))
        result: Atom = move.outvars[0]
        return result

    def define(old: Iterable[Var], new: Iterable[Var]) -> None:
        known.update((v, typed(own, _whole(v.aval))) for v, own in zip(old, new, strict=True))

    def read(atom: Atom) -> Atom:
        return known[atom] if isinstance(atom, Var) else Literal(atom.val, _whole(atom.aval))

    define(inputs, new_inputs)
    for eqn in flat.eqns:
        name = eqn.primitive.name
        if name == "reshard":
            known[eqn.outvars[0]] = read(eqn.invars[0])
            continue
        # A program that we do not look into expects the types for which it was traced.
        if name not in _CONTROL_FLOW and (name == "linear_map" or [*jaxprs_in_params(eqn.params)]):
            arguments = [typed(read(atom), atom.aval) for atom in eqn.invars]
            new = eqn.replace(invars=arguments, outvars=[Var(v.aval) for v in eqn.outvars])
        else:
            new = editing.with_bodies(eqn, lambda body: _unsharded(flattening.flattened(body)))
            new = new.replace(
                invars=[*map(read, eqn.invars)],
                outvars=[Var(_whole(v.aval)) for v in eqn.outvars],
                params={
                    key: jax.tree.map(_whole, value) if "sharding" in key else value
                    for key, value in new.params.items()
                },
            )
        eqns.append(new)
        define(eqn.outvars, new.outvars)
    outputs = [typed(read(v), v.aval) if keeps_signature else read(v) for v in flat.outvars]
    count = len(flat.constvars)
    signature = {"constvars": new_inputs[:count], "invars": new_inputs[count:], "outvars": outputs}
    return editing.pruned(flat.replace(**signature, eqns=eqns, debug_info=flat.debug_info))
