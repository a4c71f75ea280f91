"""Traces a prepared function, and refuses a trace that would give a stale or repeated answer."""

import collections
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr
from jax.interpreters import partial_eval

from jaxkernels._src.accelerate import constants, libraries, watch
from jaxkernels._src.accelerate.snapshot import Snapshot, Weight
from jaxkernels._src.accelerate.watch import MISSING, Change, Watch
from jaxkernels._src.graph import editing

# It is part of `jit`'s key. Under a new value, jitted functions read their closures again.
_attempt = jax.make_user_context(None)
_WITHOUT_STATE = (
    "Call `eval()` on the model before `prepare`, pass `training=False`, or pass the `Rngs`, key "
    "or other state to `run`"
)


class Call(NamedTuple):
    """`apply(function, *arrays)` calls `function` with `static` values and arrays of `types`."""

    apply: Callable[..., Any]
    types: Sequence[Any]
    static: Sequence[Any]


class Trace(NamedTuple):
    """Its jaxpr takes `weights` ahead of the arrays of the call."""

    jaxpr: Jaxpr
    weights: list[Any]
    rebuild: Callable[[Any], Any]

    def constants(self) -> dict[int, Any]:
        values = *self.weights, *(value for _, value in constants.nested(self.jaxpr))
        return {id(value): value for value in values}

    def summary(self) -> list[Hashable]:
        return constants.summary(self.jaxpr, self.weights)


def _changed(what: str) -> ValueError:
    return ValueError(
        f"{what} has changed since `prepare`, which does not keep what closures, globals and "
        "plain objects hold. Pass such arrays and values in `weights`, as pytrees, or prepare again"
    )


def _stateful(what: str) -> ValueError:
    return ValueError(
        f"the prepared function changes {what}, which it also reads, so every call would repeat "
        f"the first. {_WITHOUT_STATE}"
    )


def _global_random_state() -> Hashable:
    state: Any = np.random.get_state()  # noqa: NPY002
    return random.getstate(), state[1].tobytes(), state[2:]


def _computed(leaf: Any) -> Any:
    """A weight that is returned must not be the caller's own array, or our copy of it."""
    is_constant = isinstance(leaf, jax.Array | np.ndarray) and not isinstance(leaf, jax.core.Tracer)
    return jax.lax.optimization_barrier(leaf) if is_constant else leaf


class _Writes:
    """What one call of the function has changed."""

    def __init__(self) -> None:
        self.weights: dict[Weight, Any] = {}
        self.of_user: list[Change] = []
        # Something that it has changed and may have read too, and how many calls would show that.
        self.suspect: tuple[str, int] | None = None


class Tracer:
    """Not for several threads at once."""

    def __init__(self, fun: Callable[..., Any], weights: tuple[Any, ...]) -> None:
        self._store = constants.Store()
        self.snapshot = Snapshot(fun, weights, self._store)
        # The places that the function itself writes to, such as a hook's dictionary or a cache.
        self._scratch: dict[tuple[int, Hashable], Any] = {}
        self._first: dict[Hashable, tuple[Call, Trace]] = {}

    def trace(self, call: Call, context: Hashable) -> Trace:
        """`context` is equal wherever `jit` would reuse a trace for the same arguments."""
        earlier = [c for c in self.snapshot.watch.changes() if not self._is_harmless(c)]
        writes = _Writes()
        try:
            trace = self._trace(call, writes)
        except Exception as error:
            if stale := [change for change in earlier if not self._is_harmless(change)]:
                raise _changed(f"`{stale[0].name}`") from error
            if libraries.has_nnx() and libraries.nnx().is_forbidden_write(error):
                raise ValueError(
                    "the prepared function writes to an NNX object in a closure, a global or a "
                    f"plain object, which no `jit` can do. Pass it in `weights`. {_WITHOUT_STATE}"
                ) from error
            raise
        for owner, key, _, old, new in writes.of_user:
            self._scratch[id(owner), key] = owner
            if old is MISSING or new is MISSING:
                self._scratch[id(owner), MISSING] = owner
        if stale := [change for change in earlier if not self._is_harmless(change)]:
            raise _changed(f"`{stale[0].name}`")
        if writes.weights and self._reads_what_it_changes(call, [*writes.weights]):
            raise _stateful("its state, such as a random stream or batch statistics")
        if writes.suspect and not self._repeats(call, trace, calls=writes.suspect[1]):
            raise _stateful(writes.suspect[0])
        self._compare_with_first(call, trace, context)
        return trace

    def _is_harmless(self, change: Change) -> bool:
        owner, key, _, old, new = change
        resizes = (old is MISSING or new is MISSING) and (id(owner), MISSING) in self._scratch
        is_scratch = resizes or (id(owner), key) in self._scratch
        return is_scratch or self.snapshot.watch.is_bookkeeping(change)

    def _trace(self, call: Call, writes: _Writes, calls: int = 1) -> Trace:
        def function(*arrays: Any) -> Any:
            return jax.tree.map(_computed, self._run(call, arrays, writes, {}, calls))

        jaxpr, weights, rebuild = editing.trace_results(function, *call.types)
        fixed = {*jaxpr.invars[: len(weights)], *(v for v, _ in constants.nested(jaxpr))}
        effect: Any
        for effect in jaxpr.effects:
            if type(effect).__name__ in ("WriteEffect", "AccumEffect") and effect.input in fixed:
                raise _stateful("a `jax.Ref`")
        return Trace(self._store.keep_within(jaxpr), [*map(self._store.keep, weights)], rebuild)

    def _run(
        self, call: Call, arrays: Any, writes: _Writes, others: Mapping[Weight, Any], calls: int = 1
    ) -> Any:
        """Calls the function, with `others` in the place of some weights, and fills `writes`."""
        given = {weight: others.get(weight, weight.value()) for weight in self.snapshot.weights}
        with self.snapshot.opened(given, writes.weights) as function:
            during = Watch((function, call.static), self.snapshot.home).note_contents()
            random_state = _global_random_state()
            try:
                results = [call.apply(function, *arrays) for _ in range(calls)]
            except Exception:
                _refill_modules(during)
                raise
        if during.has_streams() or random_state != _global_random_state():
            writes.suspect = "a random generator or an iterator of Python's or NumPy's", 1
        # Weights with equal contents may be one array.
        weights = collections.defaultdict(list)
        for weight, array in given.items():
            weights[id(array)].append(weight)
        for change in during.changes():
            reads = during.reads[change.name]
            if change.owner in self.snapshot.watch:
                writes.of_user.append(change)
                # A name that is read in one place only is a counter or a log.
                if reads != 1 or Watch(change.old).has_arrays():
                    writes.suspect = writes.suspect or (f"`{change.name}`", 1)
            elif replaced := [(old, new) for old, new in _pairs(change) if id(old) in weights]:
                writes.weights.update((w, new) for old, new in replaced for w in weights[id(old)])
            elif type(change.old) in (int, float) or (reads > 1 and type(change.new) is not bool):
                # Each trace has a model of its own, so only a second call in it can see this.
                writes.suspect = f"`{change.name}`", 2
        return results[-1]

    def _repeats(self, call: Call, trace: Trace, calls: int = 1) -> bool:
        """Whether tracing `call` again gives `trace`."""
        try:
            return self._trace(call, _Writes(), calls).summary() == trace.summary()
        except jax.errors.UnexpectedTracerError:
            return False

    def _reads_what_it_changes(self, call: Call, written: list[Weight]) -> bool:
        """NNX's transformations write all state back, so a write need not be a change."""
        old = [weight.value() for weight in written]

        def function(state: list[Any], *arrays: Any) -> Any:
            writes = _Writes()
            others = dict(zip(written, state, strict=True))
            results = jax.tree.leaves(self._run(call, arrays, writes, others))
            new = [writes.weights.get(weight, others[weight]) for weight in written]
            return new, [result for result in results if isinstance(result, jax.core.Tracer)]

        try:
            jaxpr, fixed = editing.trace(function, old, *call.types)
        except jax.errors.UnexpectedTracerError:
            return True
        jaxpr, known = _without_callbacks(jaxpr), [*fixed, *old]

        def computing(wanted: Sequence[int]) -> tuple[Jaxpr, list[bool]]:
            used = [place in wanted for place in range(len(jaxpr.outvars))]
            return partial_eval.dce_jaxpr(jaxpr, used)

        def changing(places: Sequence[int]) -> list[int]:
            program, needed = computing(places)
            if not any(needed[len(known) :]):
                with jax.core.eval_context():
                    inputs = [value for value, used in zip(known, needed, strict=False) if used]
                    new = zip(places, editing.evaluate(program, *inputs), strict=True)
                return [i for i, value in new if not _are_same(value, old[i])]
            half = len(places) // 2
            return [*changing(places[:half]), *changing(places[half:])] if half else [*places]

        changed = changing(range(len(old)))
        _, needed = computing([*changed, *range(len(old), len(jaxpr.outvars))])
        return any(needed[len(fixed) + i] for i in changed)

    def _compare_with_first(self, call: Call, trace: Trace, context: Hashable) -> None:
        """Some arrays cannot be watched, and show only as the constants of a trace."""
        if context not in self._first:
            # An object among the static values may be changed before the call is repeated.
            if all(map(watch.is_scalar, call.static)):
                self._first[context] = call, trace
            return
        first_call, first = self._first[context]
        old, new = first.constants(), trace.constants()
        dropped = {jax.typeof(old[key]) for key in old.keys() - new.keys()}
        # A table that depends on the shape looks the same, but is the same for the first shape.
        if any(jax.typeof(new[key]) in dropped for key in new.keys() - old.keys()):
            with _attempt(object()):
                if not self._repeats(first_call, first):
                    raise _changed("an array that the function reads")


def _refill_modules(before: Watch) -> None:
    """`nnx.jit` empties a module before it finds that it may not write to it."""
    for owner, key, _, old, new in [*before.changes()]:
        if new is MISSING and libraries.is_nnx_object(owner):
            object.__setattr__(owner, str(key), old)


def _pairs(change: Change) -> Iterator[tuple[Any, Any]]:
    """The leaves that a change has replaced, each with its successor."""
    old, new = jax.tree.leaves(change.old), jax.tree.leaves(change.new)
    if len(old) == len(new):
        for before, after in zip(old, new, strict=True):
            if before is not after and isinstance(after, jax.Array | np.ndarray):
                yield before, after


def _are_same(new: Any, old: Any) -> bool:
    if isinstance(new, jax.core.Tracer) or isinstance(old, jax.core.Tracer):
        return new is old
    return new is old or watch.digest(new) == watch.digest(old)


def _without_callbacks(jaxpr: Jaxpr) -> Jaxpr:
    """A `debug.print` would keep all that it shows alive, as if every result depended on it."""

    def of_equation(eqn: Any) -> Any:
        eqn = editing.with_bodies(eqn, _without_callbacks)
        return eqn.replace(effects={e for e in eqn.effects if "Debug" not in type(e).__name__})

    eqns = [
        of_equation(e) if e.effects else e for e in jaxpr.eqns if "debug" not in e.primitive.name
    ]
    return editing.with_equations(jaxpr, eqns)
