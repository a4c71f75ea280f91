"""What `accelerate` takes over and fuses, as the lowered program and `explain` show it."""

import functools
import re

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
_X, _W = support.random((2, 12, 11, 16)), support.random((3, 3, 16, 16), seed=1, scale=0.1)
_VECTOR = support.random((1, 1, 1, 16), seed=2)


def conv(x, weight, padding="SAME"):
    return lax.conv_general_dilated(x, weight, (1, 1), padding, dimension_numbers=_LAST)


def _gradients(function):
    return lambda *args: jax.vjp(function, *args)[1](function(*args))


class FusionTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        self.enter_context(forms.whole_networks(16))

    def left_to_xla(self, function, *args):
        """Checks the accelerated function, and returns what XLA still has to compute."""
        lowered = jax.jit(jk.accelerate(function)).lower(*args)
        compiled = lowered.compile()
        jax.tree.map(support.assert_close, compiled(*args), jax.jit(function)(*args))
        names = set(re.findall(r"stablehlo\.(\w+)", lowered.as_text()))
        return names - {"custom_call", "constant", "reshape", "return"}

    def test_a_residual_block_is_two_kernels_and_nothing_else(self):
        def block(x, weight, scale):
            y = jax.nn.silu((conv(x, weight) - scale) * scale + 1)
            return jax.nn.relu(conv(y, weight) * scale + x)

        self.assertEmpty(self.left_to_xla(block, _X, _W, _VECTOR))
        first, second = jk.explain(block, _X, _W, _VECTOR).rows
        self.assertEqual(
            (first.note, second.note), ("sub, mul, add, logistic, mul", "mul, add, max")
        )
        self.assertEqual(first.shapes, "2x12x11x16, 3x3x16x16 -> 2x12x11x16")

    def test_two_branches_meet_in_the_later_kernel(self):
        def block(x, weight):
            main, shortcut = conv(x, weight), conv(x, weight[:1, :1])
            return jnp.tanh(main * 2 + shortcut * 3) * main

        self.assertContainsSubset(
            self.left_to_xla(block, _X, _W), {"slice", "multiply", "broadcast_in_dim"}
        )

    def test_a_residual_of_few_channels_that_is_the_start_of_a_larger_array(self):
        def layer(x, filters, larger):
            y = lax.conv_general_dilated(x, filters, (1, 1), "SAME", None, None, _LAST, 3)
            return y + larger[:2]

        self.left_to_xla(layer, _X[..., :3], _W[:, :, :1, :3], support.random((3, 12, 11, 3)))

    @parameterized.parameters("constant", "reflect", "edge", "wrap")
    def test_an_explicit_pad_is_not_copied(self, mode):
        def layer(x, weight):
            return conv(jnp.pad(x, [(0, 0), (2, 1), (0, 3), (0, 0)], mode), weight, "VALID")

        self.assertEmpty(self.left_to_xla(layer, _X, _W))

    @parameterized.parameters(
        ([(0, 0), (1, 1), (1, 1), (0, 0)], {"constant_values": 1}),
        ([(0, 0), (2, 2), (1, 1), (0, 0)], {"mode": "symmetric"}),
        ([(1, 0), (1, 1), (1, 1), (0, 0)], {}),
        ([(0, 0), (1, 1), (1, 1), (0, 0)], {"mode": "reflect"}),
    )
    def test_other_pads_stay(self, edges, options):
        left = self.left_to_xla(lambda x, w: conv(jnp.pad(x, edges, **options), w), _X, _W)
        self.assertNotEmpty(left & {"pad", "concatenate"})

    def test_a_channels_first_model_is_transposed_only_at_its_ends(self):
        def model(x, weight, bias):
            for _ in range(3):
                x = jax.nn.relu(lax.conv(x, weight, (1, 1), "SAME") + bias[None, :, None, None] + x)
                x = lax.reduce_window(x, -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 1, 1), "VALID")
            return jk.conv2d(x, weight, bias, activation="relu", data_format="channels_first") * 2

        arrays = _X.transpose(0, 3, 1, 2), _W.transpose(3, 2, 0, 1), _VECTOR.ravel()
        self.assertEqual(self.left_to_xla(model, *arrays), {"transpose"})
        text = jax.jit(jk.accelerate(model)).lower(*arrays).compile().as_text()
        self.assertLen(re.findall(r" transpose\(", text), 2)

    def test_our_own_operators_fuse_with_their_neighbours(self):
        def model(x, weight, bias, offset):
            y = jk.relu(jk.conv2d(x, weight, bias, padding=1) + x)
            y = jnp.tanh(jk.conv_general_dilated(y, weight, (1, 1), "SAME", None, None, _LAST))
            return jk.deform_conv2d(y, offset, weight, bias, padding=1, activation="relu") + y

        self.assertEmpty(
            self.left_to_xla(model, _X, _W, _VECTOR.ravel(), support.random((2, 12, 11, 18)))
        )

    @parameterized.parameters(
        {"window_strides": (2, 3), "lhs_dilation": (3, 2), "rhs_dilation": (2, 1)},
        {"window_strides": (2, 4), "lhs_dilation": (4, 6), "rhs_dilation": (2, 3)},
        {"window_strides": (1, 1), "lhs_dilation": (2, 2), "feature_group_count": 4},
        {"window_strides": (2, 1), "feature_group_count": 16},
        {"window_strides": (1, 2), "batch_group_count": 2},
    )
    def test_every_convolution_and_its_gradients(self, **options):
        weight = _W[:, :, : 16 // options.get("feature_group_count", 1)]
        layer = functools.partial(
            lax.conv_general_dilated, padding=[(2, -1), (1, 3)], dimension_numbers=_LAST, **options
        )
        self.assertNotIn("convolution", self.left_to_xla(_gradients(layer), _X, weight))

    @parameterized.parameters(True, False)
    def test_the_gradients_of_a_transposed_convolution_move_no_array(self, transpose_kernel):
        layer = functools.partial(
            lax.conv_transpose, strides=(2, 2), padding="SAME", transpose_kernel=transpose_kernel
        )
        left = self.left_to_xla(_gradients(layer), _X, _W)
        self.assertContainsSubset(left, {"reverse", "transpose"} if transpose_kernel else set())

    @parameterized.product(
        reduction=((-np.inf, lax.max), (0.0, lax.add)),
        window=((1, 3, 3, 1), (1, 1, 2, 3), (2, 2, 1, 1)),
        padding=("SAME", "VALID"),
    )
    def test_pools_and_their_gradients_with_ties(self, reduction, window, padding):
        def pool(x):
            return lax.reduce_window(x, *reduction, window, [min(n, 2) for n in window], padding)

        left = self.left_to_xla(_gradients(pool), _X.round())
        self.assertEmpty(left & {"reduce_window", "select_and_scatter", "pad"})

    def test_the_gradient_of_a_maximum_follows_xla_at_nan_and_infinity(self):
        x = _X.copy()
        x.flat[::7], x.flat[::11], x[0, :4] = np.nan, np.inf, -np.inf

        def total(x):
            return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME").sum()

        self.assertNotIn("select_and_scatter", self.left_to_xla(jax.grad(total), x))

    @parameterized.parameters(
        ((True, True), 3, 1, "SAME"),
        ((True, True), 5, 2, "SAME"),
        ((True, False), 3, 2, "VALID"),
        ((False, True), 3, 1, [(4, 3), (0, 1)]),
        ((True, True), 2, 2, [(3, 0), (1, 1)]),
    )
    def test_a_separable_block_is_one_kernel(self, has, size, stride, padding):
        def block(x, weight, filters):
            y = jax.nn.silu(conv(x, weight[:1, :1]) + 1) if has[0] else x
            y = lax.conv_general_dilated(y, filters, (stride,) * 2, padding, None, None, _LAST, 16)
            y = jax.nn.relu6(y * _VECTOR)
            y = conv(y, weight[1:2, :1]) if has[1] else y
            return y + x if y.shape == x.shape else y

        arrays = support.random((3, 19, 17, 16)), _W, support.random((size, size, 1, 16))
        self.assertEqual(
            native_support.kernels_of(jk.accelerate(block), *arrays), ["separable bands"]
        )
        self.assertEqual(self.left_to_xla(block, *arrays), {"slice"})

    @parameterized.product(axes=((0, 1, 2), (1, 2), (3,)), dtype=("float32", "bfloat16"))
    def test_statistics_stay_accurate_beside_a_large_mean(self, axes, dtype):
        x = support.random((4, 96, 96, 21), dtype)
        identity = np.eye(21, dtype=x.dtype)[None, None]

        def statistics(x):
            y = conv(x, identity).astype(np.float32) + 1000
            return y.mean(axes), y.var(axes)

        fast = jk.accelerate(statistics)
        self.assertNotIn("stablehlo.reduce", jax.jit(fast).lower(x).as_text())
        (mean, variance), exact = fast(x), support.widen(x.astype(np.float32) + 1000)
        np.testing.assert_allclose(mean, exact.mean(axes), 4e-7)
        np.testing.assert_allclose(variance, exact.var(axes), 2e-6)

    def test_a_training_step_leaves_no_image_to_xla(self):
        def loss(weight, scale, x):
            y = conv(x, weight)
            y = (
                (y - y.mean((0, 1, 2), keepdims=True))
                * lax.rsqrt(y.var((0, 1, 2), keepdims=True))
                * scale
            )
            return (
                conv(jnp.concatenate([jax.nn.silu(y), x], -1), jnp.tile(weight, (1, 1, 2, 1)))
                .var(-1)
                .sum()
            )

        gradient = jax.grad(loss, (0, 1))
        self.left_to_xla(gradient, _W, _VECTOR, _X)
        text = jax.jit(jk.accelerate(gradient)).lower(_W, _VECTOR, _X).as_text()
        on_images = set(
            re.findall(r"stablehlo\.(\w+).*2x12x11x(?:16|32)xf32>$", text, re.MULTILINE)
        )
        self.assertContainsSubset(on_images, {"reshape", "slice"})

    def test_the_mask_of_an_activation_after_a_norm_is_not_stored(self):
        def loss(weight, x):
            y = conv(x, weight)
            y = (y - y.mean((0, 1, 2), keepdims=True)) * lax.rsqrt(y.var((0, 1, 2), keepdims=True))
            return (conv(jax.nn.relu6(y), weight) ** 2).sum()

        self.left_to_xla(jax.grad(loss), _W, _X)
        text = jax.jit(jk.accelerate(jax.grad(loss))).lower(_W, _X).as_text()
        self.assertNotIn("x16xi1>", text)

    def test_a_dense_layer(self):
        def layer(x, weight, bias):
            return jax.nn.gelu(x @ weight + bias) + x

        self.assertEmpty(self.left_to_xla(layer, _X, _W[0, 0], _VECTOR))


if __name__ == "__main__":
    absltest.main()
