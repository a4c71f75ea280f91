"""What the references have in common: they compute on float64 NumPy arrays."""

from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments
from jaxkernels._src.conv_spec import ConvSpec

Float64: TypeAlias = npt.NDArray[np.float64]


def widen(x: Any) -> Float64:
    with np.errstate(invalid="ignore"):  # Converting a signalling NaN is no error.
        return np.asarray(x).astype(np.float64)


def conv_operands(spec: ConvSpec, x: Any, weight: Any) -> tuple[Float64, Float64]:
    """`x` as `(N, *spatial, in)`, and `weight` as `(*kernel, in/groups, groups, out/groups)`."""
    x, weight = widen(x), widen(weight)
    if spec.channels_first:
        x, weight = np.moveaxis(x, 1, -1), np.moveaxis(weight, (0, 1), (-1, -2))
    return x, weight.reshape(*weight.shape[:-1], spec.groups, -1)


def mix_channels(values: Float64, weight: Float64) -> Float64:
    """Multiplies `(..., in)` by one tap's `(in/groups, groups, out/groups)`."""
    groups = np.split(values, weight.shape[1], axis=-1)
    return np.concatenate([group @ weight[:, g] for g, group in enumerate(groups)], axis=-1)


def conv_result(spec: ConvSpec, sums: Float64, bias: Any, negative_slope: Any) -> Float64:
    """Adds the bias to channels-last sums, activates, and restores the caller's format."""
    y = sums if bias is None else sums + widen(bias)
    slope = widen(arguments.scalar("negative_slope", negative_slope))
    if spec.activation == "leaky_relu":
        y = np.where(y >= 0, y, slope * y)
    elif spec.activation is not None:
        y = np.clip(y, 0, 6 if spec.activation == "relu6" else None)
    return np.moveaxis(y, -1, 1) if spec.channels_first else y
