"""Takes Flax NNX objects into a trace, and carries the changes made to them out of it."""

import dataclasses
import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

import jax
from flax import errors, nnx

from jaxkernels._src.graph import identity

# Names the context in which Flax matches the objects inside the function with those outside.
_TAG = "jaxkernels.accelerate"


def is_object(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def is_forbidden_write(error: Exception) -> bool:
    """Whether Flax has stopped a trace from changing an object that was made outside it."""
    return isinstance(error, errors.TraceContextError) or "different trace level" in str(error)


def _replaced(tree: Any, is_wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda x: function(x) if is_wanted(x) else x, tree, is_leaf=is_wanted)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Split:
    graph: Any = dataclasses.field(metadata={"static": True})
    state: Any


def _split(tree: Any) -> Any:
    with nnx.split_context(_TAG) as context:
        return _replaced(tree, is_object, lambda node: _Split(*context.split(node)))


def _merged(tree: Any, *, inner: bool) -> Any:
    with nnx.merge_context(_TAG, inner) as context:
        return _replaced(
            tree, lambda x: isinstance(x, _Split), lambda x: context.merge(x.graph, x.state)
        )


def _contents(node: Any) -> tuple[Any, ...]:
    """Equal before and after a call that has not changed `node`."""
    leaves, structure = jax.tree.flatten(nnx.split(node))
    return structure, *map(identity.SameObject, leaves)


def as_pytrees(inputs: Any) -> Any:
    """What `outside` passes on."""
    with nnx.update_context(_TAG):
        return _split(inputs)


def inside(function: Callable[..., Any], inputs: Any) -> Any:
    """In a trace, `function(*inputs)` and the objects that it has changed, as plain pytrees."""
    with nnx.update_context(_TAG):
        # Flax expects the objects to have been split under this context, though it needs none.
        _split(())
        # The state is copied, since Flax lets a variable change only in the trace that made it.
        inputs = _merged(jax.tree.map(lambda leaf: leaf, inputs), inner=True)
        given = objects(inputs)
        before = [*map(_contents, given)]
        result = function(*inputs)
        # Flax refuses any write to a module that a `jit` closes over, even of the same values.
        changed = [x for x, old in zip(given, before, strict=True) if _contents(x) != old]
        return _split((changed, result))


def outside(run: Callable[[Any], Any], inputs: Any) -> Any:
    """The result of `run`, which calls `inside` on `inputs`. Their objects get the changes."""
    with nnx.update_context(_TAG):
        return _merged(run(_split(inputs)), inner=False)[1]


def call(trace: Callable[[Callable[[], Any]], Any], fun: Any, args: Any, kwargs: Any) -> Any:
    """`trace(lambda: fun(*args, **kwargs))`, with changes to NNX objects kept."""
    while type(fun) is functools.partial:
        fun, args, kwargs = fun.func, (*fun.args, *args), fun.keywords | kwargs
    # A module that is called, or whose method is, is an argument like the others.
    if isinstance(fun, nnx.Module):
        fun, args = type(fun).__call__, (fun, *args)
    elif isinstance(fun, types.MethodType) and isinstance(fun.__self__, nnx.Module):
        fun, args = fun.__func__, (fun.__self__, *args)

    def function(args: Any, kwargs: Any) -> Any:
        return fun(*args, **kwargs)

    try:
        if not objects((args, kwargs)):
            return trace(lambda: function(args, kwargs))
        return outside(lambda inputs: trace(lambda: inside(function, inputs)), (args, kwargs))
    except Exception as error:
        if is_forbidden_write(error):
            error.add_note("An accelerated function may change only the NNX objects passed to it.")
        raise


def taken_apart(roots: list[Any]) -> tuple[Callable[[list[Any]], Any], list[Any], list[Any]]:
    """A function that makes new `roots` from leaves, their leaves now, and the objects in them."""
    nodes = [node for _, node in nnx.iter_graph(roots) if is_object(node)]
    # To Flax a bound method is an opaque value, which would go on reading the original module.
    methods = [
        (node, name, value)
        for node in nodes
        for name, value in (vars(node) if isinstance(node, nnx.Pytree) else {}).items()
        if isinstance(value, types.MethodType) and any(value.__self__ is n for n in nodes)
    ]
    graph, state = nnx.split([roots, [[node, method.__self__] for node, _, method in methods]])
    tree: Any
    leaves, tree = jax.tree.flatten(state)

    def merge(leaves: list[Any]) -> Any:
        roots, pairs = nnx.merge(graph, tree.unflatten(leaves))
        for (node, owner), (_, name, method) in zip(pairs, methods, strict=True):
            setattr(node, name, types.MethodType(method.__func__, owner))
        return roots

    return merge, leaves, nodes


def objects(tree: Any) -> list[Any]:
    """The NNX objects in `tree`. JAX cannot flatten a dictionary whose keys do not sort."""
    leaves = jax.tree.leaves(tree, lambda x: is_object(x) or type(x) is dict)
    nested = (objects([*leaf.values()]) for leaf in leaves if type(leaf) is dict)
    return [*filter(is_object, leaves), *itertools.chain(*nested)]
