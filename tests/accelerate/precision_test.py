"""bfloat16: a model that is written in it, and `precision="bfloat16"` for one that is not."""

import functools

import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_LAST = "NHWC", "HWIO", "NHWC"
_X, _W = support.random((2, 9, 11, 35)), support.random((2, 3, 35, 40), seed=1, scale=0.1)


def conv(x, weight, stride=1, **options):
    return lax.conv_general_dilated(x, weight, (stride,) * 2, "SAME", None, None, _LAST, **options)


def _rounded(array):
    return np.asarray(array).astype(jnp.bfloat16).astype(np.float32)


def _types(function, *args):
    """The type in which each of the accelerated function's kernels multiplies."""
    return [row.dtype for row in jk.explain(function, *args).rows]


def _with_gradients(function, g, *args):
    y, pull = jax.vjp(function, *args)
    return y, *pull(g)


class PrecisionTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    @parameterized.product(
        layer=(
            (conv, _X.shape, _W.shape),
            (functools.partial(conv, stride=2), (1, 13, 12, 130), (3, 3, 130, 140)),
            (
                functools.partial(lax.conv_transpose, strides=(2, 2), padding="SAME"),
                _X.shape,
                _W.shape,
            ),
            (jnp.matmul, (300, 901), (901, 70)),
            (jnp.matmul, (3001, 20), (20, 33)),
        ),
        lanes=(16, 4),
    )
    def test_operands_are_rounded_and_nothing_else(self, layer, lanes):
        function, *shapes = layer
        x, weight = (support.random(shape, seed=1) for shape in shapes)
        g = support.random(jax.eval_shape(function, x, weight).shape, seed=2)
        step = functools.partial(_with_gradients, function)
        with forms.native(lanes):
            fast = jk.accelerate(step, precision="bfloat16")
            self.assertEqual(_types(fast, g, x, weight), ["bfloat16"] * 3)
            run = jk.prepare(lambda weight, x: function(x, weight), weight, precision="BFloat16")
            found = *jax.jit(fast)(g, x, weight), run(x)
        expected = jax.jit(step)(*map(_rounded, (g, x, weight)))
        for ours, theirs in zip(found, (*expected, expected[0]), strict=True):
            self.assertEqual(ours.dtype, np.float32)
            support.assert_close(ours, theirs)

    def test_it_holds_in_a_backward_pass_outside(self):
        with forms.native(16):
            gradient = jax.grad(
                lambda w: (jk.accelerate(conv, precision=jnp.bfloat16)(_X, w) * 1.001).sum()
            )(_W)
        support.assert_close(gradient, jax.grad(lambda w: conv(_rounded(_X), w).sum())(_W))

    @parameterized.parameters("given", "sliced", "drawn", "mapped", "scaled")
    def test_weights_that_are_updated_twice_stay_float32(self, origin):
        def two_steps(weight, x):
            for _ in range(2):
                weight += -1e-4 * jax.grad(lambda w: (jnp.tanh(x @ w) ** 2).mean())(weight)
            return weight

        def train(weight, x):
            if origin == "mapped":
                return jax.vmap(two_steps, (None, 0))(weight, x.reshape(2, 128, 128))
            if origin == "scaled":
                return jax.vmap(lambda s: two_steps(weight * s, x))(jnp.array([1.0, 0.5]))
            if origin == "drawn":
                weight = jax.random.normal(jax.random.key(0), weight.shape) / 8
            return two_steps(weight[:, :64] if origin == "sliced" else weight, x)

        args = support.random((128, 128), scale=0.1), support.random((256, 128))
        with forms.native(16):
            found = jax.jit(jk.accelerate(train, precision="bfloat16"))(*args)
        np.testing.assert_allclose(found, train(*args), atol=1e-7)

    def test_what_passes_between_precise_layers_stays_float32(self):
        def model(x, weight):
            y = conv(x, weight[..., :35], precision="highest")
            return conv(y + jnp.tanh(y), weight, precision="highest"), conv(y, weight)

        with forms.native(16):
            found, _ = jax.jit(jk.accelerate(model, precision="bfloat16"))(_X, _W)
        support.assert_close(found, model(_X, _W)[0])

    @parameterized.parameters(("bfloat16", None), (None, "bfloat16"))
    def test_it_holds_in_nested_calls(self, outer, inner):
        fast = jk.accelerate(jk.accelerate(conv, precision=inner), precision=outer)
        with forms.native(16):
            support.assert_close(jax.jit(fast)(_X, _W), conv(_rounded(_X), _rounded(_W)))

    def test_it_is_a_permission(self):
        exact = functools.partial(conv, precision="highest")
        # The target of 8 lanes has no instruction for bfloat16.
        for function, lanes, precision in (
            (exact, 16, "bfloat16"),
            (conv, 8, "bfloat16"),
            (conv, 16, None),
        ):
            with forms.native(lanes):
                fast = jk.accelerate(function, precision=precision)
                self.assertEqual(_types(fast, _X, _W), ["float32"])
                support.assert_close(fast(_X, _W), conv(_X, _W))
        text = (
            jax.jit(jk.accelerate(conv, precision="bfloat16"))
            .trace(_X, _W)
            .lower(lowering_platforms=("cuda",))
        )
        self.assertNotIn("bf16", text.as_text())

    def test_images_are_stored_narrow_and_softmax_stays_wide(self):
        def model(x, weight):
            y = jax.nn.relu(conv(x, weight))
            y = jax.nn.relu(conv(y, weight[:1, :1, :1].repeat(40, 2)) + y).reshape(2, 99, 1, 40)
            return jax.nn.dot_product_attention(y, y, y)

        with forms.whole_networks(16):
            fast = jax.jit(jk.accelerate(model, precision="bfloat16"))
            self.assertNotRegex(fast.lower(_X, _W).as_text(), "tensor<(2x9x11|198|2x99)x40xf32>")
            self.assertEqual(_types(fast, _X, _W), ["bfloat16"] * 3)
            error = np.linalg.norm(fast(_X, _W) - model(_X, _W)) / np.linalg.norm(model(_X, _W))
        self.assertBetween(error, 1e-4, 3e-2)

    @parameterized.parameters("float16", "int8", "highest", np.float32)
    def test_any_other_value_is_refused(self, precision):
        self.assert_refused(
            ValueError, "precision must be", [jk.accelerate, jk.prepare], conv, precision=precision
        )

    @parameterized.parameters(16, 8, 4)
    def test_an_inverted_residual_in_bfloat16_is_one_kernel(self, lanes):
        def block(x, first, filters, last):
            y = jax.nn.relu6(
                conv(jax.nn.relu6(conv(x, first) + 1), filters, feature_group_count=37)
            )
            return conv(y, last) + x

        shapes = (3, 19, 17, 19), (1, 1, 19, 37), (3, 3, 1, 37), (1, 1, 37, 19)
        # Small whole numbers, whose sums need no rounding.
        arrays = [support.random(shape, scale=0.6).round().astype(jnp.bfloat16) for shape in shapes]
        with forms.whole_networks(lanes):
            self.assertEqual(
                native_support.kernels_of(jk.accelerate(block), *arrays), ["separable bands"]
            )
            np.testing.assert_array_equal(jk.accelerate(block)(*arrays), block(*arrays))

    @parameterized.parameters("conv3d", "conv_transpose3d")
    def test_our_operators_take_the_instruction_forward_and_backward(self, name):
        x, weight = (
            support.random((1, 4, 5, 6, 20), "bfloat16"),
            support.random((2, 2, 2, 20, 20), "bfloat16"),
        )

        def layer(x, weight):
            return getattr(jk, name)(x, weight, weight[0, 0, 0, 0], activation="relu")

        with forms.native(16):
            step = functools.partial(_with_gradients, layer)
            self.assertEqual(_types(step, layer(x, weight), x, weight), ["bfloat16"] * 3)


if __name__ == "__main__":
    absltest.main()
