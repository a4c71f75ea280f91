"""Carries the changes that a traced function makes to Flax NNX objects out of the trace."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
from flax import nnx

from jaxkernels._src.graph import identity

# Names the context in which Flax matches the objects inside the function with those outside.
_TAG = "jaxkernels.accelerate"


def _is_object(value: Any) -> bool:
    return isinstance(value, nnx.Pytree | nnx.Variable)


def _replaced(tree: Any, is_wanted: Callable[[Any], bool], function: Callable[[Any], Any]) -> Any:
    return jax.tree.map(lambda x: function(x) if is_wanted(x) else x, tree, is_leaf=is_wanted)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Split:
    graph: Any = dataclasses.field(metadata={"static": True})
    state: Any


def _split(tree: Any) -> Any:
    with nnx.split_context(_TAG) as context:
        return _replaced(tree, _is_object, lambda node: _Split(*context.split(node)))


def _merged(tree: Any, *, inner: bool) -> Any:
    with nnx.merge_context(_TAG, inner) as context:
        return _replaced(
            tree, lambda x: isinstance(x, _Split), lambda x: context.merge(x.graph, x.state)
        )


def _contents(node: Any) -> tuple[Any, ...]:
    """Equal before and after a call that has not changed `node`."""
    leaves, structure = jax.tree.flatten(nnx.split(node))
    return structure, *map(identity.SameObject, leaves)


def call(run: Callable[[Callable[[], Any]], Any], fun: Any, args: Any, kwargs: Any) -> Any:
    """`run(lambda: fun(*args, **kwargs))`, where `run` traces, with changes to NNX objects kept."""
    # A module that is called, or whose method is, is an argument like the others.
    owner = getattr(fun, "__self__", fun)
    module = owner if isinstance(owner, nnx.Module) else None
    method: Any = getattr(fun, "__func__", type(fun).__call__)
    if not _objects((module, args, kwargs)):
        return run(lambda: fun(*args, **kwargs))

    def pure(inputs: Any) -> Any:
        module, args, kwargs = inputs = _merged(inputs, inner=True)
        objects = _objects(inputs)
        before = [*map(_contents, objects)]
        result = fun(*args, **kwargs) if module is None else method(module, *args, **kwargs)
        # Flax refuses any write to a module that a `jit` closes over, even of the same values.
        changed = [x for x, old in zip(objects, before, strict=True) if _contents(x) != old]
        return _split((changed, result))

    with nnx.update_context(_TAG):
        inputs = _split((module, args, kwargs))
        # The state is copied, since Flax lets a variable change only in the trace that made it.
        outputs = run(lambda: pure(jax.tree.map(lambda leaf: leaf, inputs)))
        # Merging writes the changes into the caller's objects.
        return _merged(outputs, inner=False)[1]


def _objects(tree: Any) -> list[Any]:
    """The NNX objects in `tree`. JAX cannot flatten a dictionary whose keys do not sort."""
    leaves = jax.tree.leaves(tree, lambda x: _is_object(x) or type(x) is dict)
    nested = (_objects([*leaf.values()]) for leaf in leaves if type(leaf) is dict)
    return [*filter(_is_object, leaves), *itertools.chain(*nested)]
