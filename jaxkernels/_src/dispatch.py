"""How a public call reaches a kernel: the inner jit and the platform."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import autodiff

Kernel = Callable[..., jax.Array]
_Result = TypeVar("_Result")


def operator(
    name: str, compute: Callable[..., _Result], *, batched_like: int = 0
) -> Callable[..., _Result]:
    """Jits `compute(spec, *arrays)` under `name`, which profiles and HLO dumps then show.

    The results have the batch of `arrays[batched_like]`.
    """

    def call(spec: object, *arrays: Any) -> Any:
        kernel = functools.partial(compute, spec)
        # Under jax.disable_jit or jax_debug_nans, NumPy arrays arrive as they are.
        arrays = jax.tree.map(jnp.asarray, arrays)
        # Here, or shard_map would send a bias's gradient between devices before it is summed.
        arrays = autodiff.varying_alike(arrays)
        if any(any(jax.typeof(x).sharding.spec) for x in jax.tree.leaves(arrays)):
            return _on_automatic_axes(kernel, jax.typeof(arrays[batched_like]).sharding, *arrays)
        return kernel(*arrays)

    call.__name__ = call.__qualname__ = name
    return jax.jit(call, static_argnums=0)


def _on_automatic_axes(kernel: Callable[..., Any], like: Any, *arrays: Any) -> Any:
    """Leaves explicit mesh axes to the compiler, and shards each result as `like` says."""
    types = [jax.typeof(x).sharding for x in jax.tree.leaves(arrays)]
    mesh = next(sharding.mesh for sharding in types if any(sharding.spec))

    def sharding(result: Any) -> jax.NamedSharding:
        pieces = [
            math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in like.spec
        ]
        # Where ranks differ, only the batch is known to correspond.
        kept = zip(
            like.spec,
            pieces,
            result.shape[: None if len(like.spec) == result.ndim else 1],
            strict=False,
        )
        spec = [names if extent % count == 0 else None for names, count, extent in kept]
        return jax.NamedSharding(mesh, jax.P(*spec))

    plain = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    shardings = jax.tree.map(sharding, jax.eval_shape(kernel, *plain))
    with jax.sharding.use_abstract_mesh(mesh):
        automatic = jax.sharding.auto_axes(kernel, axes=mesh.explicit_axes, out_sharding=shardings)
        return automatic(*arrays)


def by_platform(*arrays: Any, cpu: Kernel, default: Kernel) -> jax.Array:
    """Runs the form for the platform that the program is compiled for."""
    # The CPU forms gather, and there is nothing to gather from an empty array.
    if any(array is not None and 0 in array.shape for array in arrays):
        return default(*arrays)
    result: jax.Array = lax.platform_dependent(*arrays, cpu=cpu, default=default)
    return result
