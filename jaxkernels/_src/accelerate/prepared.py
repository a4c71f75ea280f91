"""A function with its weights bound, which has a program for each kind of arguments."""

import enum
import functools
import itertools
import threading
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr, get_opaque_trace_state

from jaxkernels._src.accelerate import constants, libraries, tracing, watch
from jaxkernels._src.accelerate.packed import Packer
from jaxkernels._src.graph import deferred, editing
from jaxkernels._src.graph.equations import type_of

_config: Any = jax.config  # Its options have no annotations.
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref, jax.core.Tracer)
_FLAGS = (bool, np.bool_, str, enum.Enum)
# Gives the program to run in the place of a traced one.
Edit = Callable[[tracing.Trace], tracing.Trace]


def _is_traced(leaf: Any) -> bool:
    """As by `jit`, except that a flag is not, so that the function can branch on it."""
    if isinstance(leaf, _ARRAYS):
        return True
    return isinstance(leaf, int | float | complex | np.generic) and not isinstance(leaf, _FLAGS)


def _static(leaf: Any) -> tuple[Any, type, Any]:
    """An argument that is not traced, and what else tells it from an equal or an earlier one."""
    if watch.is_scalar(leaf):
        return leaf, type(leaf), None
    name, contents = type(leaf).__name__, watch.Watch(leaf, every_attribute=True)
    # A function may name a global table, which is then watched like any other.
    if isinstance(leaf, types.FunctionType) and not leaf.__closure__:
        contents.note_contents()
    elif contents.has_arrays() or libraries.is_keras_layer(leaf):
        raise TypeError(
            f"`run` got a {name}, which holds arrays but is no pytree. Make it a pytree, as with "
            "`jax.tree_util.register_dataclass`, or pass its arrays"
        )
    if not isinstance(leaf, Hashable):
        raise TypeError(
            f"`run` got a {name}, which is neither an array nor hashable. Make it a pytree, or "
            "immutable, as with `dataclass(frozen=True)`"
        )
    return leaf, type(leaf), contents.fingerprint()


class _Signature(NamedTuple):
    """All of a call but its arrays, for which `leaves` has `None`."""

    tree: Any
    leaves: tuple[Any, ...]
    has_nnx_objects: bool

    def apply(self, function: Callable[..., Any], *arrays: Any) -> Any:
        given = iter(arrays)
        inputs = self.tree.unflatten(leaf[0] if leaf else next(given) for leaf in self.leaves)
        if self.has_nnx_objects:
            return libraries.nnx().inside(lambda args, kwargs: function(*args, **kwargs), inputs)
        return function(*inputs[0], **inputs[1])


class PreparedProgram:
    """The function as traced for some arguments, and its compiled forms."""

    def __init__(self, name: str, trace: tracing.Trace, packer: Packer) -> None:
        self._name, self._packer = name, packer
        self.trace = trace
        self._jaxpr, self._weights, self.rebuild = trace
        self._lock = threading.Lock()
        self.folded: Callable[..., Any] | None = None
        names = {eqn.primitive.name for eqn in self._jaxpr.eqns}
        # Whether the program runs on one CPU device, with weights that are fixed arrays.
        self.can_pack = (
            jax.default_backend() == "cpu"
            and names.isdisjoint({"shard_map", "sharding_constraint"})
            and all(map(constants.is_on_host, self._weights))
            and all(isinstance(v.aval, jax.core.ShapedArray) for v in self._jaxpr.invars)
            and not jax.sharding.get_abstract_mesh().manual_axes
        )

    def on_kernels(self) -> Jaxpr:
        return self._packer.on_kernels(self._jaxpr, len(self._weights))

    def __call__(self, arrays: Sequence[Any], *, is_transformed: bool) -> Any:
        # These find a fault by running one operation at a time, as the user wrote it.
        if _config.jax_disable_jit or _config.jax_debug_nans or _config.jax_debug_infs:
            return self._as_written(*self._weights, *arrays)
        if self.can_pack and is_transformed:
            return self._transformable(*arrays)
        if self.can_pack and all(map(_is_here, arrays)):
            return (self.folded or self._fold())(*arrays)
        return self._unpacked(*self._weights, *arrays)

    def _jit(self, function: Callable[..., Any]) -> Any:
        function.__name__ = self._name
        return jax.jit(function)

    @functools.cached_property
    def _as_written(self) -> Any:
        jaxpr = self._jaxpr
        return self._jit(lambda *args: editing.evaluate(jaxpr, *args))

    @functools.cached_property
    def _unpacked(self) -> Any:
        jaxpr, rewrite = self._jaxpr, self._packer.rewrite
        return self._jit(
            lambda *args: deferred.call(rewrite, lambda: editing.evaluate(jaxpr, *args))
        )

    @functools.cached_property
    def _transformable(self) -> Any:
        call = functools.partial(self._packer.call, self._jaxpr, self._weights)
        return self._jit(lambda *args: call(*args))

    def _fold(self) -> Callable[..., Any]:
        with self._lock:
            if self.folded is None:
                values, rest = self._packer.fold(self._jaxpr, self._weights)
                types = [*map(type_of, self._jaxpr.outvars)]
                compiled = self._jit(
                    lambda *args: [*map(_as_weak, editing.evaluate(rest, *args), types)]
                )
                self.folded = functools.partial(compiled, *values)
            return self.folded


def _as_weak(array: Any, aval: Any) -> Any:
    """`array`, weakly typed if `aval` is. A kernel's results never are."""
    if not getattr(aval, "weak_type", False):
        return array
    params = {"new_dtype": aval.dtype, "weak_type": True, "sharding": None}
    return jax.lax.convert_element_type_p.bind(array, **params)


def _is_here(array: Any) -> bool:
    return not isinstance(array, jax.Array) or array.devices() == {jax.devices("cpu")[0]}


@jax.tree_util.register_static
class _Token:
    """A result without arrays, which `jit` keeps with its trace and returns from every call."""


class _Programs:
    """Makes a program whenever `jit` would trace, so that the key is `jit`'s own."""

    def __init__(
        self,
        name: str,
        fun: Callable[..., Any],
        weights: tuple[Any, ...],
        rewrite: Callable[..., Jaxpr],
        edit: Edit | None,
    ) -> None:
        self._name, self._tracer, self._edit = name, tracing.Tracer(fun, weights), edit
        # An edited program has weights of its own, which the copies must not leave without room.
        self._packer = Packer(rewrite, 0 if edit else self._tracer.snapshot.copied_bytes)
        self._context = jax.jit(lambda: _Token())
        self._lock = threading.RLock()
        # A program lives as long as `jit` remembers its token.
        self.of_token: weakref.WeakKeyDictionary[_Token, PreparedProgram] = (
            weakref.WeakKeyDictionary()
        )

    def find_program(self, signature: _Signature, *arrays: Any) -> _Token:
        static = [leaf[0] for leaf in signature.leaves if leaf]
        call = tracing.Call(signature.apply, [*map(jax.typeof, arrays)], static)
        with self._lock:
            trace = self._tracer.trace(call, self._context.eval_shape())
            trace = self._edit(trace) if self._edit else trace
            self.of_token[token := _Token()] = PreparedProgram(self._name, trace, self._packer)
        return token


class Prepared:
    """What `jaxkernels.prepare` returns."""

    def __init__(
        self,
        fun: Callable[..., Any],
        weights: tuple[Any, ...],
        rewrite: Callable[..., Jaxpr],
        edit: Edit | None = None,
    ) -> None:
        self.__name__ = getattr(fun, "__name__", type(fun).__name__)
        self._programs = _Programs(self.__name__, fun, weights, rewrite, edit)
        self._find = jax.jit(self._programs.find_program, static_argnums=0)
        with jax.core.eval_context():
            self._untransformed = get_opaque_trace_state()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _has_nnx_objects(args, kwargs):
            return libraries.nnx().outside(lambda inputs: self._run(inputs, True), (args, kwargs))
        return self._run((args, kwargs), False)

    def _run(self, inputs: Any, has_nnx_objects: bool) -> Any:
        is_transformed = get_opaque_trace_state() != self._untransformed
        program, arrays = self._program(inputs, has_nnx_objects, is_abstract=is_transformed)
        return program.rebuild(program(arrays, is_transformed=is_transformed))

    def program(self, /, *args: Any, **kwargs: Any) -> tuple[PreparedProgram, list[Any]]:
        """The program for these arguments, and those of their leaves that it takes."""
        if has_nnx_objects := _has_nnx_objects(args, kwargs):
            args, kwargs = libraries.nnx().as_pytrees((args, kwargs))
        return self._program((args, kwargs), has_nnx_objects, is_abstract=True)

    def _program(
        self, inputs: Any, has_nnx_objects: bool, *, is_abstract: bool
    ) -> tuple[PreparedProgram, list[Any]]:
        leaves, tree = jax.tree.flatten(inputs)
        static = tuple(None if _is_traced(leaf) else _static(leaf) for leaf in leaves)
        arrays = [leaf for leaf, fixed in zip(leaves, static, strict=True) if not fixed]
        signature = _Signature(tree, static, has_nnx_objects)
        if is_abstract or _config.jax_disable_jit:
            with jax.disable_jit(False):
                token = self._find.eval_shape(signature, *arrays)
        else:
            # Running the empty program is the quickest way to ask `jit`'s cache.
            token = self._find(signature, *arrays)
        return self._programs.of_token[token], arrays

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        """As a jitted function's. `jax.export` calls it."""
        if _has_nnx_objects(args, kwargs):
            program, _ = self.program(*args, **kwargs)
            changed, _ = program.rebuild(itertools.repeat(None))
            if changed:
                raise TypeError(
                    "a compiled executable cannot change the NNX objects passed to it: pass their "
                    "state, from `nnx.split`, and return the new state"
                )

        def run(*args: Any, **kwargs: Any) -> Any:
            return self(*args, **kwargs)

        def is_static(argument: Any) -> bool:
            return jax.tree_util.all_leaves([argument]) and not _is_traced(argument)

        run.__name__ = self.__name__
        numbers = [number for number, argument in enumerate(args) if is_static(argument)]
        names = [name for name, argument in kwargs.items() if is_static(argument)]
        jitted = jax.jit(run, static_argnums=numbers, static_argnames=names)
        return jitted.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As a jitted function's. The packed weights become constants of the program."""
        lowered: jax.stages.Lowered = self.trace(*args, **kwargs).lower()
        return lowered


def _has_nnx_objects(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if not libraries.has_nnx():
        return False
    others = [value for value in (*args, *kwargs.values()) if not isinstance(value, _ARRAYS)]
    return bool(others and libraries.nnx().objects(others))
