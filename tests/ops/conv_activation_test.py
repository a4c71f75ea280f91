"""`activation=` with a function, against the same function applied by XLA."""

import functools
import math

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_FUSED = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "exact gelu": functools.partial(jax.nn.gelu, approximate=False),
    "hard swish": jax.nn.hard_swish,
    "sigmoid": jax.nn.sigmoid,
    "tanh": jnp.tanh,
    "elu": jax.nn.elu,
    "mish": jax.nn.mish,
    "our swish": jk.swish,
    "a user's own": lambda x: jnp.where(x < 0, x / (1 - x), jnp.sqrt(abs(x) + 1) - x**-2 * 0),
}
_ELEMENTARY = {
    "exp": (lax.exp, np.exp),
    "expm1": (lax.expm1, np.expm1),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, np.log1p),
    "tanh": (lax.tanh, np.tanh),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "erf": (lax.erf, np.vectorize(math.erf)),
    "erfc": (lax.erfc, np.vectorize(math.erfc)),
}
# An algorithm, the shapes of x and the weight, and options.
_LAYERS = (
    ("direct", (2, 9, 11, 5), (3, 2, 5, 37), {"stride": 2, "padding": 3}),
    ("stationary direct", (1, 3, 4, 70), (3, 3, 70, 67), {"stride": 2, "padding": 1}),
    ("winograd", (2, 21, 22, 33), (3, 3, 33, 35), {"padding": 1}),
    ("depthwise", (2, 6, 19, 21), (3, 3, 1, 21), {"groups": 21}),
    ("planes", (2, 13, 21, 2), (3, 5, 1, 2), {"groups": 2}),
    ("pointwise", (2, 7, 16, 16), (5, 7, 1, 1), {"data_format": "channels_first"}),
    ("direct", (2, 6, 9, 8), (5, 6, 2, 2), {"data_format": "channels_first"}),
)


def _work_of_xla(function, *args):
    """The elementwise operations that the lowered program leaves to XLA."""
    text = jax.jit(function).lower(*args).as_text()
    names = "add", "multiply", "divide", "exponential", "tanh", "erf", "select", "maximum"
    return [name for name in names if f"hlo.{name}" in text]


class ActivationTest(support.TestCase):
    def check(self, convolve, arrays, activation):
        def separate(**arrays):
            return activation(convolve(**arrays, implementation="xla"))

        fused = functools.partial(convolve, activation=activation)
        cotangent = support.random(jax.eval_shape(separate, **arrays).shape, seed=5)
        ours = native_support.run_with_gradients(fused, arrays, cotangent)
        native_support.assert_same(ours, support.value_and_gradients(separate, arrays, cotangent))
        return ours[2]

    @parameterized.parameters((name, i) for i, name in enumerate(_FUSED))
    def test_is_fused_with_and_without_a_gradient(self, name, i):
        algorithm, x, weight, options = _LAYERS[i % len(_LAYERS)]
        channels = weight[0 if "data_format" in options else -1]
        arrays = {
            "x": support.random(x),
            "weight": support.random(weight, seed=1, scale=(math.prod(weight) / channels) ** -0.5),
            "bias": support.random((channels,), seed=2),
        }
        convolve = functools.partial(jk.conv2d, **options)
        fused = functools.partial(convolve, activation=_FUSED[name])
        with forms.native((16, 8, 4)[i % 3]):
            self.assertIn(algorithm, self.check(convolve, arrays, _FUSED[name])[0])
            self.assertEmpty(_work_of_xla(fused, *arrays.values()))
            # Beside its two scratch arrays, the kernel stores the result and at most one residual.
            forward = jax.jit(lambda *a: jax.vjp(fused, *a)).lower(*arrays.values()).as_text()
            self.assertRegex(forward, r":[34] = stablehlo.custom_call @jaxkernels_native")

    @parameterized.parameters("conv_transpose1d", "conv_transpose3d", "deform_conv2d")
    def test_the_other_convolutions(self, name):
        rank = int(name[-2])
        arrays = {
            "x": support.random((2, *[6] * rank, 7)),
            "weight": support.random((*[3] * rank, 7, 7), seed=1, scale=0.2),
            "bias": support.random((7,), seed=2),
        }
        options = {"stride": 2}
        if name.startswith("deform"):
            arrays["offset"] = support.random((2, 2, 2, 18), seed=3)
        convolve = functools.partial(getattr(jk, name), **options)
        reference = functools.partial(getattr(jk.reference, name), **arrays, **options)
        with forms.native():
            self.check(convolve, arrays, jax.nn.silu)
            for activation in (jax.nn.gelu, "leaky_relu"):
                fused = functools.partial(convolve, activation=activation)
                self.assertEmpty(_work_of_xla(lambda arrays, f=fused: f(**arrays), arrays))
                support.assert_close(fused(**arrays), reference(activation=activation))

    @parameterized.parameters(jnp.sin, jax.nn.softmax, lambda x: x[::-1])
    def test_a_function_that_cannot_be_fused_still_works(self, activation):
        arrays = {"x": support.random((2, 9, 8, 5)), "weight": support.random((1, 2, 5, 6), seed=1)}
        with forms.native():
            self.check(jk.conv2d, arrays, activation)

    def test_a_function_may_close_over_traced_and_changing_values(self):
        x, weight = support.random((2, 9, 8, 5)), support.random((1, 2, 5, 6), seed=1)
        sums, slopes = jk.reference.conv2d(x, weight), support.random((1, 1, 1, 6), seed=2)

        def prelu(slopes):
            return jk.conv2d(x, weight, activation=lambda y: jnp.where(y > 0, y, y * slopes))

        with forms.native():
            for scale in (1, 3):
                support.assert_close(
                    prelu(slopes * scale), np.where(sums > 0, sums, sums * slopes * scale)
                )
            gradient = jax.grad(lambda slopes: prelu(slopes).sum())(slopes)
        support.assert_close(gradient, np.minimum(sums, 0).sum((0, 1, 2), keepdims=True))

    @parameterized.product(dtype=("bfloat16", "float16"), form=("native", "cpu", "tpu"))
    def test_half_types_are_rounded_once(self, dtype, form):
        x, weight = support.random((2, 9, 8, 5), dtype), support.random((3, 3, 5, 6), dtype, seed=1)
        with forms.use(form):
            y = jk.conv2d(x, weight, activation=jax.nn.silu)
        self.assertEqual(y.dtype, x.dtype)
        support.assert_close(y, jk.reference.conv2d(x, weight, activation=jax.nn.silu))

    def test_a_function_that_changes_the_shape_is_refused(self):
        with self.assertRaisesRegex(ValueError, "activation must be elementwise"):
            jk.conv1d(np.ones((4, 2), "f4"), np.ones((1, 2, 2), "f4"), activation=jax.nn.glu)

    @parameterized.product(name=list(_ELEMENTARY), lanes=(16, 4))
    def test_elementary_functions_are_accurate_to_four_units_in_the_last_place(self, name, lanes):
        function, exact = _ELEMENTARY[name]
        sizes = np.concatenate([np.geomspace(1e-37, 3e38, 20_000), np.linspace(0, 110, 44_000)])
        x = np.concatenate([sizes, -sizes, np.resize([np.inf, -np.inf, np.nan, -1], 32)]).astype(
            "f4"
        )
        identity = functools.partial(jk.conv1d, weight=np.ones((1, 1, 32), "f4"), groups=32)
        with forms.native(lanes), np.errstate(all="ignore"):
            y = np.asarray(identity(x.reshape(-1, 32), activation=function)).ravel()
            expected = exact(support.widen(x))
            expected = np.where(np.isinf(expected.astype("f4")), expected.astype("f4"), expected)
        # XLA flushes subnormal numbers to zero.
        np.testing.assert_allclose(y, expected, 4 * 2.0**-23, np.finfo("f4").tiny)


if __name__ == "__main__":
    absltest.main()
