"""The sampler's three GPU kernels: each query's sum of samples, and its two gradients.

An operator says where the samples lie. Only the image's gradient uses atomic adds.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxkernels._src import arguments
from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Block, Matrix, Span, Tile
from jaxkernels._src.pallas.indexing import blocks, fold, split
from jaxkernels._src.sampler.gpu.corners import Corners

# The corners of one step's samples.
Locate = Callable[[jax.Array], Corners]


@dataclasses.dataclass(frozen=True)
class Queries:
    """A tile of queries, by their numbers. Those past the last are not `live`."""

    block: Block
    number: jax.Array
    live: jax.Array


@dataclasses.dataclass(frozen=True)
class Sampler:
    """Images are `(..., channels)`, and results and their cotangents `(*shape, channels)`."""

    name: str
    shape: tuple[int, ...]
    # The samples of each query. If it is an array of `shape`, a tile takes as many as its longest.
    steps: int | jax.Array
    # `locate(queries, **fields)(step)`, where each of `fields` has become a `Matrix`.
    locate: Callable[..., Locate]
    fields: Mapping[str, jax.Array | None]
    interpret: bool
    # `(steps, groups, channels)`, to multiply the samples by. Queries take the groups in turn.
    factors: jax.Array | None = None
    # For the benchmark's sweep. By default, each kernel takes its `default_tile`.
    tile: Tile | None = None

    def sample(self, x: jax.Array, dtype: Any) -> jax.Array:
        channels, wide = x.shape[-1], arguments.accumulation_dtype(x.dtype)
        tile = self.tile or default_tile(channels, x.dtype)

        def kernel(walk: _Walk, chunk: jax.Array, x: Matrix, y: Matrix) -> None:
            span, queries = tile.span(chunk, channels), walk.queries

            def add(step: jax.Array, total: jax.Array) -> jax.Array:
                return total + walk.scaled(step, span, walk.locate(step).sample(x, span))

            total = fold(walk.steps, add, queries.block.full(0, wide))
            y.store(queries.number, queries.live, span, total)

        y = jax.ShapeDtypeStruct((*self.shape, channels), dtype)
        return self._run("forward", kernel, tile, blocks(channels, tile.width), {"x": x}, y=y)[0]

    def input_gradient(self, x: Any, g: jax.Array) -> jax.Array:
        """In the accumulation dtype. Only `x`'s shape and type are used."""
        channels, wide = x.shape[-1], arguments.accumulation_dtype(x.dtype)
        tile = self.tile or default_tile(channels, wide)

        def kernel(walk: _Walk, chunk: jax.Array, g: Matrix, dx: Matrix) -> None:
            span = tile.span(chunk, channels)
            cotangent = g.load(walk.queries.number, walk.queries.live, span).astype(wide)

            def add(step: jax.Array, _: None) -> None:
                walk.locate(step).add_to(dx, span, walk.scaled(step, span, cotangent))

            fold(walk.steps, add, None)

        dx, chunks = jax.ShapeDtypeStruct(x.shape, wide), blocks(channels, tile.width)
        return self._run("input_gradient", kernel, tile, chunks, {"g": g}, zeroed=True, dx=dx)[0]

    def field_gradients(self, x: jax.Array, g: jax.Array, **outputs: Any) -> list[jax.Array]:
        """Arrays like `outputs`, which the corners' `pull_back` fills."""
        channels, wide = x.shape[-1], arguments.accumulation_dtype(x.dtype)
        tile = self.tile or default_tile(channels, x.dtype)
        if tile.width == 1:
            # Mosaic GPU cannot lay out a sum over one column.
            tile = Tile(tile.rows // 2, lanes=2, vector=1)

        def kernel(walk: _Walk, _: jax.Array, x: Matrix, g: Matrix, **outputs: Matrix) -> None:
            def visit(step: jax.Array, _: None) -> None:
                corners, queries = walk.locate(step), walk.queries

                def add(chunk: jax.Array, sums: list[jax.Array]) -> list[jax.Array]:
                    span = tile.span(chunk, channels)
                    cotangent = g.load(queries.number, queries.live, span).astype(wide)
                    cotangent = walk.scaled(step, span, cotangent)
                    return corners.add_weight_gradients(sums, x, span, cotangent)

                zeros = [queries.block.full_rows(0, wide)] * len(corners.rows)
                assert corners.pull_back is not None
                corners.pull_back(fold(blocks(channels, tile.width), add, zeros), **outputs)

            fold(walk.steps, visit, None)

        structs = {key: jax.ShapeDtypeStruct(a.shape, a.dtype) for key, a in outputs.items()}
        return self._run("field_gradient", kernel, tile, 1, {"x": x, "g": g}, **structs)

    def _run(
        self,
        name: str,
        kernel: Callable[..., None],
        tile: Tile,
        chunks: int,
        inputs: Mapping[str, jax.Array],
        zeroed: Any = False,
        **outputs: jax.ShapeDtypeStruct,
    ) -> list[jax.Array]:
        count, locate, names = math.prod(self.shape), self.locate, list(self.fields)
        tiles = blocks(count, tile.rows)
        fixed, longest = self.steps, None
        if not isinstance(self.steps, int):
            padded = jnp.pad(self.steps.ravel(), (0, -count % tile.rows))
            fixed, longest = 0, padded.reshape(tiles, tile.rows).max(1, keepdims=True)
        groups = 0 if self.factors is None else self.factors.shape[1]

        def for_tile(block: Block, chunk: jax.Array, index: jax.Array, **matrices: Matrix) -> None:
            number = index * tile.rows + block.down()
            queries = Queries(block, number, number < count)
            fields = {key: matrices.pop(key) for key in names if key in matrices}
            steps = matrices.pop("steps").scalar(index) if "steps" in matrices else fixed
            factors = matrices.pop("factors", None)

            def scaled(step: jax.Array, span: Span, values: jax.Array) -> jax.Array:
                if factors is None:
                    return values
                row = step * groups + split(number, groups)[1]
                return values * factors.load(row, queries.live, span).astype(values.dtype)

            walk = _Walk(queries, steps, locate(queries, **fields), scaled)
            kernel(walk, chunk, **matrices)

        return launch.run(
            f"{self.name}_{name}",
            for_tile,
            (chunks, tiles),
            tile,
            {**inputs, **self.fields, "steps": longest, "factors": self.factors},
            outputs,
            interpret=self.interpret,
            zeroed=zeroed,
        )


def default_tile(channels: int, dtype: Any) -> Tile:
    """It compiles without spills, and has not been timed."""
    return Tile.fit(channels, dtype, rows_per_thread=1)


@dataclasses.dataclass(frozen=True)
class _Walk:
    """A tile's way through its samples."""

    queries: Queries
    steps: Any
    locate: Locate
    # `scaled(step, span, tile)` is the tile times the sampler's factors.
    scaled: Callable[[jax.Array, Span, jax.Array], jax.Array]
