"""How far a kernel's results are from the float64 reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Arrays, Workload

_STEP = 1e-7


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference, as a share of the largest expected value."""
    difference = abs(widen(actual) - widen(expected)).max()
    return float(difference / (abs(widen(expected)).max() or 1))


def tolerance(workload: Workload, *, backward: bool) -> float:
    """One rounding to the result's type, or float32's accumulated error."""
    dtype = workload.dtype
    exact = str(workload.options.get("precision")).lower() == "highest"
    if "weight" in workload.shapes and jax.default_backend() != "cpu" and not exact:
        dtype = "bfloat16"  # What an accelerator may round a product's operands to.
    allowed = max(float(jnp.finfo(dtype).eps), 1e-12 if dtype == "float64" else 1e-5)
    # A gradient's error is a sum of random roundings, on top of the finite difference's own.
    return max(4 * allowed, 1e-4) if backward else allowed


def gradient_error(
    workload: Workload, arrays: Arrays, expected: Float64, train: Callable[..., Any]
) -> float:
    """The worst disagreement between a gradient and a finite difference of the reference."""
    cotangent = _workload.cotangent(expected.shape, jnp.dtype(workload.dtype))
    cotangent[_near_kink(workload, arrays)] = 0
    gradients = train(arrays, cotangent)[1]
    wide = {name: widen(array) for name, array in _workload.floats(arrays).items()}
    errors = []
    for name, values in wide.items():
        # Positive, as offsets take the right-hand derivative; equal where a maximum has a tie.
        direction = 1.5 + np.sin(1000 * values)
        moved = jax.tree.leaves(
            workload.reference(arrays | wide | {name: values + _STEP * direction})
        )[0]
        change = np.sum((moved - expected) * widen(cotangent)) / _STEP
        terms = widen(gradients[name]) * direction
        errors.append(abs(terms.sum() - change) / (np.linalg.norm(terms) or 1))
    return float(np.max(errors))


def _near_kink(workload: Workload, arrays: Arrays) -> Any:
    """The outputs that rounding may put on either side of an activation's kink."""
    if workload.options.get("activation"):
        linear = dataclasses.replace(workload, options={**workload.options, "activation": None})
        inputs = linear.reference(arrays)
    elif "relu" in workload.operator:
        inputs = widen(arrays["x"])
    else:
        return False
    return np.minimum(abs(inputs), abs(inputs - workload.options.get("threshold", 6))) < 1e-4
