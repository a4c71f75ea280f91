"""Runs a GPU kernel over a grid, on the backend that this JAX has, or says why it cannot."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import backend as jax_backend

from jaxkernels._src.pallas import launch
from jaxkernels._src.pallas.gpu.block import OPERAND, Block, Launch, Matrix, Product, Tile
from jaxkernels._src.pallas.indexing import split

_AMPERE, _HOPPER = (8, 0), (9, 0)


def compiler() -> str:
    """The module here that compiles kernels for a GPU."""
    return "mosaic" if jax.__version_info__ >= (0, 11, 2) else "triton"


def capability() -> tuple[int, ...]:
    """The default device's compute capability. Without a card, Mosaic GPU lowers for Hopper."""
    device = jax_backend.get_default_device()
    # AMD's cards have names such as "gfx942".
    if device.platform != "gpu" or device.compute_capability.startswith("gfx"):
        return _HOPPER
    return tuple(map(int, device.compute_capability.split(".")))


def has_products(*, interpret: bool) -> bool:
    """Whether kernels can use `Block.multiply`."""
    return interpret or compiler() == "triton" or capability() == _HOPPER


def refusal(arrays: Sequence[jax.Array], result_size: int, *, interpret: bool) -> str | None:
    """Why no GPU kernel can take `arrays`, if there is a reason."""
    if not interpret and capability() < _AMPERE:
        found = ".".join(map(str, capability()))
        return f"the kernels need compute capability 8.0 or later, and this card has {found}"
    return launch.refusal(arrays, result_size)


def run(
    name: str,
    kernel: Callable[..., None],
    grid: tuple[int, ...],
    tile: Tile,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct],
    *,
    interpret: bool,
    zeroed: bool = False,
    product: Product | None = None,
) -> list[jax.Array]:
    """Calls `kernel(block, *position, **matrices)` at each position of `grid`, first axis fastest.

    Every array reaches the kernel as a `Matrix`; an input that is `None` is left out. Outputs start
    as zeros if `zeroed`, and undefined otherwise.
    """
    given = {key: array for key, array in inputs.items() if array is not None}
    shapes = {key: array.shape for key, array in (given | dict(outputs)).items()}
    if 0 in grid or any(0 in shape for shape in shapes.values()):
        like = next(iter(given.values()))
        return [jnp.zeros_like(like, out.dtype, out.shape) for out in outputs.values()]
    backend = "interpreter" if interpret else compiler()
    one = Launch(name, kernel, math.prod(grid), tile, product, list(outputs.values()), zeroed)
    call = _Call(backend, one, grid, shapes).batchable()
    return launch.run(name, call, list(given.values()), one.outputs)


def _call_on(backend: str, whole: Launch, *inputs: jax.Array) -> list[jax.Array]:
    """Imports only the backend in use, since not every version of JAX has both compilers."""
    if backend == "mosaic":
        from jaxkernels._src.pallas.gpu.mosaic import call
    elif backend == "triton":
        from jaxkernels._src.pallas.gpu.triton import call
    else:
        from jaxkernels._src.pallas.gpu.interpreter import call
    return call(whole, *inputs)


@dataclasses.dataclass(frozen=True)
class _Call:
    """A kernel's launch for all the examples of every `vmap` around it, on one flat grid."""

    backend: str
    example: Launch
    grid: tuple[int, ...]
    # Of one example's inputs, then its outputs.
    shapes: Mapping[str, tuple[int, ...]]
    # Innermost first: each vmap's size, and which of the arrays have that axis.
    maps: tuple[tuple[int, Sequence[bool]], ...] = ()

    def batchable(self) -> Callable[..., list[jax.Array]]:
        def mapped(size: int, batched: Sequence[bool], *arrays: jax.Array) -> Any:
            results = [True] * len(self.example.outputs)
            wider = dataclasses.replace(self, maps=(*self.maps, (size, [*batched, *results])))
            return wider.batchable()(*arrays), results

        function = jax.custom_batching.custom_vmap(lambda *arrays: self._run(*arrays))
        function.def_vmap(mapped)
        return function

    def _run(self, *arrays: jax.Array) -> list[jax.Array]:
        batch = tuple(size for size, _ in reversed(self.maps))
        outputs = [jax.ShapeDtypeStruct(batch + o.shape, o.dtype) for o in self.example.outputs]
        if 0 in batch:
            return [jnp.zeros(out.shape, out.dtype) for out in outputs]
        whole = dataclasses.replace(
            self.example,
            body=self._body,
            blocks=self.example.blocks * math.prod(batch),
            outputs=[jax.ShapeDtypeStruct((out.size,), out.dtype) for out in outputs],
        )
        flat = [
            array.reshape(-1, array.shape[-1]) if key == OPERAND else array.ravel()
            for key, array in zip(self.shapes, arrays, strict=False)
        ]
        results = _call_on(self.backend, whole, *flat)
        return [result.reshape(out.shape) for result, out in zip(results, outputs, strict=True)]

    def _body(self, block: Block, number: jax.Array, *refs: Any) -> None:
        position = []
        for extent in (*self.grid, *(size for size, _ in self.maps)):
            number, index = split(number, extent)
            position.append(index)
        matrices = {}
        for i, ((key, shape), ref) in enumerate(zip(self.shapes.items(), refs, strict=True)):
            first_row: Any = 0
            rows = math.prod(shape[:-1])
            for index, (size, batched) in zip(position[len(self.grid) :], self.maps, strict=True):
                if batched[i]:
                    first_row, rows = first_row + index * rows, rows * size
            matrices[key] = Matrix(block, ref, shape[-1], first_row)
        self.example.body(block, *position[: len(self.grid)], **matrices)
