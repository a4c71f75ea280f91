"""The activations in NumPy float64."""

from __future__ import annotations

import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array, Float
from jaxkernels._src.ops.activation import spec
from jaxkernels._src.reference_utils import Float64, widen


@arguments.unwrapping
def relu(x: Array | float) -> Float64:
    """Reference for `jaxkernels.relu`."""
    return np.maximum(widen(spec.parse(x)), 0)


@arguments.unwrapping
def relu6(x: Array | float, *, threshold: Float = 6.0) -> Float64:
    """Reference for `jaxkernels.relu6`."""
    limit = widen(arguments.scalar("threshold", threshold))
    return np.minimum(np.maximum(widen(spec.parse(x)), 0), limit)


@arguments.unwrapping
@np.errstate(all="ignore")
def leaky_relu(x: Array | float, *, negative_slope: Float = 0.01) -> Float64:
    """Reference for `jaxkernels.leaky_relu`."""
    values = widen(spec.parse(x))
    slope = widen(arguments.scalar("negative_slope", negative_slope))
    return np.where(values >= 0, values, slope * values)


@arguments.unwrapping
@np.errstate(all="ignore")
def sigmoid(x: Array | float) -> Float64:
    """Reference for `jaxkernels.sigmoid`."""
    return widen(1 / (1 + np.exp(-widen(spec.parse(x)))))


@arguments.unwrapping
def tanh(x: Array | float) -> Float64:
    """Reference for `jaxkernels.tanh`."""
    return np.tanh(widen(spec.parse(x)))


@arguments.unwrapping
@np.errstate(all="ignore")
def swish(x: Array | float, *, beta: Float = 1.0) -> Float64:
    """Reference for `jaxkernels.swish`."""
    values, slope = widen(spec.parse(x)), widen(arguments.scalar("beta", beta))
    gate = sigmoid(slope * values) if slope != 0 else 0.5
    return np.where(gate == 0, 0, values * gate)


@arguments.unwrapping
@np.errstate(all="ignore")
def exp(x: Array | float) -> Float64:
    """Reference for `jaxkernels.exp`."""
    return np.exp(widen(spec.parse(x)))
