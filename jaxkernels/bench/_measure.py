"""Compiles, times and checks one workload."""

import dataclasses
import math
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxkernels._src.native import entry
from jaxkernels.bench import _check, _workload
from jaxkernels.bench._workload import Workload


@dataclasses.dataclass(frozen=True)
class Program:
    """A workload, compiled, with its arguments on the device."""

    workload: Workload
    backward: bool
    compiled: jax.stages.Compiled
    arguments: tuple[Any, ...]
    compile_seconds: float

    def __call__(self) -> Any:
        return jax.block_until_ready(self.compiled(*self.arguments))

    @property
    def output(self) -> Any:
        return jax.tree.leaves(self.compiled.out_info)[0]

    @property
    def temporary_bytes(self) -> int:
        analysis: Any = self.compiled.memory_analysis()
        return int(analysis.temp_size_in_bytes)

    @property
    def moved_bytes(self) -> int:
        """The size of all inputs and outputs: the least that the call can read and write."""
        arrays = jax.tree.leaves((self.arguments, self.compiled.out_info))
        return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)

    @property
    def operations(self) -> int | None:
        """The two gradients of a convolution each cost what its forward pass does."""
        forward = self.workload.operations(math.prod(self.output.shape))
        return forward and forward * (3 if self.backward else 1)


def build(workload: Workload, *, backward: bool) -> Program:
    function: Callable[..., Any] = workload.forward()
    start = time.perf_counter()
    # Before any array is drawn, so that one too large is refused and not allocated.
    y = jax.tree.leaves(jax.eval_shape(function, workload.types()))[0]
    tracing = time.perf_counter() - start
    arguments: tuple[Any, ...] = (jax.device_put(workload.arrays()),)
    if backward:
        function = _workload.with_gradients(function)
        arguments += (jax.device_put(_workload.cotangent(y.shape, y.dtype)),)
    function.__name__ = workload.operator + "_with_gradients" * backward
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    return Program(workload, backward, compiled, arguments, tracing + time.perf_counter() - start)


def milliseconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return 1e3 * (time.perf_counter() - start)


def measure(program: Program, *, warmup: int, repeats: int, check: bool) -> dict[str, Any]:
    """One row of the report. Rates are those of the fastest call."""
    workload = program.workload
    times = [milliseconds(program) for _ in range(warmup + repeats)][warmup:]
    return {
        "operator": workload.operator,
        "shapes": {name: program.arguments[0][name].shape for name in workload.shapes},
        "options": dict(workload.options),
        "dtype": workload.dtype,
        "data_format": workload.data_format,
        "backward": program.backward,
        "backend": f"{jax.default_backend()}/{_backend(program)}",
        "kernels": _kernels(program),
        "compile_s": program.compile_seconds,
        "mean_ms": statistics.fmean(times),
        "min_ms": min(times),
        "operations": program.operations,
        "gops": program.operations and program.operations / min(times) / 1e6,
        "gb_per_s": program.moved_bytes / min(times) / 1e6,
        "temporary_bytes": program.temporary_bytes,
        **(_errors(program) if check else {"error": None, "gradient_error": None, "passed": None}),
    }


def _backend(program: Program) -> str:
    calls = {"mosaic_gpu_v2": "pallas", "__gpu$xla.gpu.triton": "pallas", entry.NAME: "native"}
    text = program.compiled.as_text() or ""
    for call, name in calls.items():
        if f'custom_call_target="{call}"' in text:
            return name
    return str(program.workload.options.get("implementation", "xla"))


def _kernels(program: Program) -> list[str]:
    """Each native call's algorithm, after the name under which a profile shows it."""
    call = rf'%(\S+) = .*custom_call_target="{entry.NAME}".*\bname = "([^"]*)"'
    return [
        f"{name}: {label}" for name, label in re.findall(call, program.compiled.as_text() or "")
    ]


def _errors(program: Program) -> dict[str, Any]:
    workload, arrays = program.workload, jax.device_get(program.arguments[0])
    expected = jax.tree.leaves(workload.reference(arrays))
    results = jax.tree.leaves(program()[0] if program.backward else program())
    error = float(np.max(list(map(_check.relative_error, results, expected))))
    passed = error <= _check.tolerance(workload, backward=False)
    gradient_error = None
    if program.backward:
        gradient_error = _check.gradient_error(workload, arrays, expected[0], program.compiled)
        passed &= gradient_error <= _check.tolerance(workload, backward=True)
    return {"error": error, "gradient_error": gradient_error, "passed": passed}
