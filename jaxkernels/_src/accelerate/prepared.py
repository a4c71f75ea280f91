"""A function with its weights bound, which has a program for each kind of arguments."""

import collections
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state

from jaxkernels._src.accelerate import folding, snapshot
from jaxkernels._src.accelerate.rewrite import layer_by_layer, rewrite
from jaxkernels._src.accelerate.rules import separable
from jaxkernels._src.graph import deferred, editing
from jaxkernels._src.native import primitive

# The programs of so many shapes are kept.
_MAX_PROGRAMS = 512
_config: Any = jax.config  # Its options have no annotations.


def _is_traced(leaf: Any) -> bool:
    """As by `jit`, except that a flag is not, so that the function can branch on it."""
    is_number = isinstance(leaf, int | float | complex | np.generic) and not isinstance(leaf, bool)
    return is_number or isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


@dataclasses.dataclass
class Program:
    """The function as traced for some arguments. Its jaxpr takes `weights` ahead of them."""

    name: str
    jaxpr: Jaxpr
    weights: list[Any]
    rebuild: Callable[[Sequence[Any]], Any]
    folded: Callable[..., Any] | None = None

    @functools.cached_property
    def general(self) -> Any:
        """The form that can be transformed, and run on any device."""
        jaxpr = self.jaxpr
        return self.jit(
            lambda *args: deferred.call(rewrite, lambda: editing.evaluate(jaxpr, *args))
        )

    def jit(self, function: Callable[..., Any]) -> Any:
        function.__name__ = self.name
        return jax.jit(function)

    def on_kernels(self, copied_bytes: int) -> Jaxpr:
        arguments = self.jaxpr.invars[len(self.weights) :]
        layers = layer_by_layer(self.jaxpr, arguments)
        return separable.joined(folding.with_packing(layers, arguments, copied_bytes))


class Prepared:
    """What `jaxkernels.prepare` returns."""

    def __init__(self, fun: Callable[..., Any], weights: tuple[Any, ...]) -> None:
        self.__name__ = getattr(fun, "__name__", type(fun).__name__)
        self._function = snapshot.bound(fun, weights)
        # A NumPy array can be changed in place, so it has had to be copied.
        leaves = jax.tree.leaves(weights)
        self.copied_bytes = sum(leaf.nbytes for leaf in leaves if isinstance(leaf, np.ndarray))
        self._programs: collections.OrderedDict[Hashable, Program] = collections.OrderedDict()
        self._folded: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
        self._lock = threading.RLock()
        with jax.core.eval_context():
            self._untransformed = get_opaque_trace_state()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        program, arrays = self.program(*args, **kwargs)
        is_plain = get_opaque_trace_state() == self._untransformed and not _config.jax_disable_jit
        if is_plain and all(snapshot.is_on_host(a) for a in arrays if isinstance(a, jax.Array)):
            return program.rebuild((program.folded or self._fold(program))(*arrays))
        return program.rebuild(program.general(*program.weights, *arrays))

    def lower(self, *args: Any) -> jax.stages.Lowered:
        """As a jitted function's. The packed weights become constants of the program."""
        program, _ = self.program(*args)
        with jax.core.eval_context():
            folded = program.folded or self._fold(program)

        def run(*args: Any) -> Any:
            return program.rebuild(folded(*filter(_is_traced, jax.tree.leaves(args))))

        lowered: jax.stages.Lowered = program.jit(run).lower(*args)
        return lowered

    def program(self, *args: Any, **kwargs: Any) -> tuple[Program, list[Any]]:
        """The program for these arguments, and those of their leaves that it takes."""
        leaves, tree = jax.tree.flatten((args, kwargs))
        arrays = [leaf for leaf in leaves if _is_traced(leaf)]
        key: Any = (
            tree,
            *(jax.typeof(leaf) if _is_traced(leaf) else (type(leaf), leaf) for leaf in leaves),
            _config.jax_enable_x64,
            _config.jax_default_matmul_precision,
        )
        # Without the lock, so that a new shape does not hold up the calls of the others.
        if program := self._programs.get(key):
            return program, arrays

        def call(*arrays: Any) -> Any:
            given = iter(arrays)
            args, kwargs = jax.tree.unflatten(
                tree, [next(given) if _is_traced(x) else x for x in leaves]
            )
            # A weight that is returned must not be the caller's own array, or our copy of it.
            return jax.tree.map(_computed, self._function()(*args, **kwargs))

        with self._lock:
            if key not in self._programs:
                jaxpr, constants, rebuild = editing.trace_results(call, *arrays)
                weights = [np.asarray(c) if _is_viewable(c) else c for c in constants]
                self._programs[key] = Program(self.__name__, jaxpr, weights, rebuild)
                if len(self._programs) > _MAX_PROGRAMS:
                    self._programs.popitem(last=False)
            return self._programs[key], arrays

    def _fold(self, program: Program) -> Callable[..., Any]:
        with self._lock:
            if program.folded is None and folds(program):
                whole, count = program.on_kernels(self.copied_bytes), len(program.weights)
                primitive.compile_ahead(whole)
                wanted, rest = folding.split(whole, whole.invars[count:])
                weights = dict(zip(whole.invars, program.weights, strict=False))
                values = folding.values(whole, wanted, weights, self._folded)
                compiled = program.jit(lambda *args: editing.evaluate(rest, *args))
                program.folded = functools.partial(compiled, *values)
            elif program.folded is None:
                program.folded = functools.partial(program.general, *program.weights)
            return program.folded


def _computed(leaf: Any) -> Any:
    is_constant = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
    return jax.lax.optimization_barrier(leaf) if is_constant else leaf


def _is_viewable(constant: Any) -> bool:
    is_strong = isinstance(constant, jax.Array) and not jax.typeof(constant).weak_type
    return is_strong and snapshot.is_on_host(constant)


def folds(program: Program) -> bool:
    """Whether the program runs on one CPU device, with weights that are fixed arrays."""
    names = {eqn.primitive.name for eqn in program.jaxpr.eqns}
    are_fixed = all(
        isinstance(w, jax.Array | np.ndarray) and snapshot.is_on_host(w) for w in program.weights
    )
    is_whole = names.isdisjoint({"shard_map", "sharding_constraint"})
    return are_fixed and is_whole and jax.default_backend() == "cpu"
