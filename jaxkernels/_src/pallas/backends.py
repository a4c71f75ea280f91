"""Runs an operator on the Pallas kernel that `implementation` names, or says why it cannot.

Pallas is slow to import. So this file does not import it, and an operator imports its backends
inside the branch that calls `run`.
"""

import functools
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, TypeGuard

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkernels._src import dispatch

_LOWERING_NAMES = {"gpu": "cuda", "tpu": "tpu"}
_HARDWARE = {"gpu": "an NVIDIA GPU", "tpu": "a TPU"}


def is_pallas(implementation: str | None) -> TypeGuard[str]:
    """`None` never picks a Pallas kernel, since none has been measured on hardware."""
    return implementation not in (None, "xla", "native")


def run(
    operator: str,
    implementation: str,
    modules: Mapping[str, ModuleType],
    portable: Callable[..., jax.Array],
    spec: object,
    *arrays: Any,
) -> jax.Array:
    """What `portable(spec, *arrays)` computes, on the kernel that `implementation` names.

    `modules` holds, for `"gpu"` or `"tpu"`, a module with the functions `refusal` and `run`. Both
    take `spec`, the arrays and `interpret`.
    """
    decline = functools.partial(dispatch.refuse, operator, implementation)
    if implementation != "pallas":
        platform = implementation.removeprefix("interpret_")
        if platform not in modules:
            decline(f"it has no {platform.upper()} kernel")
        backend = modules[platform]
        if reason := backend.refusal(spec, *arrays, interpret=True):
            decline(reason)
        result: jax.Array = backend.run(spec, *arrays, interpret=True)
        return result

    def refused(reason: str, *arrays: Any) -> jax.Array:
        """A branch with the right result type, which raises `reason` if it is ever lowered."""
        y = portable(spec, *arrays)
        factor: jax.Array = _refusal_p.bind(
            refuse=lambda platform: decline(reason.replace("{platform}", platform))
        )
        # JAX deletes what a result does not depend on. Multiplying makes the result and all its
        # derivatives depend on `factor`, so the error is raised under `grad` too.
        return y * factor.astype(y.dtype)

    def branch(platform: str) -> Callable[..., jax.Array]:
        backend = modules[platform]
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


# A scalar that raises an error when it is lowered or evaluated. Raising while tracing would be too
# early: every platform's branch is traced, but only that of the program's platform is lowered.
_refusal_p = Primitive("refusal")
_refusal_p.def_impl(lambda refuse: refuse(jax.default_backend()))
_refusal_p.def_abstract_eval(lambda refuse: jax.typeof(1.0))
mlir.register_lowering(
    _refusal_p,
    lambda ctx, refuse: refuse(" and ".join(ctx.platforms or ctx.module_context.platforms)),
)
