"""A kernel's loads, stores and atomic adds, alone. No interpreter runs the compiled ones.

The same tests hold the interpreter's stand-ins to the same results.
"""

import gpu_support
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

from jaxkernels._src.pallas.gpu import launch
from jaxkernels._src.pallas.gpu.block import Span, Tile

_ROWS = 300


def _run(kernel, tile, inputs, output, interpret):
    """`kernel(rows, live, span, **matrices)` over `_ROWS` rows, which fill no tile exactly."""
    channels = inputs["x"].shape[-1]

    def for_tile(block, chunk, number, **matrices):
        rows = number * tile.rows + block.down()
        kernel(rows, rows < _ROWS, tile.span(chunk, channels), **matrices)

    def call(inputs):
        grid = -(-channels // tile.width), -(-_ROWS // tile.rows)
        options = {"interpret": interpret, "zeroed": True}
        return launch.run("access", for_tile, grid, tile, inputs, {"y": output}, **options)[0]

    return call


class _Accesses(metaclass=parameterized.TestGeneratorMetaclass):
    interpret = False

    def run_kernel(self, kernel, inputs, expected, tile=None):
        tile = tile or Tile.fit(inputs["x"].shape[-1], inputs["x"].dtype, rows_per_thread=2)
        output = jax.ShapeDtypeStruct(expected.shape, expected.dtype)
        y = jax.jit(_run(kernel, tile, inputs, output, self.interpret))(inputs)
        np.testing.assert_array_equal(y, expected, strict=True)

    # Every size of access, from 1 to 16 bytes, and rows that end inside a tile.
    @parameterized.parameters(
        ("uint8", 3), ("bfloat16", 1), ("float16", 6), ("float32", 10), ("bfloat16", 72)
    )
    def test_loads_and_stores_follow_only_live_rows(self, dtype, channels):
        x = support.random((_ROWS, channels), dtype)
        places = np.random.default_rng(0).permuted(np.tile(np.arange(_ROWS), (2, 1)), axis=1).T
        # Far out of bounds, so that following one faults.
        places[::5, 0], places[::7, 1] = -(2**20), -(2**20)

        def copy(rows, live, span, x, places, y):
            source, target = (places.read(rows, live, i) for i in range(2))
            y.store(target, live & (target >= 0), span, x.load(source, live & (source >= 0), span))

        expected = np.zeros_like(x)
        source, target = places[(places >= 0).all(1)].T
        expected[target] = x[source]
        self.run_kernel(copy, {"x": x, "places": places.astype(np.int32)}, expected)

    @parameterized.parameters(("float32", 1), ("float32", 6), ("float32", 40), ("float64", 2))
    def test_adds_that_collide_all_count(self, dtype, channels):
        self.enable(dtype)
        x = np.round(support.random((_ROWS, channels), dtype, scale=9))

        def add(rows, live, span, x, y):
            y.add(rows & 3, live & (rows & 3 != 2), span, x.load(rows, live, span))

        expected = x.reshape(-1, 4, channels).sum(0)
        expected[2] = 0
        self.run_kernel(add, {"x": x}, expected)

    def test_one_number_of_each_row(self):
        x = np.round(support.random((_ROWS, 32), scale=9))

        def total(rows, live, span, x, y):
            y.write(rows, live, 1, x.load(rows, live, span).sum(1) + x.scalar(7))

        self.run_kernel(total, {"x": x}, np.stack([0 * x[:, 0], x.sum(1) + x[7, 0]], axis=1))

    def test_nested_vmaps_give_each_example_its_own_rows(self):
        x, other = support.random((3, _ROWS, 4)), support.random((2, _ROWS, 4))

        def add(rows, live, span, x, other, y):
            y.add(rows, live, span, x.load(rows, live, span) + other.load(rows, live, span))

        output = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
        one = _run(add, Tile.fit(4, x.dtype, 1), {"x": x}, output, self.interpret)
        both = jax.vmap(jax.vmap(lambda a, b: one({"x": a, "other": b}), (None, 0)), (0, None))
        np.testing.assert_array_equal(jax.jit(both)(x, other), x[:, None] + other[None])


@gpu_support.on_gpu
class RealAccessTest(_Accesses, support.TestCase):
    pass


class InterpretedAccessTest(_Accesses, support.TestCase):
    interpret = True

    def setUp(self):
        super().setUp()
        self.compile_quickly()

    @parameterized.parameters((-1, 0, 0), (0, 1, 0), (0, 0, 1))
    def test_what_would_fault_shows_as_nan(self, read_shift, write_shift, misalignment):
        def copy(rows, live, span, x, y):
            values = x.load(rows + read_shift, rows < _ROWS - 1, Span(span.first + misalignment))
            y.store(rows + write_shift, live, span, values)

        inputs = {"x": jnp.ones((_ROWS, 2))}
        y = _run(copy, Tile(128, 1, 2), inputs, jax.typeof(inputs["x"]), True)(inputs)
        self.assertTrue(np.isnan(y).any())


if __name__ == "__main__":
    absltest.main()
