"""Under Equinox's per-example `vmap`, a convolution runs the kernels of the batched call."""

import re

import extras
import forms
import jax
import support
from absl.testing import absltest, parameterized

extras.require("equinox")

from benchmarks import equinox_vmap  # noqa: E402


class PerExampleTest(parameterized.TestCase):
    @parameterized.parameters("conv2d", "depthwise conv2d", "deform_conv2d")
    def test_training_runs_the_same_kernels(self, name):
        layer, x = equinox_vmap.LAYERS[name](4), support.random((3, 4, 6, 5))

        def lowered(mapped):
            with forms.native():
                options = {"mapped": mapped, "training": True}
                return jax.jit(lambda *args: equinox_vmap.step(*args, **options)).lower(layer, x)

        programs = lowered(mapped=True), lowered(mapped=False)
        # A key identifies a kernel's code, which is compiled for exact shapes.
        mapped, batched = (sorted(re.findall(r"key = -?\d+", p.as_text())) for p in programs)
        self.assertGreaterEqual(len(batched), 3)
        self.assertEqual(mapped, batched)
        jax.tree.map(support.assert_close, *(program.compile()(layer, x) for program in programs))


if __name__ == "__main__":
    absltest.main()
