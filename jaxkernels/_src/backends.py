"""What `implementation` selects. A named backend runs, or gives its reason: none falls back."""

import functools
import importlib
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxkernels._src import arguments

_IMPLEMENTATIONS = (None, "xla", "pallas", "interpret_gpu", "interpret_tpu")
_LOWERING_NAMES = {"gpu": "cuda", "tpu": "tpu"}
_HARDWARE = {"gpu": "an NVIDIA GPU", "tpu": "a TPU"}


def parse(implementation: object) -> str | None:
    """The name that asks for a Pallas kernel, or `None` for the platform's XLA form.

    No kernel has been measured on hardware, so `implementation=None` never picks one.
    """
    name: str | None = arguments.choice("implementation", implementation, _IMPLEMENTATIONS)
    return None if name == "xla" else name


def run(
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
    refuse = functools.partial(_refuse, operator, implementation)
    if implementation != "pallas":
        platform = implementation.removeprefix("interpret_")
        if platform not in modules:
            refuse(f"it has no {platform.upper()} kernel")
        backend = importlib.import_module(modules[platform])
        if reason := backend.refusal(spec, *arrays, interpret=True):
            refuse(reason)
        result: jax.Array = backend.run(spec, *arrays, interpret=True)
        return result

    def refused(reason: str, *arrays: Any) -> jax.Array:
        # Every derivative of a product keeps the factor, so no transformation drops the refusal.
        y = portable(spec, *arrays)
        factor: jax.Array = _refusal_p.bind(
            refuse=lambda platform: refuse(reason.replace("{platform}", platform))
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
    result = lax.platform_dependent(
        *arrays, **branches, default=functools.partial(refused, elsewhere)
    )
    return result


def _refuse(operator: str, implementation: str, reason: str) -> NoReturn:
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
