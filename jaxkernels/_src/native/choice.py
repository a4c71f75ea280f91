"""Native kernel or XLA: every reason to decline a kernel that is not particular to an operator.

Some are known when a call is traced. The platform, the number of devices and whether the program
is exported are known only when it is lowered.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxkernels._src import dispatch
from jaxkernels._src.native import launch

SHARDED = (
    "a native kernel cannot be partitioned, so every device would gather the whole batch; call it "
    "inside jax.shard_map over all mesh axes"
)


def array_refusal(*arrays: Any) -> str | None:
    """Why no kernel can take `arrays`, as far as that is known when tracing."""
    for array in jax.tree.leaves(arrays):
        if any(map(jax.export.is_symbolic_dim, array.shape)):
            return "the batch size is symbolic, and a kernel is compiled for exact shapes"
        if array.dtype == np.float64:
            return "the kernels have no float64"
    return None


def program_refusal(ctx: Any) -> str | None:
    """In a lowering rule, why this program can hold no kernel."""
    module = ctx.module_context
    if module.lowering_parameters.for_export:
        return "an exported program must not depend on this machine's processor"
    if tuple(module.platforms) != ("cpu",):
        return f"it needs a CPU, but this program is for {' and '.join(module.platforms)}"
    return SHARDED if dispatch.partitions(ctx) > 1 else None


def device_refusal(values: Sequence[Any]) -> str | None:
    """What `program_refusal` will say of a program that is jitted for `values`."""
    arrays = [v for v in values if isinstance(v, jax.Array) and not isinstance(v, jax.core.Tracer)]
    devices = set().union(*(array.devices() for array in arrays))
    platform = next((device.platform for device in devices), jax.default_backend())
    if platform != "cpu":
        return f"it needs a CPU, but this program is for {platform}"
    return SHARDED if len(devices) > 1 else None


def refusal(
    name: str,
    implementation: str | None,
    arrays: Sequence[jax.ShapeDtypeStruct],
    *,
    is_tiny: bool,
    known: str | None = None,
) -> str | None:
    """Why a call of the operator `name` takes XLA's form, or `None` if it takes its kernel.

    `arrays` are its arguments and results, and `known` is a reason that the caller has found.
    A call that demands `"native"` gets an error instead of a reason.
    """
    wanted = implementation or dispatch.preferred_implementation()
    if wanted == "xla":
        return "implementation='xla' was asked for"
    reason = known or array_refusal(arrays)
    if not reason and wanted is None and is_tiny:
        return "it is so small that a kernel would take longer to compile than it could save"
    reason = reason or launch.refusal(arrays, demanded=wanted == "native")
    dispatch.settle(name, implementation, reason)
    return reason
