"""Takes jaxprs apart and puts them together again, without tracing what stays as it is."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, jaxprs_in_params

from jaxkernels._src.graph.equations import Atom, type_of

Rewrite: TypeAlias = Callable[[Jaxpr], Jaxpr]

# JAX's newer custom derivatives and `remat` are this primitive, which expands to plain ones.
HIGH_LEVEL = "call_hi_primitive"
# For each primitive that runs programs of its own, the parameters that hold them.
_BODIES = {
    "jit": ("jaxpr",),
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "eval_jaxpr": ("call_jaxpr",),
    "remat2": ("jaxpr",),
    "shard_map": ("jaxpr",),
}


def shapes(atoms: Iterable[Atom]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(a.shape, a.dtype) for a in map(type_of, atoms))


def variables(atoms: Iterable[Atom]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def build(like: Jaxpr, inputs: Iterable[Var], eqns: Iterable[JaxprEqn], outputs: Any) -> Jaxpr:
    """A jaxpr without constants, which error messages attribute to the function behind `like`."""
    eqns = list(eqns)
    effects = frozenset().union(*(eqn.effects for eqn in eqns))
    return Jaxpr([], list(inputs), outputs, eqns, effects, like.debug_info.with_unknown_names())


def with_equations(jaxpr: Jaxpr, eqns: Sequence[JaxprEqn]) -> Jaxpr:
    result: Jaxpr = jaxpr.replace(eqns=eqns)
    return result


def opened(closed: Any) -> tuple[Jaxpr, Sequence[Any]]:
    """A jaxpr and the values of its constants. Older JAX keeps the two in a wrapper."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def trace(function: Callable[..., Any], *args: Any) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of `function`, which takes the returned constants ahead of `args`."""
    jaxpr, constants = opened(jax.make_jaxpr(function)(*args))
    inputs = *jaxpr.constvars, *jaxpr.invars
    debug_info = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(constvars=[], invars=inputs, debug_info=debug_info), list(constants)


def trace_results(
    function: Callable[..., Any], *args: Any
) -> tuple[Jaxpr, list[Any], Callable[[Sequence[Any]], Any]]:
    """`trace`, and a function that makes what `function` returns from the jaxpr's results.

    Leaves that are not computed, such as names and flags, are put back as they are.
    """
    trees: list[Any] = []
    others: dict[int, Any] = {}

    def computed(*args: Any) -> list[Any]:
        leaves, tree = jax.tree.flatten(function(*args))
        trees.append(tree)
        others.update((i, x) for i, x in enumerate(leaves) if not isinstance(x, jax.core.Tracer))
        return [leaf for i, leaf in enumerate(leaves) if i not in others]

    def rebuild(results: Sequence[Any]) -> Any:
        values, tree = iter(results), trees[0]
        return tree.unflatten(
            others[i] if i in others else next(values) for i in range(tree.num_leaves)
        )

    return *trace(computed, *args), rebuild


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return list(jax.core.eval_jaxpr(jaxpr, (), *args))


def expanded(jaxpr: Jaxpr) -> Jaxpr:
    """`jaxpr` with plain calls in place of JAX's high-level primitives, inside loops too."""
    if not _has_high_level(jaxpr):
        return jaxpr
    function = jax.jit(functools.partial(evaluate, jaxpr), keep_unused=True)
    plain, constants = opened(function.trace(*map(type_of, jaxpr.invars)).lojax.jaxpr)
    return jaxpr if constants else plain


def _has_high_level(jaxpr: Jaxpr) -> bool:
    inner = (body for eqn in jaxpr.eqns for body in bodies(eqn))
    names = (eqn.primitive.name for eqn in jaxpr.eqns)
    return HIGH_LEVEL in names or any(map(_has_high_level, inner))


def _body_names(eqn: JaxprEqn) -> list[str]:
    return [name for name in _BODIES.get(eqn.primitive.name, ()) if name in eqn.params]


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """The programs that a call, a loop or a conditional runs."""
    found = jax.tree.leaves([eqn.params[name] for name in _body_names(eqn)])
    return [opened(body)[0] for body in found]


def with_bodies(eqn: JaxprEqn, rewrite: Rewrite) -> JaxprEqn:
    """`eqn`, with each of its `bodies` rewritten."""

    def rewritten(body: Any) -> Any:
        if isinstance(body, Jaxpr):
            return rewrite(body)
        return ClosedJaxpr(rewrite(body.jaxpr), body.consts)

    changed = {name: jax.tree.map(rewritten, eqn.params[name]) for name in _body_names(eqn)}
    return eqn.replace(params=eqn.params | changed) if changed else eqn


def is_pure(eqn: JaxprEqn) -> bool:
    """Whether it does nothing but give the same results for the same arguments."""
    # XLA's own generator has a state, for which JAX declares no effect.
    if eqn.effects or eqn.primitive.name == "rng_uniform":
        return False
    return all(is_pure(own) for body in jaxprs_in_params(eqn.params) for own in body.eqns)


def pruned(jaxpr: Jaxpr) -> Jaxpr:
    """Without the equations whose results nothing uses."""
    used, kept = set(variables(jaxpr.outvars)), []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or not used.isdisjoint(eqn.outvars):
            used.update(variables(eqn.invars))
            kept.append(eqn)
    return with_equations(jaxpr, kept[::-1])


def depending_on(jaxpr: Jaxpr, inputs: Iterable[Var]) -> set[Var]:
    """`inputs`, and every variable that is computed from one of them."""
    found = set(inputs)
    for eqn in jaxpr.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def scan_places(eqn: JaxprEqn) -> tuple[int, int]:
    """Where what is carried, and what is sliced, start among a scan's inputs."""
    (body,) = bodies(eqn)

    def stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(a.aval.ndim != b.aval.ndim for a, b in zip(outer, inner, strict=True))

    sliced = len(eqn.invars) - stacked(eqn.invars, body.invars)
    return sliced - len(eqn.outvars) + stacked(eqn.outvars, body.outvars), sliced
