"""What a GPU kernel is written against, whichever backend compiles it.

A block of 128 threads works on one tile: pixels or queries down, channels across. A kernel holds
three kinds of values: scalars, one number for each row, `(rows,)`, and whole tiles.
"""

import abc
import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkernels._src.pallas.indexing import power_of_two

THREADS = 128
# The most that a thread moves with one instruction, and what neighbouring threads cover together.
VECTOR_BYTES = 16
LINE_BYTES = 128
# The rows of a tensor-core product.
PRODUCT_ROWS = 64
# The name of the input that is the right-hand side of a kernel's products.
OPERAND = "operand"


@dataclasses.dataclass(frozen=True)
class Tile:
    """`lanes` neighbouring threads share a row, with `vector` channels each. All powers of two."""

    rows: int
    lanes: int
    vector: int

    @property
    def width(self) -> int:
        return self.lanes * self.vector

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows, self.width

    @classmethod
    def fit(cls, channels: int, dtype: Any, rows_per_thread: int) -> "Tile":
        """The widest aligned vectors, over at most one cache line of each row."""
        itemsize = max(np.dtype(dtype).itemsize, 2)
        vector = math.gcd(channels, VECTOR_BYTES // itemsize)
        lanes = min(power_of_two(channels // vector), LINE_BYTES // (vector * itemsize), 16)
        return cls(THREADS // lanes * rows_per_thread, lanes, vector)

    def span(self, chunk: Any, channels: int, start: Any = 0) -> "Span":
        """The `chunk`th run of a tile's width, among `channels` that begin at `start`."""
        first = chunk * self.width
        return Span(start + first, channels - first if channels % self.width else None)


class Span(NamedTuple):
    """A tile's columns in an array. Both numbers are multiples of the tile's `vector`."""

    first: Any
    # How many of them exist, or None if all do.
    count: Any = None


@dataclasses.dataclass(frozen=True)
class Product:
    """The matrix products of a kernel, whose tile has `PRODUCT_ROWS` rows."""

    # Tiles of sums, side by side.
    tiles: int = 1
    # Whether the sum runs over the rows of a square tile, and not over its columns.
    transposed: bool = False


# `add(sums, step, tile)` gives the new sums. A loop calls it for step 0, 1, ..., and returns them.
Add = Callable[[Any, Any, jax.Array], Any]
Loop = Callable[[Add, Any], Any]


@dataclasses.dataclass(frozen=True)
class Block(abc.ABC):
    """A backend implements the three accesses, on flat arrays, and may replace the rest."""

    tile: Tile
    product: Product | None

    @abc.abstractmethod
    def gather(self, ref: Any, index: jax.Array, live: jax.Array) -> jax.Array:
        """The elements at `index`, and 0 where not `live`."""

    @abc.abstractmethod
    def scatter(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None: ...

    @abc.abstractmethod
    def scatter_add(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        """Adds atomically, in no fixed order."""

    def distributed(self, values: jax.Array) -> jax.Array:
        """Row numbers or a tile, dealt to the threads as `Tile` says."""
        return values

    def down(self) -> jax.Array:
        """Each row's number."""
        return self.distributed(lax.iota(jnp.int32, self.tile.rows))

    def across(self) -> jax.Array:
        """A tile of column numbers."""
        return self.distributed(lax.broadcasted_iota(jnp.int32, self.tile.shape, 1))

    def spread(self, rows: jax.Array) -> jax.Array:
        """A tile that repeats each row's number."""
        return self.distributed(lax.broadcast_in_dim(rows, self.tile.shape, (0,)))

    def full(self, value: Any, dtype: Any) -> jax.Array:
        return self.distributed(jnp.full(self.tile.shape, value, dtype))

    def full_rows(self, value: Any, dtype: Any) -> jax.Array:
        return self.distributed(jnp.full(self.tile.rows, value, dtype))

    def multiply(
        self, operand: "Matrix", row: Any, column: Any, steps: int, loop: Loop
    ) -> list[jax.Array]:
        """The float32 sum of `tile @ part.T` over the `steps` steps of `loop`, cut into tiles.

        The first part of `operand` starts at `row` and `column`, and each next one to its right.
        """
        assert self.product is not None
        width, axis = self.tile.width, 0 if self.product.transposed else 1

        def add(sums: list[jax.Array], step: Any, tile: jax.Array) -> list[jax.Array]:
            def product(i: int) -> jax.Array:
                part = operand.part(row + i * width, column + step * width, width, width)[...]
                axes = ((axis,), (1,)), ((), ())
                return lax.dot_general(
                    tile.astype(part.dtype), part, axes, lax.Precision.DEFAULT, jnp.float32
                )

            return [total + product(i) for i, total in enumerate(sums)]

        sums: list[jax.Array] = loop(add, [self.full(0, jnp.float32)] * self.product.tiles)
        return sums


@dataclasses.dataclass(frozen=True)
class Matrix:
    """An array in GPU memory, whose columns are its last axis.

    An index is not followed where `live` is false, and must be in bounds everywhere else.
    """

    block: Block
    ref: Any
    columns: int
    # Under vmap, the row at which this block's example begins.
    first_row: Any = 0

    def load(self, row: jax.Array, live: jax.Array, span: Span) -> jax.Array:
        """A tile, with 0 where not `live`."""
        return self.block.gather(self.ref, *self._tile(row, live, span))

    def store(self, row: jax.Array, live: jax.Array, span: Span, values: jax.Array) -> None:
        self.block.scatter(self.ref, *self._tile(row, live, span), values.astype(self.ref.dtype))

    def add(self, row: jax.Array, live: jax.Array, span: Span, values: jax.Array) -> None:
        self.block.scatter_add(self.ref, *self._tile(row, live, span), values)

    def read(self, row: jax.Array, live: jax.Array, column: Any) -> jax.Array:
        """One number of each row."""
        return self.block.gather(self.ref, self._flat(row, column), live)

    def write(self, row: jax.Array, live: jax.Array, column: Any, values: jax.Array) -> None:
        self.block.scatter(self.ref, self._flat(row, column), live, values.astype(self.ref.dtype))

    def scalar(self, row: Any) -> jax.Array:
        """The first number of one row."""
        value: jax.Array = self.ref[self._flat(row, 0)]
        return value

    def part(self, row: Any, column: Any, height: int, width: int) -> Any:
        """A reference to a rectangle of the `OPERAND`, the one array that is not flat."""
        return self.ref.at[jax.ds(self.first_row + row, height), jax.ds(column, width)]

    def _flat(self, row: Any, column: Any) -> Any:
        return row * self.columns + (self.first_row * self.columns + column)

    def _tile(self, row: jax.Array, live: jax.Array, span: Span) -> tuple[jax.Array, jax.Array]:
        block = self.block
        if self.columns % block.tile.vector:
            raise ValueError(f"rows of {self.columns} elements misalign {block.tile}")
        across, live = block.across(), block.spread(live)
        index = block.spread(self._flat(row, span.first)) + across
        return index, live if span.count is None else live & (across < span.count)


@dataclasses.dataclass(frozen=True)
class Launch:
    """A kernel as a backend takes it: `body(block, number, *inputs, *outputs)` for each number."""

    name: str
    body: Callable[..., None]
    blocks: int
    tile: Tile
    product: Product | None
    outputs: list[jax.ShapeDtypeStruct]
    # Whether the outputs start as zeros, and not undefined.
    zeroed: bool
