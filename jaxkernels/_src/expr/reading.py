"""Reads an equation as a step of an elementwise program."""

from collections.abc import Mapping, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jaxkernels._src.expr import operations
from jaxkernels._src.expr.program import Step
from jaxkernels._src.graph.editing import Atom, type_of

_DTYPES = ("float32", "bfloat16", "float16", "bool")


def has_types(eqn: JaxprEqn) -> bool:
    """Whether a kernel's registers can hold all that `eqn` takes and gives."""
    types = (getattr(atom.aval, "dtype", None) for atom in (*eqn.invars, *eqn.outvars))
    return all(str(dtype) in _DTYPES for dtype in types)


def is_elementwise(eqn: JaxprEqn) -> bool:
    """Whether a kernel can compute `eqn`, one element at a time."""
    name = eqn.primitive.name
    return (
        bool(eqn.invars)
        and operations.exists(name, str(getattr(eqn.invars[0].aval, "dtype", None)))
        and has_types(eqn)
        and eqn.params.get("accuracy") is None
        and (name != "select_n" or len(eqn.invars) == 3)
    )


def step(eqn: JaxprEqn, inputs: Sequence[int]) -> Step:
    dtype = str(type_of(eqn.outvars[0]).dtype)
    return Step(eqn.primitive.name, dtype, tuple(inputs), eqn.params.get("y"))


def constant(atom: Atom, producers: Mapping[Var, JaxprEqn]) -> float | None:
    """The value of a scalar that is known when tracing."""
    eqn = producers.get(atom) if isinstance(atom, Var) else None
    known = eqn.invars[0] if eqn and eqn.primitive.name == "convert_element_type" else atom
    if not isinstance(known, Literal) or type_of(known).size != 1 or np.iscomplexobj(known.val):
        return None
    with np.errstate(over="ignore"):
        return float(np.asarray(known.val).astype(type_of(atom).dtype).astype(float).item())
