"""How a public call reaches a kernel: the inner jit, the platform, and `implementation`.

A named backend runs, or gives its reason: none falls back.
"""

import functools
import importlib
import math
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkernels._src import arguments, autodiff

Kernel = Callable[..., jax.Array]
_Result = TypeVar("_Result")

_IMPLEMENTATIONS = (None, "xla", "native", "pallas", "interpret_gpu", "interpret_tpu")
_PREFERENCE = "JAXKERNELS_IMPLEMENTATION"
_LOWERING_NAMES = {"gpu": "cuda", "tpu": "tpu"}
_HARDWARE = {"gpu": "an NVIDIA GPU", "tpu": "a TPU"}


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
        # Even if no array looks sharded: `vmap` hides the axis that it maps.
        for mesh in (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays)):
            if mesh.explicit_axes:
                like = jax.typeof(arrays[batched_like]).sharding
                return _on_automatic_axes(kernel, mesh, like, *arrays)
        return kernel(*arrays)

    call.__name__ = call.__qualname__ = name
    return jax.jit(call, static_argnums=0)


def _on_automatic_axes(kernel: Callable[..., Any], mesh: Any, like: Any, *arrays: Any) -> Any:
    """Leaves explicit mesh axes to the compiler, and shards each result as `like` says."""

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
        return automatic(*jax.tree.map(_on_the_mesh, arrays))


def _on_the_mesh(x: jax.Array) -> jax.Array:
    """A NumPy argument has no mesh, and `auto_axes` could not give it a sharded gradient."""
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    return x * 1 if is_float and jax.typeof(x).sharding.mesh.empty else x


def by_platform(*arrays: Any, default: Callable[..., _Result], **forms: Any) -> _Result:
    """Runs the `cpu`, `gpu` or `tpu` form, by the platform that the program is compiled for."""
    # Only the default has to take empty arrays.
    if _any_empty(arrays):
        return default(*arrays)
    if "gpu" in forms:
        forms["cuda"] = forms["rocm"] = forms.pop("gpu")
    result: _Result = lax.platform_dependent(*arrays, **forms, default=default)
    return result


@functools.cache
def preferred_implementation() -> str | None:
    """What the environment says that `implementation=None` should try first."""
    value = os.environ.get(_PREFERENCE) or None
    name: str | None = arguments.choice(_PREFERENCE, value, (None, "xla", "native"))
    return name


def parse_implementation(operator: str, implementation: object, *others: str) -> str | None:
    """`None`, `"xla"`, or the name of one of `others`, which are `"native"` and `"pallas"`.

    No Pallas kernel has been measured on hardware, so `None` never picks one.
    """
    name: str | None = arguments.choice("implementation", implementation, _IMPLEMENTATIONS)
    if name is None:
        return "xla" if preferred_implementation() == "xla" else None
    backend = "pallas" if name.startswith("interpret_") else name
    if backend not in ("xla", *others):
        refuse(operator, name, f"it has no {backend.replace('pallas', 'Pallas')} kernel")
    return name


def is_pallas(implementation: str | None) -> TypeGuard[str]:
    return implementation not in (None, "xla", "native")


def settle(operator: str, implementation: str | None, refusal: str | None) -> str | None:
    """`implementation`, or `"xla"` if `refusal` says why no native kernel takes the call."""
    if refusal and implementation == "native":
        refuse(operator, implementation, refusal)
    return "xla" if refusal else implementation


def on_cpu(
    implementation: str | None,
    *arrays: Any,
    cpu: Callable[..., _Result],
    default: Callable[..., _Result],
) -> _Result:
    """`by_platform`, except that `"native"` has no other form: it says so when it is lowered."""
    if implementation == "native" and not _any_empty(arrays):
        return cpu(*arrays)
    return by_platform(*arrays, cpu=cpu, default=default)


def partitions(ctx: Any) -> int:
    """In a lowering rule, the number of devices over which the compiler would split the call."""
    axes = ctx.module_context.axis_context
    # Under `shard_map` the context describes a mesh. A renamed attribute raises either way.
    if hasattr(axes, "manual_axes"):
        return math.prod(n for axis, n in axes.mesh.shape.items() if axis not in axes.manual_axes)
    count: int = axes.num_devices
    return count


def _any_empty(arrays: Any) -> bool:
    return any(0 in array.shape for array in jax.tree.leaves(arrays))


def run_pallas(
    operator: str,
    implementation: str,
    modules: Mapping[str, str],
    portable: Callable[..., jax.Array],
    spec: object,
    *arrays: Any,
) -> jax.Array:
    """What `portable(spec, *arrays)` computes, on the kernel that `implementation` names.

    `modules` names, for `"gpu"` or `"tpu"`, a module with `refusal` and `run`. They take `spec`,
    the arrays and `interpret`, and are imported only here, since Pallas is slow to import.
    """
    decline = functools.partial(refuse, operator, implementation)
    if implementation != "pallas":
        platform = implementation.removeprefix("interpret_")
        if platform not in modules:
            decline(f"it has no {platform.upper()} kernel")
        backend = importlib.import_module(modules[platform])
        if reason := backend.refusal(spec, *arrays, interpret=True):
            decline(reason)
        result: jax.Array = backend.run(spec, *arrays, interpret=True)
        return result

    def refused(reason: str, *arrays: Any) -> jax.Array:
        # Every derivative of a product keeps the factor, so no transformation drops the refusal.
        y = portable(spec, *arrays)
        factor: jax.Array = _refusal_p.bind(
            refuse=lambda platform: decline(reason.replace("{platform}", platform))
        )
        return y * factor.astype(y.dtype)

    def branch(platform: str) -> Callable[..., jax.Array]:
        backend = importlib.import_module(modules[platform])
        if reason := backend.refusal(spec, *arrays, interpret=False):
            return functools.partial(refused, reason)
        return functools.partial(backend.run, spec, interpret=False)

    needs = " or ".join(_HARDWARE[platform] for platform in modules)
    interpreters = " or ".join(f"'interpret_{platform}'" for platform in modules)
    elsewhere = f"it needs {needs}, but this program is for {{platform}}; {interpreters} runs there"
    branches = {_LOWERING_NAMES[platform]: branch(platform) for platform in modules}
    default = functools.partial(refused, elsewhere)
    result = lax.platform_dependent(*arrays, **branches, default=default)
    return result


def refuse(operator: str, implementation: str, reason: str) -> NoReturn:
    raise NotImplementedError(
        f"{operator} cannot run with implementation={implementation!r}: {reason}. "
        "None and 'xla' always run"
    )


# Every platform's branch is traced, but only that of the program's platform is lowered.
_refusal_p = Primitive("refusal")
_refusal_p.def_impl(lambda refuse: refuse(jax.default_backend()))
_refusal_p.def_abstract_eval(lambda refuse: jax.typeof(1.0))
mlir.register_lowering(
    _refusal_p,
    lambda ctx, refuse: refuse(" and ".join(ctx.platforms or ctx.module_context.platforms)),
)
