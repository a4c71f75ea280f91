"""Summarises what each layer reads, in memory that does not depend on the number of samples."""

import functools
import math
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkernels._src.accelerate.quantize.channels import Channels
from jaxkernels._src.accelerate.quantize.layers import LinearLayer, Numbers
from jaxkernels._src.accelerate.quantize.replay import Replay
from jaxkernels._src.graph.equations import kind

# A covariance takes the square of a row's length, in memory and in time for each row.
_LONGEST_ROW, _MOST_ROWS = 1152, 512


class Summary(NamedTuple):
    """Of each channel."""

    low: Numbers
    high: Numbers
    total: Numbers
    squares: Numbers
    rows: int

    @classmethod
    def of(cls, x: Numbers, channels: Channels) -> "Summary":
        axes = tuple(axis for axis, size in enumerate(channels.shape) if size == 1)
        order = np.argsort(channels, None)
        found = x.min(axes), x.max(axes), x.sum(axes), np.square(x).sum(axes)
        low, high, total, squares = (np.ravel(own)[order].astype(np.float64) for own in found)
        return cls(low, high, total, squares, x.size // channels.size)

    @classmethod
    def merged(cls, summaries: Iterable["Summary"]) -> "Summary":
        low, high, total, squares, rows = zip(*summaries, strict=True)
        with np.errstate(invalid="ignore"):
            return cls(
                np.min(low, 0), np.max(high, 0), np.sum(total, 0), np.sum(squares, 0), sum(rows)
            )

    @property
    def mean(self) -> Numbers:
        return self.total / self.rows


class Scatter:
    """How the values that one of a layer's sums reads vary together."""

    def __init__(self, origin: Numbers) -> None:
        self._origin, self.rows = origin, 0
        self._products = np.zeros((len(origin), len(origin)), np.float32)

    def add(self, rows: Numbers) -> None:
        rows = rows - self._origin
        self._products += rows.T @ rows
        self.rows += len(rows)

    def covariance(self) -> Numbers | None:
        """`None` if too few rows were seen to tell."""
        is_known = self.rows >= 2 * len(self._origin) and np.isfinite(self._products).all()
        return self._products.astype(np.float64) / self.rows if is_known else None


class Observations:
    def __init__(self) -> None:
        self.summaries: dict[Hashable, Summary] = {}
        self._scatters: dict[Hashable, Scatter] = {}
        self._lock = threading.Lock()

    def add(self, layer: LinearLayer, x: Any) -> None:
        x, key = np.asarray(x).astype(np.float32, copy=False), layer.key
        with self._lock, np.errstate(all="ignore"):
            new = Summary.of(x, layer.inputs)
            self.summaries[key] = (
                Summary.merged([new, self.summaries[key]]) if key in self.summaries else new
            )
            if (rows := _some_rows(layer, x, self.summaries[key].rows)) is not None:
                if key not in self._scatters:
                    self._scatters[key] = Scatter(rows.mean(0))
                self._scatters[key].add(rows)

    def covariance(self, layer: LinearLayer) -> Numbers | None:
        return self._scatters[layer.key].covariance() if layer.key in self._scatters else None


def _some_rows(layer: LinearLayer, x: Numbers, seed: int) -> Numbers | None:
    """What some of the layer's sums read, each in the order of the weight's `matrix`."""
    groups, _, width, taps = layer.shape
    if groups > 1 or layer.spacing > 1 or width * taps > _LONGEST_ROW:
        return None
    params = layer.eqn.params
    if kind(layer.eqn) == "dot_general":
        summed = params["dimension_numbers"][0][1 - layer.side]
        windows = np.moveaxis(x, summed, range(-len(summed), 0)).reshape(-1, width)
        places: tuple[int, ...] = windows.shape[:1]
    else:
        batch, channel, *spatial = params["dimension_numbers"].lhs_spec
        image, steps = x.transpose(batch, *spatial, channel), params["rhs_dilation"]
        sizes = np.take(layer.weight.shape, layer.order[2:]).astype(int)
        extents = (sizes - 1) * steps + 1
        if np.any(extents > image.shape[1:-1]):
            return None
        axes: Any = tuple(range(1, image.ndim - 1))
        windows = np.lib.stride_tricks.sliding_window_view(image, tuple(map(int, extents)), axes)
        taps_only: Any = ..., *(slice(None, None, step) for step in steps)
        windows = windows[taps_only]
        places = windows.shape[: image.ndim - 1]
    chosen = np.random.default_rng(seed).permutation(math.prod(places))[:_MOST_ROWS]
    return np.asarray(windows[np.unravel_index(chosen, places)].reshape(len(chosen), -1))


class Observing(Replay):
    """A callback reaches into loops and conditionals, and leaves no reductions to compile."""

    setting: Observations

    def layer(self, layer: LinearLayer) -> Any:
        x = self.read(layer.x)
        jax.debug.callback(functools.partial(self.setting.add, layer), x)
        return layer.apply(x, self.read(layer.eqn.invars[layer.side]))
