"""Summarises what each layer reads, in memory that does not depend on the number of samples."""

import functools
import threading
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkernels._src.accelerate.quantize.channels import Channels
from jaxkernels._src.accelerate.quantize.layers import Layer, Numbers
from jaxkernels._src.accelerate.quantize.replay import Replay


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
        with np.errstate(all="ignore"):
            found = x.min(axes), x.max(axes), x.sum(axes), np.square(x).sum(axes)
        low, high, total, squares = (np.ravel(own)[order].astype(np.float64) for own in found)
        return cls(low, high, total, squares, x.size // channels.size)

    @classmethod
    def merged(cls, summaries: Iterable["Summary"]) -> "Summary":
        low, high, total, squares, rows = zip(*summaries, strict=True)
        with np.errstate(invalid="ignore"):
            return cls(np.min(low, 0), np.max(high, 0), sum(total), sum(squares), sum(rows))

    @property
    def mean(self) -> Numbers:
        return self.total / self.rows


class Observations:
    def __init__(self) -> None:
        self.of_layer: dict[Hashable, Summary] = {}
        self._lock = threading.Lock()

    def add(self, key: Hashable, channels: Channels, x: Any) -> None:
        new = Summary.of(np.asarray(x).astype(np.float32, copy=False), channels)
        with self._lock:
            self.of_layer[key] = (
                Summary.merged([new, self.of_layer[key]]) if key in self.of_layer else new
            )


class Observing(Replay):
    """A callback reaches into loops and conditionals, and leaves no reductions to compile."""

    setting: Observations

    def layer(self, layer: Layer) -> Any:
        x = self.read(layer.x)
        jax.debug.callback(functools.partial(self.setting.add, layer.key, layer.inputs), x)
        return layer.apply(x, self.read(layer.eqn.invars[layer.side]))
