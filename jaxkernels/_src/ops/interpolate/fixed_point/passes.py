"""The integer weights of one axis, and the XLA form that applies them."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
from jax import lax

from jaxkernels._src import arrays

HEIGHT, WIDTH = 1, 2
# XLA fuses this many taps into one loop. More would only take longer to compile.
_UNROLLED = 16


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    """Output `i` is `sum(weight[i] * x[start[i]:][:taps]) / 2**bits`, rounded and clipped.

    Halves round up. `axis` is `HEIGHT` or `WIDTH`, of `(N, H, W, C)`.
    """

    axis: int
    start: npt.NDArray[np.int32]
    weight: npt.NDArray[np.int32]
    bits: int

    @classmethod
    def rounded(
        cls, axis: int, size: int, start: npt.NDArray[Any], weight: npt.NDArray[Any], bits: int
    ) -> Self:
        """From float weights, which are 0 beyond the `size` pixels of the axis."""
        whole = np.trunc(weight * 2.0**bits + np.copysign(0.5, weight)).astype(np.int32)
        taps = int(np.flatnonzero(whole.any(axis=0)).max(initial=0)) + 1
        # A window moves back from the edge, so that even its taps of weight 0 lie inside.
        overhang = np.maximum(start + taps - size, 0)
        columns = (np.arange(taps) - overhang[:, None]) % taps
        moved = np.take_along_axis(whole, columns, axis=1)
        return cls(axis, (start - overhang).astype(np.int32), moved, bits)

    @classmethod
    def picking(cls, axis: int, pixels: npt.NDArray[np.int32]) -> Self:
        return cls(axis, pixels, np.ones((len(pixels), 1), np.int32), bits=0)

    @property
    def only_picks(self) -> bool:
        """Whether each output is a copy of the pixel at its `start`."""
        return self.weight.shape[1] == 1 and bool((self.weight == 1 << self.bits).all())

    @property
    def half(self) -> int:
        return 1 << self.bits >> 1

    def shape(self, before: tuple[int, ...]) -> tuple[int, ...]:
        return (*before[: self.axis], len(self.start), *before[self.axis + 1 :])

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.only_picks:
            return arrays.take(x, self.axis, self.start)

        def add(total: jax.Array, tap: Any) -> tuple[jax.Array, None]:
            index, weight = tap
            values = arrays.take(x, self.axis, index).astype(np.int32)
            return total + values * arrays.along(weight, self.axis, x.ndim), None

        indices = self.start + np.arange(self.weight.shape[1], dtype=np.int32)[:, None]
        total = jnp.full_like(x, self.half, np.int32, self.shape(x.shape))
        total, _ = lax.scan(add, total, (indices, self.weight.T), unroll=_UNROLLED)
        return (total >> self.bits).clip(0, 255).astype(np.uint8)


class Recipe(Protocol):
    """What a front end makes its passes from. It is hashable, and equal ones share a kernel."""

    def __hash__(self) -> int: ...

    def passes(self) -> Sequence[Pass]: ...
