"""Max pooling with indices, and unpooling, in NumPy."""

import math
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from jaxkernels._src.arguments import Array, Bool, Int, Ints
from jaxkernels._src.numpy_float64 import Float64, widen
from jaxkernels._src.pool import reference, unpool_spec
from jaxkernels._src.pool import spec as specs
from jaxkernels._src.windows import Padding


def max_pool_with_indices(
    x: Array,
    window: Sequence[Int] | Array,
    *,
    stride: Ints,
    padding: Padding = 0,
    dilation: Ints = 1,
    ceil_mode: Bool = False,
    data_format: str = "channels_last",
) -> tuple[Float64, npt.NDArray[np.int32]]:
    """Reference for `jaxkernels.max_pool_with_indices`."""
    spec = specs.parse(x, window, stride, padding, dilation, ceil_mode, data_format)
    channel = 1 if spec.channels_first else -1
    planes = np.moveaxis(widen(x), channel, 1)
    sizes = planes.shape[2:]
    planes = planes.reshape(*planes.shape[:2], math.prod(sizes))
    windows = [reference.windows_of(axis) for axis in spec.axes]
    values = np.zeros(planes.shape[:2] + tuple(map(len, windows)))
    indices = np.full(values.shape, -1, np.int32)
    for output in np.ndindex(values.shape[2:]):
        box = [axis[i] for axis, i in zip(windows, output, strict=True)]
        if all(box):
            places = np.ravel_multi_index(np.ix_(*box), sizes).ravel()
            values[..., *output] = planes[..., places].max(axis=-1)
            indices[..., *output] = places[planes[..., places].argmax(axis=-1)]
    return np.moveaxis(values, 1, channel), np.moveaxis(indices, 1, channel)


def max_unpool(
    x: Array, indices: Array, size: Sequence[Int] | Array, *, data_format: str = "channels_last"
) -> Float64:
    """Reference for `jaxkernels.max_unpool`."""
    spec = unpool_spec.parse(x, indices, size, data_format)
    channel = 1 if spec.channels_first else -1
    values = np.moveaxis(widen(x), channel, 1)
    places = np.moveaxis(np.asarray(indices, np.int64), channel, 1)
    y = np.zeros((*values.shape[:2], math.prod(spec.outs)))
    for element in np.ndindex(values.shape[2:]):
        value, place = values[..., *element], places[..., *element]
        image, plane = np.nonzero(place >= 0)
        y[image, plane, place[image, plane]] = value[image, plane]
    return np.moveaxis(y.reshape(*y.shape[:2], *spec.outs), 1, channel)
