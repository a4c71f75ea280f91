"""Native kernel or XLA: the choice, and every reason for it that is not particular to an operator.

It is made in two steps. While a call is traced, `settle` rules a kernel out by the operator's
options and arrays, and `on_cpu` keeps XLA's form for other platforms. The platform, the number of
devices and whether the program is exported are known only when it is lowered, and there `refusal`
has the last word.
"""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from jaxkernels._src import arguments, dispatch
from jaxkernels._src.native import launch

_Result = TypeVar("_Result")

_PREFERENCE = "JAXKERNELS_IMPLEMENTATION"
# Up to this many multiplications, XLA runs an operator in well under a millisecond, which does not
# repay compiling a kernel. `accelerate` has a lower limit: its programs are compiled to be run many
# times, and a layer that stays with XLA also takes no elementwise work into a kernel.
FEW_PRODUCTS = 1 << 20
SHARDED = (
    "a native kernel cannot be partitioned, so every device would gather the whole batch; call it "
    "inside jax.shard_map over all mesh axes"
)


@functools.cache
def preferred_implementation() -> str | None:
    """What the environment says that `implementation=None` should try first."""
    value = os.environ.get(_PREFERENCE) or None
    name: str | None = arguments.choice(_PREFERENCE, value, (None, "xla", "native"))
    return name


def settle(operator: str, implementation: str | None, refusal: str | None) -> str | None:
    """`"xla"` if that is wanted or `refusal` rules a kernel out, and otherwise `implementation`.

    A call that demands `"native"` gets `refusal` as an error.
    """
    if refusal and implementation == "native":
        dispatch.refuse(operator, implementation, refusal)
    wanted = implementation or preferred_implementation()
    return "xla" if refusal or wanted == "xla" else implementation


def on_cpu(
    implementation: str | None,
    *arrays: Any,
    cpu: Callable[..., _Result],
    default: Callable[..., _Result],
) -> _Result:
    """`cpu(*arrays)` in a program for a CPU, and `default(*arrays)` in any other.

    `"native"` takes `cpu` everywhere, so that lowering it for another platform raises an error.
    """
    if implementation == "native" and not dispatch.any_empty(arrays):
        return cpu(*arrays)
    return dispatch.by_platform(*arrays, cpu=cpu, default=default)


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


def _devices(values: Sequence[Any]) -> set[Any]:
    arrays = [v for v in values if isinstance(v, jax.Array) and not isinstance(v, jax.core.Tracer)]
    return set().union(*(array.devices() for array in arrays))


def platform_of(values: Sequence[Any]) -> str:
    """That of a program that is jitted for `values`."""
    return next((device.platform for device in _devices(values)), jax.default_backend())


def device_refusal(values: Sequence[Any]) -> str | None:
    """What `program_refusal` will say of a program that is jitted for `values`."""
    if (platform := platform_of(values)) != "cpu":
        return f"it needs a CPU, but this program is for {platform}"
    return SHARDED if len(_devices(values)) > 1 else None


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
    wanted = implementation or preferred_implementation()
    if wanted == "xla":
        return "implementation='xla' was asked for"
    reason = known or array_refusal(arrays)
    if not reason and wanted is None and is_tiny:
        return "it is so small that a kernel would take longer to compile than it could save"
    reason = reason or launch.refusal(arrays, demanded=wanted == "native")
    settle(name, implementation, reason)
    return reason
