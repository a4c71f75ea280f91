"""Computes once what a program writes twice, as `x.mean()` beside `x.var()` does.

XLA would do so too, but only after our kernels have each taken one of the copies.
"""

from collections.abc import Hashable

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.graph import flattening, identity, views

# What the statistics of a normalisation are made of.
_PLAIN = views.MOVES | {"reduce_sum", "convert_element_type", "div", "sub", "mul", "square"}


def shared(jaxpr: Jaxpr) -> Jaxpr:
    builder = flattening.Builder(jaxpr)
    known: dict[Hashable, JaxprEqn] = {}
    for eqn in jaxpr.eqns:
        if eqn.primitive.name in _PLAIN:
            inputs = (identity.of_atom(builder.read(atom)) for atom in eqn.invars)
            first = known.setdefault((identity.of_operation(eqn), *inputs), eqn)
            if first is not eqn:
                builder.define(eqn.outvars, first.outvars)
                continue
        builder.keep(eqn)
    return builder.finish()
