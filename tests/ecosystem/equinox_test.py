"""Under Equinox's per-example `vmap`, a convolution runs the kernels of the batched call."""

import functools
import re

import extras
import forms
import jax
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

extras.require("equinox")

import equinox as eqx  # noqa: E402


def _conv(layer, x):
    options = {"padding": 1, "groups": layer.groups, "data_format": "channels_first"}
    return jk.conv2d(x, layer.weight, layer.bias.ravel(), **options)


def _deform(layers, x):
    offset = _conv(layers[0], x)
    return jk.deform_conv2d(x, offset, layers[1].weight, padding=1, data_format="channels_first")


class PerExampleTest(parameterized.TestCase):
    @parameterized.parameters("conv2d", "depthwise conv2d", "deform_conv2d")
    def test_training_runs_the_same_kernels(self, name):
        new = functools.partial(eqx.nn.Conv2d, 4, kernel_size=3, key=jax.random.key(0))
        apply, layer = {
            "conv2d": (_conv, new(4)),
            "depthwise conv2d": (_conv, new(4, groups=4)),
            "deform_conv2d": (_deform, (new(18), new(4))),
        }[name]
        x = support.random((3, 4, 6, 5))

        def lowered(forward):
            def step(layer, x):
                y, pull = eqx.filter_vjp(forward, layer, x)
                return y, pull(y)

            with forms.native():
                return jax.jit(step).lower(layer, x)

        programs = lowered(jax.vmap(apply, (None, 0))), lowered(apply)
        # A key identifies a kernel's code, which is compiled for exact shapes.
        mapped, batched = (sorted(re.findall(r"key = -?\d+", p.as_text())) for p in programs)
        self.assertGreaterEqual(len(batched), 3)
        self.assertEqual(mapped, batched)
        jax.tree.map(support.assert_close, *(program.compile()(layer, x) for program in programs))


if __name__ == "__main__":
    absltest.main()
