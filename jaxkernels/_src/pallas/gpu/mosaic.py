"""Runs a GPU kernel on Mosaic GPU. Its matrix products need Hopper, and all else sm_80."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from jaxkernels._src.pallas.gpu import access, block

plgpu: Any = mosaic_gpu
_WARP = 32
# A step fills one stage of shared memory while the last step's product reads the other.
_STAGES = 2


@dataclasses.dataclass(frozen=True)
class Block(block.Block):
    # For a product: its two operands and its result in shared memory, and a barrier for each stage.
    scratch: tuple[Any, ...] = ()

    def gather(self, ref: Any, index: jax.Array, live: jax.Array) -> jax.Array:
        return access.load(self._layout(index), ref, jnp.where(live, index, -1))

    def scatter(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        access.store(self._layout(index), ref, jnp.where(live, index, -1), values)

    def scatter_add(self, ref: Any, index: jax.Array, live: jax.Array, values: jax.Array) -> None:
        access.add(self._layout(index), ref, jnp.where(live, index, -1), values)

    def distributed(self, values: jax.Array) -> jax.Array:
        result: jax.Array = plgpu.layout_cast(values, self._layout(values))
        return result

    def _layout(self, values: jax.Array) -> Any:
        layout = _layout(self.tile.lanes, self.tile.vector)
        return layout if values.ndim == 2 else layout.reduce(1)

    def multiply(
        self, operand: block.Matrix, row: Any, column: Any, steps: int, loop: block.Loop
    ) -> list[jax.Array]:
        assert self.product is not None
        left, right, result, arrived = self.scratch
        transposed, width = self.product.transposed, self.tile.width
        outputs = self.product.tiles * width

        def fetch(step: Any) -> None:
            stage = lax.rem(step, jnp.int32(_STAGES))
            part = operand.part(row, column + step * width, outputs, width)
            plgpu.copy_gmem_to_smem(part, right.at[stage], arrived.at[stage])

        def accumulate(sums: Any) -> Any:
            def add(nothing: Any, step: Any, tile: jax.Array) -> Any:
                stage = lax.rem(step, jnp.int32(_STAGES))
                a = left.at[stage]
                if transposed and left.dtype.itemsize == 4:
                    # The tensor cores transpose only half types themselves.
                    result[...] = tile
                    turned = result.transpose((1, 0))
                    a[...] = plgpu.load(turned, layout=_layout(4, 1), optimized=False)
                else:
                    a[...] = tile.astype(left.dtype)
                    a = a.transpose((1, 0)) if transposed else a
                plgpu.commit_smem()
                plgpu.barrier_wait(arrived.at[stage])
                plgpu.wgmma(sums, a, right.at[stage].transpose((1, 0)))
                # Waits only for the product before, which frees the other stage. This product and
                # the next fetch then run during the next step's loads.
                plgpu.wgmma_wait(1)
                pl.when(step + 1 < steps)(lambda: fetch(step + 1))
                return nothing

            fetch(jnp.int32(0))
            loop(add, ())
            return sums[...]

        sums = pl.run_scoped(accumulate, plgpu.ACC((block.PRODUCT_ROWS, outputs), jnp.float32))
        tiles = []
        for first in range(0, outputs, width):
            # Through shared memory, from the tensor cores' layout to the tile's.
            result[...] = sums[:, first : first + width]
            layout = _layout(self.tile.lanes, self.tile.vector)
            tiles.append(plgpu.load(result, layout=layout, optimized=False))
        return tiles


def _layout(lanes: int, vector: int) -> Any:
    """A tiling, then which of its axes run over warps, over lanes, and within a vector."""
    tiles = [(threads // lanes, lanes * vector) for threads in (block.THREADS, _WARP)]
    if lanes == 1:
        return plgpu.Layout.TILED(plgpu.Tiling(tuple(tiles)), (-4,), (-2,), -1)
    return plgpu.Layout.TILED(plgpu.Tiling((*tiles, (vector,))), (-5,), (-3, -2), -1)


def _scratch(launch: block.Launch, dtype: Any) -> list[Any]:
    assert launch.product is not None

    def shared(dtype: Any, *shape: int) -> Any:
        line = block.LINE_BYTES // jnp.dtype(dtype).itemsize
        swizzled = plgpu.TilingTransform((8, line)), plgpu.SwizzleTransform(block.LINE_BYTES)
        return plgpu.SMEM(shape, dtype, transforms=swizzled)

    rows, width = launch.tile.shape
    result = shared(jnp.float32, rows, width)
    if launch.tile.vector * 4 > block.VECTOR_BYTES:
        # A swizzle would tear such a long vector of float32 apart.
        tiled = (plgpu.TilingTransform((2, launch.tile.vector)),)
        result = plgpu.SMEM((rows, width), jnp.float32, transforms=tiled)
    return [
        shared(dtype, _STAGES, rows, width),
        shared(dtype, _STAGES, launch.product.tiles * width, width),
        result,
        plgpu.Barrier(num_barriers=_STAGES),
    ]


def call(launch: block.Launch, *inputs: jax.Array) -> list[jax.Array]:
    arrays = len(inputs) + len(launch.outputs)

    def body(*refs: Any) -> None:
        here = Block(launch.tile, launch.product, refs[arrays:])
        launch.body(here, lax.axis_index("block"), *refs[:arrays])

    operands = [array for array in inputs if array.ndim == 2]
    sums = [jax.new_ref(jnp.zeros(o.shape, o.dtype)) for o in launch.outputs if launch.zeroed]
    results = plgpu.kernel(
        body,
        out_type=[] if launch.zeroed else launch.outputs,
        scratch_types=_scratch(launch, operands[0].dtype) if launch.product else (),
        grid=(launch.blocks,),
        grid_names=("block",),
        kernel_name=launch.name,
    )(*inputs, *sums)
    return [jax.freeze(ref) for ref in sums] if launch.zeroed else list(results)
