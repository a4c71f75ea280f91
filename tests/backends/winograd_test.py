"""With default settings, Winograd's algorithm does not change what a convolution means.

The shapes are large enough to take it. The oracle is `lax` in float64.
"""

import functools

import jax
import jax.numpy as jnp
import native_support
import numpy as np
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_IMAGE, _WEIGHT = (2, 32, 32, 64), (3, 3, 64, 64)


def _lax(x, weight):
    return lax.conv_general_dilated(
        x, weight, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def _with_gradients(convolve, x, weight, g):
    y, pull = jax.vjp(convolve, x, weight)
    return y, *pull(g)


_ours = jax.jit(functools.partial(_with_gradients, functools.partial(jk.conv2d, padding="SAME")))


def _exact(*arrays):
    with jax.enable_x64(True):
        return jax.device_get(_with_gradients(_lax, *map(support.widen, arrays)))


def _normal(image=_IMAGE, weight=_WEIGHT):
    cotangent = *image[:-1], weight[-1]
    return [support.random(shape, seed=i) for i, shape in enumerate((image, weight, cotangent))]


def _pixel_cnn_mask():
    mask = np.ones((3, 3, 1, 1), np.float32)
    mask[1, 1:], mask[2] = 0, 0
    return mask


class WinogradTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.default_device(jax.devices("cpu")[0]))

    def run_winograd(self, *arrays):
        kernels = native_support.kernels(_ours.lower(*arrays))
        self.assertEqual(["winograd" in kernel for kernel in kernels], [True] * 3)
        return jax.device_get(_ours(*arrays))

    def assert_within_windows(self, x, weight, g):
        """Each error is at most 1e-4 of the window's sum of sizes times the filter's mean size."""
        x_size, weight_size, g_size = (abs(support.widen(array)) for array in (x, weight, g))
        taps = np.ones_like(weight_size)
        y_size, _, dw_size = _exact(x_size, taps * weight_size.mean((0, 1, 2)), np.ones_like(g))
        dx_size = _exact(x, taps * weight_size.mean((0, 1, 3), keepdims=True), g_size)[1]
        sizes = y_size, dx_size, dw_size * g_size.mean((0, 1, 2))
        results = zip(self.run_winograd(x, weight, g), _exact(x, weight, g), sizes, strict=True)
        for name, (ours, exact, size) in zip(("y", "dx", "dw"), results, strict=True):
            # Where the terms themselves are larger, a direct sum's own rounding counts too.
            np.testing.assert_array_less(
                abs(ours - exact), 1e-4 * size + 2e-6 * abs(exact) + 1e-44, name
            )

    @parameterized.product(
        channels=(24, 64, 320), size=(3e2, 3e3, 1e5, 1e6), weights=("normal", "uniform")
    )
    def test_outliers_reach_no_other_window(self, channels, size, weights):
        x, weight, g = _normal((2, 32, 32, channels), (3, 3, channels, channels))
        if weights == "uniform":
            weight = np.random.default_rng(0).uniform(-1, 1, weight.shape).astype(np.float32)
        # A step of 9 meets every place in a tile.
        x[0, ::9, ::9, 0], g[1, ::9, ::9, 1] = size, -size
        self.assert_within_windows(x, weight, g)

    @parameterized.parameters(1e-25, 1.0, 1e15)
    def test_a_bright_pixel_at_any_scale(self, scale):
        x, weight, g = _normal()
        x[:, ::9, ::9] = 300 * abs(x[:, ::9, ::9])
        self.assert_within_windows(x * np.float32(scale), weight + np.float32(1.5), g)

    def test_an_outlier_in_one_channel_that_the_loss_ignores(self):
        x, weight, g = _normal()
        x[..., 3] *= 1e-6
        x[1, 21, 14, 3], g[1, 20:23, 13:16] = 1, 0
        ours, exact = self.run_winograd(x, weight, g)[2], _exact(x, weight, g)[2]
        support.assert_close(ours[:, :, 3], exact[:, :, 3])

    def test_a_masked_layer_is_causal(self):
        x, weight, g = _normal()
        weight, g[:, 17:], g[:, 16, 13:] = weight * _pixel_cnn_mask(), 0, 0
        before, gradient, _ = self.run_winograd(x, weight, g)
        x[:, 17:] += 1
        x[:, 16, 12:] *= 3
        after = self.run_winograd(x, weight, g)[0]
        for earlier in (np.s_[:, :16], np.s_[:, 16, :13]):
            np.testing.assert_array_equal(after[earlier], before[earlier])
        self.assertFalse(gradient[:, 17:].any() or gradient[:, 16, 12:].any())
        support.assert_close(after, _exact(x, weight, g)[0])

    def test_a_mask_on_one_filter_alone(self):
        x, weight, g = _normal()
        weight[..., 37:38] *= _pixel_cnn_mask()
        before = self.run_winograd(x, weight, g)[0]
        x[:, 17:] += 1
        after = self.run_winograd(x, weight, g)[0]
        np.testing.assert_array_equal(after[:, :17, :, 37], before[:, :17, :, 37])

    @parameterized.parameters(
        (jk.conv1d, (4, 512, 128), (3,), [(2, 0)]),
        (jk.conv1d, (4, 512, 128), (3,), 1),
        (jk.conv2d, (2, 32, 32, 64), (2, 3), [(1, 0), 1]),
        (jk.conv2d, (2, 32, 32, 64), (3, 3), [(2, 0), 1]),
        (jk.conv2d, (2, 32, 32, 64), (4, 4), 2),
        (jk.conv3d, (1, 8, 16, 16, 32), (3, 3, 3), [(2, 0), 1, 1]),
    )
    def test_the_shapes_of_causal_layers_are_summed_directly(self, convolve, x, kernel, padding):
        weight = np.ones((*kernel, x[-1], x[-1]), np.float32)
        loss = jax.value_and_grad(lambda *a: convolve(*a, padding=padding).sum(), (0, 1))
        kernels = native_support.kernels_of(loss, np.ones(x, np.float32), weight)
        self.assertEqual([kernel.split()[-1] for kernel in kernels], ["direct"] * 3)

    @parameterized.parameters(((2, 0), (0, 0)), ((0, 0), (2, 2)))
    def test_a_layer_that_a_pad_or_a_crop_makes_causal(self, before, padding):
        x, weight, _ = _normal()

        def causal(x):
            padded = jnp.pad(x, [(0, 0), before, (0, 0), (0, 0)])
            return jk.conv2d(padded, weight, padding=[padding, 1])[:, :32]

        earlier = causal(x)[:, :17]
        x[:, 17:] += 1
        np.testing.assert_array_equal(causal(x)[:, :17], earlier)

    def test_a_mask_of_one_zero_in_each_filter(self):
        x, weight, g = _normal()
        weight[1, 1] *= 1 - np.eye(64, dtype=np.float32)
        before = self.run_winograd(x, weight, g)[0]
        x[:, 9, 9, 5] += 1
        np.testing.assert_array_equal(
            self.run_winograd(x, weight, g)[0][:, 9, 9, 5], before[:, 9, 9, 5]
        )

    @parameterized.parameters("normal", "one size")
    def test_bright_pixels_whose_signs_match_a_filter(self, sizes):
        x, weight, g = _normal((1, 24, 24, 512), (3, 3, 512, 64))
        signs = np.sign(weight[:1, :1])
        weight = signs * (abs(weight) if sizes == "normal" else np.full_like(weight, 0.1))
        brightness = np.random.default_rng(0).uniform(30, 1500, (5, 5, 1)).astype(np.float32)
        x = abs(x) * signs[..., 0]
        x[:, ::5, ::5] *= brightness
        self.assert_within_windows(x, weight, g)

    def test_the_laplacian_of_a_constant_is_zero(self):
        stencil = np.array([[0, 1, 0], [1, -4, 1], [0, 1, 0]], np.float32)
        weight = stencil[:, :, None, None] * np.eye(_IMAGE[-1], dtype=np.float32)
        x = np.full(_IMAGE, 101325, np.float32)
        y, dx, _ = self.run_winograd(x, weight, x)
        self.assertFalse(y[:, 1:-1, 1:-1].any() or dx[:, 1:-1, 1:-1].any())

    @parameterized.parameters(True, False)
    def test_weights_of_a_very_wide_range(self, is_positive):
        x, weight, g = _normal()
        weight = np.exp(6 * weight) * (
            1 if is_positive else np.sign(support.random(_WEIGHT, seed=9))
        )
        x, g = (np.where(array > 2.5, array, 0) for array in (x, g))
        sizes = _exact(x, abs(weight), g)
        results = zip(self.run_winograd(x, weight, g), _exact(x, weight, g), sizes, strict=True)
        for ours, exact, size in results:
            np.testing.assert_array_less(abs(ours - exact), 1e-5 * size + 1e-44)

    @parameterized.parameters("ones", "small whole numbers")
    def test_counts_are_whole(self, kind):
        x, weight, g = _normal()
        x, g = ((array > 0).astype(np.float32) for array in (x, g))
        weight = np.ones_like(weight) if kind == "ones" else np.sign(weight) * np.ceil(abs(weight))
        for ours, exact in zip(self.run_winograd(x, weight, g), _exact(x, weight, g), strict=True):
            np.testing.assert_array_equal(ours, exact)

    def test_learned_weights_do_take_the_algorithm(self):
        """Its bits differ from a direct sum's, which is how the test can tell."""
        arrays = _normal()
        direct = functools.partial(jk.conv2d, padding="SAME", precision="highest")
        for a, b in zip(self.run_winograd(*arrays), _with_gradients(direct, *arrays), strict=True):
            self.assertGreater(np.mean(a != np.asarray(b)), 0.8)

    def test_prepared_weights_are_judged_too(self):
        x, weight, _ = _normal()
        x, weight = (x > 0).astype(np.float32), jnp.ones_like(weight)
        run = jk.prepare(lambda weight, x: _lax(x, weight), weight)
        self.assertIn("winograd", jk.explain(run, x))
        np.testing.assert_array_equal(run(x), _exact(x, weight, x)[0])


if __name__ == "__main__":
    absltest.main()
