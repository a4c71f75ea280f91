"""`jaxkernels.accelerate` for functions that change NNX modules."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import jax
from flax import nnx

from jaxkernels._src.accelerate import api
from jaxkernels._src.jaxprs import identity

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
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


def accelerate(fun: Callable[_P, _Result]) -> Callable[_P, _Result]:
    """As `jaxkernels.accelerate`, and changes to the NNX objects among the arguments are kept.

    It is to that function what `nnx.jit` is to `jax.jit`. A training step needs it, since that
    updates the parameters, the batch statistics and the optimizer in place.

    Args:
      fun: a function that takes modules, optimizers or other NNX objects, or a module itself.

    Returns:
      A function with the same signature, results and effects on its arguments.

    Examples:
      >>> import jax.numpy as jnp
      >>> from flax import nnx
      >>> import jaxkernels.nnx
      >>> norm = nnx.BatchNorm(3, momentum=0.5, rngs=nnx.Rngs(0))
      >>> step = nnx.jit(jaxkernels.nnx.accelerate(lambda norm, x: norm(x)))
      >>> _ = step(norm, jnp.ones((4, 3)))
      >>> norm.mean[...].tolist()
      [0.5, 0.5, 0.5]
    """
    if not callable(fun):
        raise TypeError(f"accelerate takes a function, got {type(fun).__name__}")
    # A module that is called, or whose method is, is an argument like the others.
    owner = getattr(fun, "__self__", fun)
    module = owner if isinstance(owner, nnx.Module) else None
    call: Any = getattr(fun, "__func__", type(fun).__call__)

    @api.accelerate
    def pure(inputs: Any) -> Any:
        module, args, kwargs = inputs = _merged(inputs, inner=True)
        objects = [*filter(_is_object, jax.tree.leaves(inputs, _is_object))]
        before = [*map(_contents, objects)]
        result = fun(*args, **kwargs) if module is None else call(module, *args, **kwargs)
        # Flax refuses any write to a module that a `jit` closes over, even of the same values.
        changed = [x for x, old in zip(objects, before, strict=True) if _contents(x) != old]
        return _split((changed, result))

    @functools.wraps(fun, updated=())
    def accelerated(*args: _P.args, **kwargs: _P.kwargs) -> _Result:
        with nnx.update_context(_TAG):
            # Merging writes the changes into the caller's objects.
            result: _Result = _merged(pure(_split((module, args, kwargs))), inner=False)[1]
        return result

    return accelerated
