"""How far a kernel's results are from the float64 reference."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src.reference_utils import Float64, widen
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Arrays, Workload

_STEP = 1e-7


def relative_error(actual: Any, expected: Any) -> float:
    """The largest difference, relative to the largest expected value, or for uint8 to 255."""
    difference = abs(widen(actual) - widen(expected)).max()
    if actual.dtype == np.uint8:
        return float(difference / 255)
    return float(difference / (abs(widen(expected)).max() or 1))


def tolerance(workload: Workload, *, backward: bool) -> float:
    """The larger of one rounding to the result's dtype and the error of float32 sums."""
    dtype = workload.dtype
    if dtype == "uint8":
        return 1 / 255  # A result close to a half may round either way.
    exact = str(workload.options.get("precision")).lower() == "highest"
    if "weight" in workload.shapes and jax.default_backend() != "cpu" and not exact:
        dtype = "bfloat16"  # An accelerator may round the operands of a product to this.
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
        # Positive, since an offset's gradient is the right-hand derivative. A function of the
        # value, so that the step keeps a maximum's ties.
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
