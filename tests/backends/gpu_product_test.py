"""A kernel's matrix products, alone: on a card, in our interpreter, and in Mosaic GPU's own.

Only the last runs `mosaic.py`'s pipeline of copies, barriers and `wgmma` without a card, and it
raises on a race.
"""

import functools
import importlib
import types
import unittest
from unittest import mock

import gpu_support
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

from jaxkernels._src.pallas.gpu import interpreter, launch
from jaxkernels._src.pallas.gpu.block import OPERAND, PRODUCT_ROWS, Product, Tile
from jaxkernels._src.pallas.indexing import fold

# Odd, so that the second product starts on other barrier phases than the first.
_STEPS = 3


class _Products(metaclass=parameterized.TestGeneratorMetaclass):
    interpret = False

    @parameterized.parameters(
        ("bfloat16", Tile(PRODUCT_ROWS, 8, 8), Product(tiles=2)),
        ("float32", Tile(PRODUCT_ROWS, 8, 4), Product()),
        ("float16", Tile(PRODUCT_ROWS, 8, 8), Product(transposed=True)),
        ("float32", Tile(PRODUCT_ROWS, 16, 4), Product(transposed=True)),
    )
    def test_two_products_in_a_row(self, dtype, tile, product):
        if not launch.has_products(interpret=self.interpret):
            self.skipTest("This card has no fused kernels.")
        outputs, depth = product.tiles * tile.width, _STEPS * tile.width
        # Small integers, whose products are exact in every type.
        a, b = (np.round(support.random((n, depth), scale=3)) for n in (tile.rows, 2 * outputs))

        def kernel(block, _, a, operand, y):
            rows = block.down()

            def loop(add, sums):
                def step(i, sums):
                    return add(sums, i, a.load(rows, rows >= 0, tile.span(i, depth)))

                return fold(_STEPS, step, sums)

            for half in range(2):
                for i, sums in enumerate(block.multiply(operand, half * outputs, 0, _STEPS, loop)):
                    y.store(rows, rows >= 0, tile.span(half * product.tiles + i, 2 * outputs), sums)

        def call(inputs):
            result = {"y": jax.ShapeDtypeStruct((tile.rows, 2 * outputs), jnp.float32)}
            options = {"interpret": self.interpret, "product": product}
            return launch.run("product", kernel, (1,), tile, inputs, result, **options)[0]

        y = jax.jit(call)({"a": a.astype(dtype), OPERAND: b.astype(dtype)})
        if product.transposed:
            a = np.hstack([square.T for square in np.hsplit(a, _STEPS)])
        np.testing.assert_array_equal(y, a @ b.T)


@gpu_support.on_gpu
class RealProductTest(_Products, support.TestCase):
    pass


class InterpretedProductTest(_Products, support.TestCase):
    interpret = True


@unittest.skipUnless(launch.compiler() == "mosaic", "Needs JAX 0.11.2 or later.")
class MosaicInterpreterTest(_Products, parameterized.TestCase):
    def setUp(self):
        super().setUp()
        mosaic = importlib.import_module("jaxkernels._src.pallas.gpu.mosaic")
        plain = interpreter.Block(Tile(PRODUCT_ROWS, 1, 1), None)
        access = types.SimpleNamespace(
            load=lambda _, ref, index: plain.gather(ref, index, index >= 0),
            store=lambda _, ref, index, values: plain.scatter(ref, index, index >= 0, values),
        )
        simulation = mosaic.plgpu.InterpretGPUParams(detect_races=True)
        kernel = functools.partial(mosaic.plgpu.kernel, interpret=simulation)
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))
        self.enter_context(mock.patch.object(mosaic, "access", access))
        self.enter_context(mock.patch.object(mosaic.plgpu, "kernel", kernel))
        # A launch does not expect the interpreter's callbacks.
        self.enter_context(
            mock.patch.object(launch.launch, "run", lambda _, call, arrays, __: call(*arrays))
        )


if __name__ == "__main__":
    absltest.main()
