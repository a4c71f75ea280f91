"""The GPU kernels of 2-D pooling. Each element of a result is written once, by one thread.

Arrays are channels-last. A *winner* is the number of the tap that holds a window's maximum, or -1
for an empty window.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src import arguments, gpu_launch
from jaxkernels._src.gpu_launch import Tile
from jaxkernels._src.indexing import across, blocks, down, fold, power_of_two, split, within
from jaxkernels._src.pool import tables
from jaxkernels._src.pool.spec import PoolSpec
from jaxkernels._src.triton import Index, Matrix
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
class _Block:
    """A tile of the result: `image` and `place` are columns, and `channels` is a row."""

    image: jax.Array
    place: Sequence[jax.Array]
    channels: jax.Array
    index: Index
    live: jax.Array

    def at(self, place: Sequence[jax.Array], extents: Sequence[int]) -> Index:
        """The same images and channels, at `place` in an array of `extents`."""
        return (self.image * extents[0] + place[0]) * extents[1] + place[1], self.channels


def maximum(plan: Plan, x: jax.Array, *, find_winners: bool) -> list[jax.Array]:
    """The maxima and, if asked for, the winners."""
    floating = jnp.issubdtype(x.dtype, jnp.floating)
    wide = arguments.accumulator(x.dtype) if floating else x.dtype

    def kernel(block: _Block, x: Matrix, y: Matrix, winners: Matrix | None = None) -> None:
        def compare(tap: jax.Array, carry: tuple[jax.Array, jax.Array]) -> Any:
            best, winner = carry
            value, real = _tap(plan, block, tap, x)
            value = value.astype(wide)
            # A NaN beats everything but an earlier NaN.
            better = real & ((winner < 0) | (~(value <= best) & (best == best)))
            return jnp.where(better, value, best), jnp.where(better, tap, winner)

        start = jnp.zeros(block.live.shape, wide), jnp.full(block.live.shape, -1, jnp.int32)
        best, winner = _over_taps(plan, plan.kernel, compare, start)
        y.store(block.index, block.live, best)
        if winners is not None:
            winners.store(block.index, block.live, winner)

    types = {"y": x.dtype}
    if find_winners:
        types["winners"] = np.dtype(np.int8 if math.prod(plan.kernel) <= 128 else np.int32)
    return _run(plan, "forward", kernel, [axis.out for axis in plan.spec.axes], types, x=x)


def collect(plan: Plan, x: jax.Array, winners: jax.Array | None = None) -> jax.Array:
    """The average of each window or, given `winners`, the element that each names."""
    wide = arguments.accumulator(x.dtype)

    def kernel(
        block: _Block, x: Matrix, y: Matrix, winners: Matrix | None = None, **divisors: Matrix
    ) -> None:
        winner = winners and winners.load(block.index, block.live).astype(jnp.int32)

        def add(tap: jax.Array, total: jax.Array) -> jax.Array:
            value = _tap(plan, block, tap, x)[0].astype(wide)
            return total + (value if winner is None else jnp.where(winner == tap, value, 0))

        total = _over_taps(plan, plan.kernel, add, jnp.zeros(block.live.shape, wide))
        if winners is None:
            total /= _divisor(plan, block.place, **divisors)
        y.store(block.index, block.live, total)

    name = "forward" if winners is None else "tangent"
    outs = [axis.out for axis in plan.spec.axes]
    inputs = _divisors(plan, wide) if winners is None else {"winners": winners}
    return _run(plan, name, kernel, outs, {"y": x.dtype}, x=x, **inputs)[0]


def spread(plan: Plan, g: jax.Array, winners: jax.Array | None = None) -> jax.Array:
    """The transpose of `collect`, as a gather: each input visits the windows that cover it."""
    axes, wide = plan.spec.axes, arguments.accumulator(g.dtype)
    counts = [blocks(a.kernel, a.stride) if a.dilation == 1 else a.kernel for a in axes]

    def kernel(
        block: _Block, x: Matrix, y: Matrix, winners: Matrix | None = None, **divisors: Matrix
    ) -> None:
        def add(step: jax.Array, total: jax.Array) -> jax.Array:
            place, taps, covers = zip(
                *map(_covering, axes, block.place, split(step, counts[1])), strict=True
            )
            index = block.at(place, [axis.out for axis in axes])
            live = block.live & covers[0] & covers[1]
            value = x.load(index, live).astype(wide)
            if winners is None:
                return total + value / _divisor(plan, place, **divisors)
            won = winners.load(index, live).astype(jnp.int32) == taps[0] * axes[1].kernel + taps[1]
            return total + jnp.where(won, value, 0)

        y.store(
            block.index,
            block.live,
            _over_taps(plan, counts, add, jnp.zeros(block.live.shape, wide)),
        )

    inputs = _divisors(plan, wide) if winners is None else {"winners": winners}
    sizes = [axis.size for axis in axes]
    return _run(plan, "backward", kernel, sizes, {"y": g.dtype}, x=g, **inputs)[0]


def default_tile(channels: int) -> Tile:
    """Up to 16 elements a thread; with 8, ptxas spills to stay within 32 registers. Not timed."""
    width = min(power_of_two(channels), 64)
    return Tile(min(2048 // width, 256), width)


def _run(
    plan: Plan,
    name: str,
    kernel: Callable[..., None],
    extents: Sequence[int],
    types: dict[str, Any],
    **inputs: jax.Array,
) -> list[jax.Array]:
    """Calls `kernel` for each block of results with the spatial `extents` and these `types`."""
    batch, _, _, channels = inputs["x"].shape
    tile = plan.tile or default_tile(channels)

    def for_block(column: jax.Array, block: jax.Array, **matrices: Matrix) -> None:
        row = block * tile.pixels + down(tile.pixels)
        image, pixel = split(row, math.prod(extents))
        lanes = column * tile.channels + across(tile.channels)
        live = (image < batch) & (lanes < channels)
        kernel(_Block(image, split(pixel, extents[1]), lanes, (row, lanes), live), **matrices)

    shape = batch, *extents, channels
    return gpu_launch.run(
        f"{'max' if plan.spec.divisor is None else 'avg'}_pool_{name}",
        for_block,
        (blocks(channels, tile.channels), blocks(math.prod(shape[:3]), tile.pixels)),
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


def _tap(plan: Plan, block: _Block, tap: jax.Array, x: Matrix) -> tuple[jax.Array, jax.Array]:
    """One tap of each window, and whether it lies in the input."""
    axes = plan.spec.axes
    place = [
        out * axis.stride + (step * axis.dilation - axis.low)
        for out, step, axis in zip(block.place, split(tap, axes[1].kernel), axes, strict=True)
    ]
    real = block.live & within(place[0], axes[0].stop) & within(place[1], axes[1].stop)
    return x.load(block.at(place, [axis.size for axis in axes]), real), real


def _covering(axis: Sliding, position: jax.Array, candidate: jax.Array) -> tuple[jax.Array, ...]:
    """A window that may cover `position`, the tap with which it would, and whether it does."""
    padded = position + axis.low
    tap = candidate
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


def _divisor(plan: Plan, place: Sequence[jax.Array], rows: Matrix, columns: Matrix) -> jax.Array:
    zero = jnp.zeros((1, 1), jnp.int32)
    height, width = (
        factors.load((jnp.minimum(window, axis.out - 1), zero), zero == 0)
        for factors, window, axis in zip((rows, columns), place, plan.spec.axes, strict=True)
    )
    return height * width
