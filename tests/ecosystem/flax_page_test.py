"""Runs the snippets of docs/flax.md, and its conversion on every kind of `nnx.ConvTranspose`."""

import functools
import pathlib
import re

import extras
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

extras.require("flax")

from flax import nnx  # noqa: E402

_PAGE = (pathlib.Path(__file__).parents[2] / "docs/flax.md").read_text(encoding="utf-8")
_SNIPPETS = re.findall(r"^```python\n(.*?)^```", _PAGE, re.DOTALL | re.MULTILINE)


@functools.cache
def _run(snippet):
    """The names that it defines. Each starts with none, so that it can be pasted alone."""
    names = {"__name__": __name__}
    exec(snippet, names)
    return names


class PageTest(parameterized.TestCase):
    @parameterized.named_parameters((f"_{i}", snippet) for i, snippet in enumerate(_SNIPPETS))
    def test_snippet(self, snippet):
        extras.require(*re.findall(r"import (equinox)", snippet))
        self.assertIn("assert ", snippet)
        _run(snippet)

    @parameterized.parameters(False, True)
    def test_conv_transpose_conversion(self, transpose_kernel):
        (snippet,) = [snippet for snippet in _SNIPPETS if "class ConvTranspose" in snippet]
        cases = [
            (kernel, {"strides": stride, "padding": padding})
            for kernel, stride in [((3, 4), None), ((1, 2), 3), ((4, 5), (2, 3))]
            for padding in ("SAME", "VALID", 1, [(0, 4), 2])
        ]
        cases += [
            ((2,), {"strides": 4, "kernel_dilation": 2, "padding": "VALID", "use_bias": False}),
            ((3, 1, 2), {"strides": 2, "kernel_dilation": (2, 1, 3)}),
            ((3,), {"mask": np.float32([1, 0, 2]).reshape(3, 1, 1).repeat(3, 1).repeat(3, 2)}),
        ]
        common = {"transpose_kernel": transpose_kernel, "bias_init": _numpy_init}
        common |= {"kernel_init": _numpy_init, "rngs": nnx.Rngs(0)}
        layers = [
            [kind(3, 3, kernel, **options, **common) for kernel, options in cases]
            for kind in (_run(snippet)["ConvTranspose"], nnx.ConvTranspose)
        ]

        @jax.jit
        def run(inputs):
            return [[layer(x) for layer, x in zip(row, inputs, strict=True)] for row in layers]

        ours, theirs = run([support.random((2, *[4] * len(kernel), 3)) for kernel, _ in cases])
        for actual, expected, case in zip(ours, theirs, cases, strict=True):
            support.assert_close(actual, expected, what=str(case))

    def test_a_default_conv_transpose_kernel_needs_the_conversion(self):
        layer, x = nnx.ConvTranspose(3, 3, (3, 3), rngs=nnx.Rngs(0)), support.random((1, 4, 4, 3))
        untouched = jk.reference.conv_transpose2d(x, layer.kernel, padding="SAME")
        self.assertGreater(abs(untouched - np.asarray(layer(x))).max(), 0.1)


def _numpy_init(_, shape, dtype):
    """Flax's own initializers would compile once for each shape."""
    return jax.device_put(support.random(shape, dtype))


if __name__ == "__main__":
    absltest.main()
