"""How a public call reaches a kernel: the inner jit, the platform and `implementation`."""

from collections.abc import Callable
from typing import Any

import jax
from jax import lax

from jaxkernels._src import arguments

Kernel = Callable[..., jax.Array]

_IMPLEMENTATIONS = (None, "xla", "pallas", "interpret_gpu", "interpret_tpu")


def operator(name: str, compute: Kernel) -> Kernel:
    """Jits `compute(spec, *arrays)` under `name`, which profiles and HLO dumps then show."""

    def call(spec: object, *arrays: Any) -> jax.Array:
        return compute(spec, *arrays)

    call.__name__ = call.__qualname__ = name
    return jax.jit(call, static_argnums=0)


def by_platform(*arrays: Any, cpu: Kernel, default: Kernel) -> jax.Array:
    """Runs the form for the platform that the program is compiled for."""
    # The CPU forms gather, and there is nothing to gather from an empty array.
    if any(array is not None and 0 in array.shape for array in arrays):
        return default(*arrays)
    result: jax.Array = lax.platform_dependent(*arrays, cpu=cpu, default=default)
    return result


def gpu_kernel(operator_name: str, value: object) -> str | None:
    """The `implementation` that asks for a GPU kernel, or `None` for the platform's XLA form.

    No GPU kernel has been measured, so `implementation=None` never picks one.
    """
    implementation: str | None = arguments.choice("implementation", value, _IMPLEMENTATIONS)
    if implementation == "interpret_tpu":
        refuse(operator_name, implementation, "there is no TPU kernel yet")
    return None if implementation == "xla" else implementation


def refuse(operator_name: str, implementation: str, reason: str | None) -> None:
    """Raises a named backend's reason for not running, if it has one."""
    if reason is not None:
        raise NotImplementedError(
            f"{operator_name} cannot run with implementation={implementation!r}: {reason}. "
            "None and 'xla' always run"
        )
