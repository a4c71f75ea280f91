"""What every operator's call goes through: a `jit` of its own, sharding, and `implementation`.

`native/choice.py` decides between a native kernel and XLA. `pallas/backends.py` runs the Pallas
kernel that a caller names. A backend that is named either runs or raises: none falls back.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxkernels._src import arguments, autodiff

Kernel = Callable[..., jax.Array]
_Result = TypeVar("_Result")

_IMPLEMENTATIONS = (None, "xla", "native", "pallas", "interpret_gpu", "interpret_tpu")


def operator(
    name: str, compute: Callable[..., _Result], *, batched_like: int = 0
) -> Callable[..., _Result]:
    """Jits `compute(spec, *arrays)` under `name`, which profiles and HLO dumps then show.

    On a mesh with explicit axes, the results are sharded like `arrays[batched_like]`.
    """

    def call(spec: object, *arrays: Any) -> Any:
        kernel = functools.partial(compute, spec)
        # jax.disable_jit and jax_debug_nans bypass the jit, which would convert NumPy arrays.
        arrays = jax.tree.map(jnp.asarray, arrays)
        # Under shard_map, the gradient of an argument that all devices share is added up across
        # them, at the point where the argument is marked as varying. Marking it now, before it is
        # broadcast, makes them exchange one value per channel for a bias, not a whole image.
        arrays = autodiff.varying_alike(arrays)
        # Ask the mesh, not whether an array is sharded: inside `vmap`, an array that is sharded
        # along the mapped axis looks unsharded.
        for mesh in (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)):
            if mesh.explicit_axes:
                like = jax.typeof(arrays[batched_like]).sharding
                return _on_automatic_axes(kernel, mesh, like, *arrays)
        return kernel(*arrays)

    call.__name__ = call.__qualname__ = name
    return jax.jit(call, static_argnums=0)


def _on_automatic_axes(kernel: Callable[..., Any], mesh: Any, like: Any, *arrays: Any) -> Any:
    """`kernel(*arrays)`, partitioned by the compiler, with results sharded as `like` is."""

    def sharding(result: Any) -> jax.NamedSharding:
        pieces = [
            math.prod(mesh.shape[name] for name in jax.tree.leaves(names)) for names in like.spec
        ]
        # A result of another rank shares only its first axis, the batch, with `like`.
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
        return automatic(*jax.tree.map(_on_the_mesh, arrays))


def _on_the_mesh(x: jax.Array) -> jax.Array:
    """Puts a float array that has no mesh, such as a NumPy argument, on the current one.

    Any arithmetic does that. Otherwise `auto_axes` could not give the array a sharded gradient.
    """
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return x * 1 if is_float and jax.typeof(x).sharding.mesh.empty else x


def by_platform(*arrays: Any, default: Callable[..., _Result], **forms: Any) -> _Result:
    """Runs the `cpu`, `gpu` or `tpu` form, by the platform that the program is compiled for."""
    # So that the other forms need not handle empty arrays.
    if any_empty(arrays):
        return default(*arrays)
    if "gpu" in forms:
        forms["cuda"] = forms["rocm"] = forms.pop("gpu")
    result: _Result = lax.platform_dependent(*arrays, **forms, default=default)
    return result


def parse_implementation(operator: str, implementation: object, *others: str) -> str | None:
    """Checks `implementation` for an operator that has XLA's form and the backends in `others`.

    Those are `"native"` and `"pallas"`. The latter also admits the names of Pallas's interpreters.
    """
    name: str | None = arguments.choice("implementation", implementation, _IMPLEMENTATIONS)
    if name is None:
        return None
    backend = "pallas" if name.startswith("interpret_") else name
    if backend not in ("xla", *others):
        refuse(operator, name, f"it has no {backend.replace('pallas', 'Pallas')} kernel")
    return name


def partitions(ctx: Any) -> int:
    """In a lowering rule, the number of devices over which the compiler would split the call."""
    axes = ctx.module_context.axis_context
    # Inside `shard_map` there is a mesh, and the compiler splits only over its non-manual axes.
    if hasattr(axes, "manual_axes"):
        return math.prod(n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes)
    count: int = axes.num_devices
    return count


def any_empty(arrays: Any) -> bool:
    return any(0 in array.shape for array in jax.tree.leaves(arrays))


def refuse(operator: str, implementation: str, reason: str) -> NoReturn:
    raise NotImplementedError(
        f"{operator} cannot run with implementation={implementation!r}: {reason}. "
        "None and 'xla' always run"
    )
