"""Compiles a prepared function with the work on its weights done ahead, in any program."""

import collections
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, Primitive, Var, new_jaxpr_eqn
from jax.interpreters import mlir

from jaxkernels._src.accelerate import folding
from jaxkernels._src.graph import deferred, editing
from jaxkernels._src.native import primitive


class _Array:
    """An array as a primitive's parameter. JAX's caches do not keep a callable one alive."""

    def __init__(self, array: Any, aval: Any) -> None:
        self._array, self.aval = array, aval

    def __call__(self) -> Any:
        return self._array


# A constant. JAX turns an ordinary one into an argument, whose value no lowering rule can see.
_weight_p = Primitive("prepared_weight")
_weight_p.def_impl(lambda *, array: jax.device_put(array()))
_weight_p.def_abstract_eval(lambda *, array: array.aval)
mlir.register_lowering(_weight_p, lambda ctx, *, array: [mlir.ir_constant(array())])


class Packer:
    """Its programs share the packed weights that they have in common."""

    def __init__(self, rewrite: Callable[..., Jaxpr], copied_bytes: int) -> None:
        self.rewrite, self._copied_bytes = rewrite, copied_bytes
        self._values: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()

    def on_kernels(self, jaxpr: Jaxpr, count: int) -> Jaxpr:
        """`jaxpr`, whose first `count` inputs are weights, with kernels that read them packed."""
        return self.rewrite(jaxpr, jaxpr.invars[count:], self._copied_bytes)

    def fold(self, jaxpr: Jaxpr, weights: Sequence[Any]) -> tuple[list[Any], Jaxpr]:
        """What follows from `weights` alone, and the program that takes that in their place."""
        with jax.core.eval_context():
            whole = self.on_kernels(jaxpr, len(weights))
            primitive.compile_ahead(whole)
            wanted, rest = folding.split(whole, whole.invars[len(weights) :])
            found: dict[Hashable, Any] = {}
            store = collections.ChainMap(found, self._values)
            known = dict(zip(whole.invars, weights, strict=False))
            values = folding.values(whole, wanted, known, store)
        # Storing an entry again would give it a second key, and keys cannot be compared at exit.
        for key, value in found.items():
            self._values.setdefault(key, value)
        return values, rest

    def call(self, jaxpr: Jaxpr, weights: Sequence[Any], *args: Any) -> list[Any]:
        """Evaluates `jaxpr` in a way that can be transformed, and is folded when it is lowered."""
        # As one equation, so that no part of it is deferred apart from the weights.
        whole = jax.jit(lambda *inputs: editing.evaluate(jaxpr, *inputs))
        arrays = [_Array(w, v.aval) for w, v in zip(weights, jaxpr.invars, strict=False)]
        results: list[Any] = deferred.call(
            self._rewrite, lambda: whole(*(_weight_p.bind(array=a) for a in arrays), *args)
        )
        return results

    def _rewrite(self, jaxpr: Jaxpr) -> Jaxpr:
        weights = {
            e.outvars[0]: e.params["array"]() for e in jaxpr.eqns if e.primitive is _weight_p
        }
        if not weights:
            return self.rewrite(jaxpr)
        others = [eqn for eqn in jaxpr.eqns if eqn.primitive is not _weight_p]
        opened = editing.build(jaxpr, [*weights, *jaxpr.invars], others, jaxpr.outvars)
        values, rest = self.fold(opened, [*weights.values()])
        eqns = [*map(_defining, rest.invars, values), *rest.eqns]
        return editing.build(rest, rest.invars[len(values) :], eqns, rest.outvars)


def _defining(variable: Var, value: Any) -> Any:
    params, source = {"array": _Array(value, variable.aval)}, source_info_util.new_source_info()
    return new_jaxpr_eqn([], [variable], _weight_p, params, frozenset(), source)
