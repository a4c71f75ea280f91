"""Joins a depthwise convolution with the 1x1 layers before and after it."""

import collections
import functools
from collections.abc import Sequence

from jax.extend.core import Jaxpr, JaxprEqn

from jaxkernels._src.expr.program import Operand
from jaxkernels._src.graph import editing, flattening
from jaxkernels._src.native import primitive
from jaxkernels._src.ops.conv import layers


def _convolution(eqn: JaxprEqn | None) -> layers.Convolution | None:
    layer = eqn.params.get("operation") if eqn else None
    return layer if isinstance(layer, layers.Convolution) else None


def joined(jaxpr: Jaxpr) -> Jaxpr:
    """A flat `jaxpr` whose layers have their epilogues, with a `Separable` wherever one pays."""
    readers = (eqn.invars for eqn in jaxpr.eqns)
    uses = collections.Counter(
        v for atoms in (*readers, jaxpr.outvars) for v in editing.variables(atoms)
    )
    producers = editing.producers(jaxpr)

    def feeding(eqn: JaxprEqn) -> JaxprEqn | None:
        """The layer whose only result is the image of `eqn`, and is read by nothing else."""
        source = next(
            (producers.get(v) for v in editing.variables(eqn.invars[:1]) if uses[v] == 1), None
        )
        earlier, later = _convolution(source), _convolution(eqn)
        if not (earlier and later) or earlier.problem.output_shape != later.problem.input_shape:
            return None
        is_plain = (
            earlier.epilogue.dtypes == ["float32"]
            and Operand.TENSOR not in earlier.epilogue.operands
        )
        return source if is_plain else None

    blocks: dict[int, tuple[layers.Separable, list[JaxprEqn]]] = {}
    taken: set[int] = set()
    for eqn in reversed(jaxpr.eqns):
        if id(eqn) in taken or not (middle := feeding(eqn)):
            continue
        options: Sequence[tuple[JaxprEqn | None, ...]] = (
            (feeding(middle), middle, eqn),
            (None, middle, eqn),
            (middle, eqn, None),
        )
        for parts in options:
            block = layers.Separable(tuple(map(_convolution, parts)))
            if block.plan():
                blocks[id(eqn)] = block, [part for part in parts if part]
                taken.update(map(id, parts))
                break
    builder = flattening.Builder(jaxpr)
    for eqn in jaxpr.eqns:
        if id(eqn) in blocks:
            block, (first, *others) = blocks[id(eqn)]
            arguments = [*first.invars, *(atom for part in others for atom in part.invars[1:])]
            builder.replace(eqn, functools.partial(primitive.run, block), *arguments)
        else:
            builder.keep(eqn)
    return builder.finish()
