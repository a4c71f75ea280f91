"""Chooses the 8-bit codes of each layer's input and weight.

Ranges are balanced against weights as in SmoothQuant (arXiv 2211.10438), and biases are corrected
as in arXiv 1906.04721.
"""

import collections
import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from jaxkernels._src.accelerate.quantize import layers, rounding
from jaxkernels._src.accelerate.quantize.layers import LinearLayer, Numbers
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.accelerate.quantize.observation import Observations, Summary
from jaxkernels._src.graph.equations import kind, type_of

# At 1 every channel would just fill its codes, and the weights would bear all their differences.
_BALANCE = 0.7
# See `_least_influence`.
_BUSY_QUANTILE, _MOST_OVER_MEDIAN = 0.95, 8
# See `_headroom`.
_SIGNED_ROOM, _RECTIFIED_ROOM, _MOST_ROOM = 3, 30, 6
_MOST_COLOURS = 4
# A residual is read from the codes if rounding changes it by no more than this.
_RESIDUAL_ERROR = 0.03


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A value is `step * (code - zero)`, for each channel."""

    dtype: Any
    step: Numbers
    zero: Numbers
    suits_residuals: bool


class Rounded(NamedTuple):
    """A layer in integers. Its sums, times `step`, plus `offset`, stand for the float layer's."""

    grid: Grid
    weight: Numbers
    step: Numbers
    offset: Numbers


# By the key of a layer. A string says why it stays in floating point.
Plan: TypeAlias = dict[Hashable, Rounded | str]


def plan(networks: Iterable[Network], observed: Observations) -> Plan:
    """With every layer in integers that gains speed from them."""
    found: Plan = {}
    seen = observed.summaries
    for network in (inner for outer in networks for inner in outer.nested()):
        # The layers that read the same array, or pools and reshapes of it, share its codes.
        readers = collections.defaultdict(list)
        images = max(map(_images, network.layers), default=0)
        for layer in network.layers:
            if layer.key not in seen or isinstance(found.get(layer.key), Rounded):
                continue
            if layers.is_tiny(layer, images):
                found[layer.key] = "it is too small to gain"
            elif not (np.isfinite(seen[layer.key][:4]).all() and np.isfinite(layer.matrix()).all()):
                found[layer.key] = "its input or its weight is not finite"
            else:
                source, own = network.path(layer)[-1]
                readers[source, own.shape, own.tobytes()].append(layer)
        for group in readers.values():
            summary = Summary.merged(seen[layer.key] for layer in group)
            if all(_reads_pixels(network, layer) for layer in group):
                grid = _pixel_grid(summary)
            else:
                grid = _grid(group, summary, any(_is_padded(network, layer) for layer in group))
            found |= {layer.key: _rounded(layer, grid, observed) for layer in group}
    return found


def _images(layer: LinearLayer) -> int:
    if kind(layer.eqn) == "dot_general":
        return 0
    return int(type_of(layer.x).shape[layer.eqn.params["dimension_numbers"].lhs_spec[0]])


def _is_padded(network: Network, layer: LinearLayer) -> bool:
    pads = (network.graph.producer(array, "pad") for array, _ in network.path(layer)[:-1])
    return layer.reads_zeros or any(pads)


def _reads_pixels(network: Network, layer: LinearLayer) -> bool:
    """Whether `layer` is the first convolution, over a picture's few colours."""
    is_first = layer is network.layers[0] and kind(layer.eqn) != "dot_general"
    return is_first and layer.inputs.size <= _MOST_COLOURS and layer.spacing == 1


def _pixel_grid(seen: Summary) -> Grid:
    """A picture of 8 bits, however it was normalised, lies on this grid and loses nothing."""
    low, high = np.minimum(seen.low, 0), np.maximum(seen.high, 0)
    step = np.where(high > low, high - low, (high - low).max() or 1) / 255
    return Grid(np.uint8, step, -low / step, suits_residuals=False)


def _reach(layer: LinearLayer, width: Numbers) -> Numbers:
    """Each input channel's largest folded weight, scaled so that `reach * width` peaks at 1."""
    gain = np.abs(layer.gain).astype(np.float32).reshape(*layer.shape[:2], 1, 1)
    largest = (np.abs(layer.matrix()) * gain).max(1).max(-1).ravel()
    return np.asarray(largest / ((largest * width).max() or 1))


def _grid(group: Sequence[LinearLayer], seen: Summary, is_padded: bool) -> Grid:
    is_signed = bool(seen.low.min() < 0)
    # Padding is the code 0, which therefore has to mean zero.
    is_shifted = is_signed and not is_padded
    dtype = np.int8 if is_signed and is_padded else np.uint8
    width = seen.high - seen.low if is_shifted else np.maximum(seen.high, -seen.low)
    # Single precision has to tell a shifted channel's codes apart.
    width = np.maximum(width, 1e-3 * np.abs(seen.mean))
    reach = np.max([_reach(layer, width) for layer in group], 0)
    influence = reach * width
    influence = np.maximum(influence, _least_influence(influence, is_signed))
    with np.errstate(divide="ignore"):
        span = np.minimum(influence**_BALANCE / reach, width.max() or 1)
    span *= _headroom(seen, is_signed)
    step = np.maximum(span / np.iinfo(dtype).max, np.finfo(np.float32).tiny ** 0.5)
    zero = np.zeros_like(step)
    if is_shifted:
        # The spare room goes mostly to the side with the longer tail.
        below = np.divide(seen.mean - seen.low, width, out=zero + 0.5, where=width > 0)
        lowest = seen.low - (span - width) * below.clip(0, 1)
        # Room far under every channel's lowest value would be wasted, as after a GELU.
        zero = np.round(-np.maximum(lowest, 2 * seen.low.min()) / step)
    noise = np.sum(step[width > 0] ** 2) / 12
    return Grid(dtype, step, zero, noise <= _RESIDUAL_ERROR**2 * seen.squares.sum() / seen.rows)


def _least_influence(influence: Numbers, is_signed: bool) -> float:
    """A channel that was quiet on the samples gets room to be as loud as the others.

    After a GELU most channels are quiet, so the busy ones are the measure, though not the outliers.
    """
    live = influence[influence > 0] if influence.any() else np.ones(1)
    median, busy = np.quantile(live, [0.5, _BUSY_QUANTILE])
    return float(min(busy, _MOST_OVER_MEDIAN * median) if is_signed else median)


def _headroom(seen: Summary, is_signed: bool) -> float:
    """The fewer values the samples had for a channel, the further other inputs will exceed them.

    After a ReLU only those that are not zero count, and they have a long tail.
    """
    is_live = seen.squares > 0
    if is_signed or not is_live.any():
        return float(1 + _SIGNED_ROOM / np.sqrt(seen.rows))
    active = np.median(seen.total[is_live] ** 2 / seen.squares[is_live])
    return float(min(1 + _RECTIFIED_ROOM / np.sqrt(active), _MOST_ROOM))


def _rounded(layer: LinearLayer, grid: Grid, observed: Observations) -> Rounded:
    groups, _, width, taps = layer.shape
    exact = layer.matrix() * grid.step.astype(np.float32).reshape(groups, 1, width, 1)
    step = np.abs(exact).max((2, 3), keepdims=True) / 127
    exact /= np.where(step > 0, step, 1)
    if (covariance := observed.covariance(layer)) is not None:
        steps = grid.step.repeat(taps)
        codes = rounding.with_errors_passed_on(exact, covariance / np.outer(steps, steps))
    else:
        codes = rounding.with_sums_kept(exact) if layer.spacing == 1 else rounding.nearest(exact)
    mean = observed.summaries[layer.key].mean
    lost = layer.response(exact - codes, mean / grid.step) / layer.spacing
    offset = step.ravel() * (lost - layer.response(codes, grid.zero))
    return Rounded(grid, layer.as_weight(codes.astype(np.int8)), step.ravel(), offset)
