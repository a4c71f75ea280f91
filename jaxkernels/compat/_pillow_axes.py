"""One axis of Pillow's resize: which pixels each output reads, and the sums for wide integers."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src import arrays
from jaxkernels._src.taps.filters import Vector, weighted
from jaxkernels._src.taps.table import Taps
from jaxkernels.compat import _pillow_filters as filters


@dataclasses.dataclass(frozen=True)
class Axis:
    """Resizes the part from `low` to `high` of `size` pixels to `out` pixels."""

    position: int
    size: int
    out: int
    low: float
    high: float

    @property
    def ratio(self) -> float:
        """Pillow holds its box in float32, and subtracts there."""
        return float(np.float32(self.high) - np.float32(self.low)) / self.out

    @property
    def changes(self) -> bool:
        return (self.out, self.low, self.high) != (self.size, 0, self.size)

    @property
    def only_crops(self) -> bool:
        return self.ratio == 1 and self.low % 1 == 0

    def windows(self, resample: str) -> tuple[Vector, Vector]:
        kernel = filters.FILTERS[resample]
        return filters.windows(kernel, self.size, self.out, self.low, self.ratio)

    def taps(self, resample: str) -> Taps:
        start, weight = self.windows(resample)
        return weighted(self.size, start[:, None] + np.arange(weight.shape[1]), weight)

    def nearest(self, *, adds_steps: bool) -> Vector:
        """How a centre's position is rounded decides its pixel, when it lies between two."""
        steps = np.full(self.out, self.ratio)
        steps[0] = self.low + self.ratio / 2
        centres = (
            steps.cumsum() if adds_steps else (np.arange(self.out) + 0.5) * self.ratio + self.low
        )
        return centres.astype(np.int32).clip(max=self.size - 1)

    def filter_integers(self, resample: str, x: jax.Array) -> jax.Array:
        """In float64 and in Pillow's order, since sums often end within rounding of a half."""
        start, weight = self.windows(resample)
        pixels = (start + np.arange(weight.shape[1])[:, None]).clip(max=self.size - 1)
        shape = (*x.shape[: self.position], self.out, *x.shape[self.position + 1 :])

        def add(total: jax.Array, tap: Any) -> tuple[jax.Array, None]:
            values = lax.convert_element_type(arrays.take(x, self.position, tap[0]), np.float64)
            term = values * arrays.along(tap[1], self.position, x.ndim)
            # The select changes no value. It keeps the product out of a fused multiply-add.
            return total + jnp.where(jnp.isnan(term), 0, term), None

        with jax.enable_x64(True):
            zeros = jnp.zeros_like(x, np.float64, shape)
            total, _ = lax.scan(add, zeros, (pixels.astype(np.int32), weight.T))
            rounded = jnp.trunc(total + jnp.where(total < 0, -0.5, 0.5))
            limits = np.iinfo(x.dtype)
            return rounded.clip(float(limits.min), float(limits.max)).astype(x.dtype)
