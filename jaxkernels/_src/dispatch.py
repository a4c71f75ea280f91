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


def check_implementation(operator_name: str, value: object) -> None:
    """Refuses a backend that cannot run. `None` and `"xla"` both mean the platform's XLA form."""
    implementation = arguments.choice("implementation", value, _IMPLEMENTATIONS)
    if implementation not in (None, "xla"):
        raise NotImplementedError(
            f"implementation={implementation!r}: {operator_name} has no Pallas kernel; "
            "use None or 'xla'"
        )
