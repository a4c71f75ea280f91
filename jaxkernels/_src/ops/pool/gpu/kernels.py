"""The GPU kernels of 2-D pooling. Each element of a result is written once, by one thread.

Arrays are channels-last. A window's argmax is the number of the tap that holds its maximum, or -1
if the window is empty.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments
from jaxkernels._src.ops.pool import tables
from jaxkernels._src.ops.pool.spec import PoolSpec
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Block, Matrix, Span, Tile
from jaxkernels._src.pallas.indexing import blocks, fold, split, within
from jaxkernels._src.windows import Sliding

# Loops over at most this many taps are unrolled, which puts all their loads in flight at once.
_UNROLLED_TAPS = 9


@dataclasses.dataclass(frozen=True)
class Plan:
    spec: PoolSpec
    interpret: bool
    tile: Tile | None = None

    @property
    def kernel(self) -> list[int]:
        return [axis.kernel for axis in self.spec.axes]


@dataclasses.dataclass(frozen=True)
class _Pixels:
    """A tile of the result. Each row is the pixel at `place` in `image`."""

    block: Block
    image: jax.Array
    place: Sequence[jax.Array]
    row: jax.Array
    live: jax.Array
    channels: Span

    def row_at(self, place: Sequence[jax.Array], extents: Sequence[int]) -> jax.Array:
        """In the same images, at `place` in an array of `extents`."""
        return (self.image * extents[0] + place[0]) * extents[1] + place[1]

    def store(self, y: Matrix, values: jax.Array) -> None:
        y.store(self.row, self.live, self.channels, values)


def maximum(plan: Plan, x: jax.Array, *, find_argmax: bool) -> list[jax.Array]:
    """The maxima and, if asked for, the argmax."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        wide = arguments.accumulation_dtype(x.dtype)
    else:
        wide = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.int32)

    def kernel(pixels: _Pixels, x: Matrix, y: Matrix, argmax: Matrix | None = None) -> None:
        block = pixels.block

        def compare(tap: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            best, best_tap = carry
            value, real = _tap(plan, pixels, tap, x)
            value = value.astype(wide)
            # A NaN beats everything but an earlier NaN. Mosaic GPU cannot negate short vectors.
            beats = (best == best) ^ (value <= best)
            better = block.spread(real) & ((best_tap < 0) | beats)
            return jnp.where(better, value, best), jnp.where(better, tap, best_tap)

        start = block.full(0, wide), block.full(-1, jnp.int32)
        best, best_tap = _over_taps(plan, plan.kernel, compare, start)
        pixels.store(y, best)
        if argmax is not None:
            pixels.store(argmax, best_tap)

    types = {"y": x.dtype}
    if find_argmax:
        types["argmax"] = np.dtype(np.int8 if math.prod(plan.kernel) <= 128 else np.int32)
    return _run(plan, "forward", kernel, [axis.out for axis in plan.spec.axes], types, x=x)


def collect(plan: Plan, x: jax.Array, argmax: jax.Array | None = None) -> jax.Array:
    """The average of each window or, given `argmax`, the element that each names."""
    wide = arguments.accumulation_dtype(x.dtype)

    def kernel(
        pixels: _Pixels, x: Matrix, y: Matrix, argmax: Matrix | None = None, **divisors: Matrix
    ) -> None:
        best_tap = None if argmax is None else argmax.load(pixels.row, pixels.live, pixels.channels)

        def add(tap: jax.Array, total: jax.Array) -> jax.Array:
            value = _tap(plan, pixels, tap, x)[0].astype(wide)
            if best_tap is None:
                return total + value
            return total + jnp.where(best_tap.astype(jnp.int32) == tap, value, 0)

        total = _over_taps(plan, plan.kernel, add, pixels.block.full(0, wide))
        if argmax is None:
            total /= pixels.block.spread(_divisor(pixels.place, pixels.live, **divisors))
        pixels.store(y, total)

    name = "forward" if argmax is None else "tangent"
    outs = [axis.out for axis in plan.spec.axes]
    inputs = _divisors(plan, wide) if argmax is None else {"argmax": argmax}
    return _run(plan, name, kernel, outs, {"y": x.dtype}, x=x, **inputs)[0]


def spread(plan: Plan, g: jax.Array, argmax: jax.Array | None = None) -> jax.Array:
    """The transpose of `collect`, as a gather: each input visits the windows that cover it."""
    axes, wide = plan.spec.axes, arguments.accumulation_dtype(g.dtype)
    counts = [blocks(a.kernel, a.stride) if a.dilation == 1 else a.kernel for a in axes]

    def kernel(
        pixels: _Pixels, x: Matrix, y: Matrix, argmax: Matrix | None = None, **divisors: Matrix
    ) -> None:
        block = pixels.block

        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            place, taps, covers = zip(
                *map(_covering, axes, pixels.place, split(step, counts[1])), strict=True
            )
            live = pixels.live & covers[0] & covers[1]
            index = pixels.row_at(place, [axis.out for axis in axes]), live, pixels.channels
            value = x.load(*index).astype(wide)
            if argmax is None:
                return total + value * block.spread(1 / _divisor(place, live, **divisors))
            tap = block.spread(taps[0] * axes[1].kernel + taps[1])
            return total + jnp.where(argmax.load(*index).astype(jnp.int32) == tap, value, 0)

        pixels.store(y, _over_taps(plan, counts, add, block.full(0, wide)))

    inputs = _divisors(plan, wide) if argmax is None else {"argmax": argmax}
    sizes = [axis.size for axis in axes]
    return _run(plan, "backward", kernel, sizes, {"y": g.dtype}, x=g, **inputs)[0]


def default_tile(channels: int, dtype: Any) -> Tile:
    """It compiles without spills, and has not been timed."""
    return Tile.fit(channels, dtype, rows_per_thread=1)


def _run(
    plan: Plan,
    name: str,
    kernel: Callable[..., None],
    extents: Sequence[int],
    types: dict[str, Any],
    **inputs: jax.Array,
) -> list[jax.Array]:
    """Calls `kernel` for each tile of results with the spatial `extents` and these `types`."""
    batch, _, _, channels = inputs["x"].shape
    tile = plan.tile or default_tile(channels, inputs["x"].dtype)

    def for_tile(block: Block, chunk: jax.Array, number: jax.Array, **matrices: Matrix) -> None:
        row = number * tile.rows + block.down()
        image, pixel = split(row, math.prod(extents))
        place, span = split(pixel, extents[1]), tile.span(chunk, channels)
        kernel(_Pixels(block, image, place, row, image < batch, span), **matrices)

    shape = batch, *extents, channels
    return launch.run(
        f"{'max' if plan.spec.divisor is None else 'avg'}_pool_{name}",
        for_tile,
        (blocks(channels, tile.width), blocks(math.prod(shape[:3]), tile.rows)),
        tile,
        inputs,
        {key: jax.ShapeDtypeStruct(shape, dtype) for key, dtype in types.items()},
        interpret=plan.interpret,
    )


def _over_taps(
    plan: Plan, counts: Sequence[int], step: Callable[[jax.Array, Any], Any], carry: Any
) -> Any:
    taps = math.prod(counts)
    return fold(taps, step, carry, unroll=taps <= _UNROLLED_TAPS and not plan.interpret)


def _tap(plan: Plan, pixels: _Pixels, tap: jax.Array, x: Matrix) -> tuple[jax.Array, jax.Array]:
    """One tap of each window, and whether it lies in the input."""
    axes = plan.spec.axes
    place = [
        out * axis.stride + (step * axis.dilation - axis.low)
        for out, step, axis in zip(pixels.place, split(tap, axes[1].kernel), axes, strict=True)
    ]
    real = pixels.live & within(place[0], axes[0].stop) & within(place[1], axes[1].stop)
    return x.load(pixels.row_at(place, [axis.size for axis in axes]), real, pixels.channels), real


def _covering(axis: Sliding, position: jax.Array, candidate: jax.Array) -> tuple[jax.Array, ...]:
    """A window that may cover `position`, the tap with which it would, and whether it does."""
    padded = position + axis.low
    tap = jnp.full_like(padded, candidate)
    if axis.dilation == 1:
        # Only every stride-th tap can land here.
        tap = split(jnp.maximum(padded, 0), axis.stride)[1] + candidate * axis.stride
    start = padded - tap * axis.dilation
    window, rest = split(jnp.maximum(start, 0), axis.stride)
    covers = (start >= 0) & (rest == 0) & (window < axis.out) & (tap < axis.kernel)
    return window, tap, covers & (position < axis.stop)


def _divisors(plan: Plan, dtype: Any) -> dict[str, jax.Array]:
    rows, columns = (jnp.asarray(factor[:, None], dtype) for factor in tables.divisors(plan.spec))
    return {"rows": rows, "columns": columns}


def _divisor(
    place: Sequence[jax.Array], live: jax.Array, rows: Matrix, columns: Matrix
) -> jax.Array:
    """That of the windows at `place`, and 1 where not `live`."""
    return jnp.where(live, rows.read(place[0], live, 0) * columns.read(place[1], live, 0), 1)
