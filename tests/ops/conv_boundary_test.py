"""`boundary=`, against `jnp.pad` and a convolution without padding."""

import functools

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_MODES = {"border": "edge", "reflection": "reflect", "wrap": "wrap"}
# The algorithm, the shapes of x and the weight, the padding, and other options.
_LAYERS = (
    ("direct", (2, 9, 11, 5), (3, 4, 5, 7), [(2, 1), (0, 3)], {"stride": (2, 1)}),
    ("direct", (1, 3, 1, 4, 5), (2, 3, 3, 5, 3), [(7, 2), (1, 1), (9, 9)], {"dilation": 1}),
    ("direct", (3, 29, 6), (5, 3, 4), [(-2, 7)], {"groups": 2, "dilation": 2}),
    ("stationary direct", (1, 3, 4, 70), (3, 3, 70, 67), [(1, 2), (1, 1)], {}),
    ("winograd", (2, 21, 22, 33), (3, 3, 33, 35), [(1, 1), (1, 1)], {}),
    ("depthwise", (2, 6, 39, 21), (3, 5, 1, 21), [(1, 1), (2, 4)], {"groups": 21, "stride": 2}),
    ("planes", (2, 13, 21, 2), (3, 7, 1, 2), [(2, 0), (3, 3)], {"groups": 2}),
    ("pointwise", (3, 7, 48, 5), (3, 1, 5, 6), [(2, 1), (0, 0)], {}),
)


def _padded_first(convolve, boundary, padding, x, weight):
    x = jnp.pad(x, [(0, 0), *np.maximum(padding, 0).tolist(), (0, 0)], _MODES[boundary])
    return convolve(x, weight, padding=np.minimum(padding, 0), implementation="xla")


class BoundaryTest(support.TestCase):
    @parameterized.parameters(
        (*layer, boundary, form)
        for i, layer in enumerate(_LAYERS)
        for j, boundary in enumerate(_MODES)
        for form in (forms.NATIVE[(i + j) % 3], *[("cpu", "portable")[i % 2]] * (i % 3 == j))
    )
    def test_values_and_gradients(self, algorithm, x, weight, padding, options, boundary, form):
        name, arrays = (
            f"conv{len(padding)}d",
            {"x": support.random(x), "weight": support.random(weight, seed=1)},
        )
        convolve = functools.partial(getattr(jk, name), **options)
        layout = "channels_first" if algorithm == "pointwise" else "channels_last"

        def ours(x, weight):
            if layout == "channels_last":
                return convolve(x, weight, padding=padding, boundary=boundary)
            x, weight = jnp.moveaxis(x, -1, 1), jnp.moveaxis(weight, (-1, -2), (0, 1))
            y = convolve(x, weight, padding=padding, boundary=boundary, data_format=layout)
            return jnp.moveaxis(y, 1, -1)

        exact = getattr(jk.reference, name)(**arrays, **options, padding=padding, boundary=boundary)
        cotangent = support.random(exact.shape, seed=2)
        oracle = functools.partial(_padded_first, convolve, boundary, padding)
        with forms.use(form):
            found = native_support.run_with_gradients(ours, arrays, cotangent)
            text = jax.jit(ours).lower(**arrays).as_text()
        native_support.assert_same(found, support.value_and_gradients(oracle, arrays, cotangent))
        support.assert_close(found[0], exact)
        if form in forms.NATIVE:
            self.assertIn(algorithm, found[2][0])
            self.assertNotIn("concatenate", text)

    @parameterized.parameters(zip(_MODES, ("replicate", "reflect", "circular"), strict=True))
    def test_agrees_with_pytorch(self, boundary, mode):
        torch = pytest.importorskip("torch")
        layer, x = (
            torch.nn.Conv2d(16, 24, 3, padding=2, padding_mode=mode),
            support.random((2, 16, 30, 31)),
        )
        weight, bias = (parameter.detach().numpy() for parameter in layer.parameters())
        y = jk.conv2d(
            x, weight, bias, padding=2, boundary=boundary.upper(), data_format="channels_first"
        )
        support.assert_close(y, layer(torch.tensor(x)).detach())

    def test_an_unknown_boundary_is_refused(self):
        arrays = np.ones((4, 2), "f4"), np.ones((1, 2, 2), "f4")
        functions = jk.conv1d, jk.reference.conv1d
        self.assert_refused(
            ValueError, "boundary must be one of", functions, *arrays, boundary="edge"
        )


if __name__ == "__main__":
    absltest.main()
