"""Paddle-Lite's operators: their quirks, the options that the grids leave out, and errors."""

import functools

import engine_grids as grids
import engine_oracles as oracles
import engine_signatures
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

lite = jk.compat.paddle_lite
_X = support.random((2, 4, 5, 6))
_CONV_ARRAYS = {
    "x": _X,
    "offset": support.random((2, 12, 4, 4)),
    "mask": support.random((2, 6, 4, 4)),
    "filter": support.random((3, 4, 2, 3)),
    "bias": support.random((3,)),
}


def _row(values, dtype="float32"):
    return support.image_in("channels_first", support.row(values, dtype, rank=2))


class SignatureTest(support.TestCase):
    def test_signatures(self):
        interp = (
            "(x, *, out_h=-1, out_w=-1, scale=0.0, out_size=None, align_corners=True, align_mode=1)"
        )
        self.assertEqual(
            engine_signatures.of(lite),
            {
                "deformable_conv": "(x, offset, mask, filter, bias=None, *, strides=(1, 1), "
                "paddings=(0, 0), dilations=(1, 1), groups=1, deformable_groups=1, "
                "modulated=True, act_type=0, leaky_relu_alpha=1.0)",
                "pool2d": "(x, *, pooling_type, ksize, strides=(1, 1), paddings=(0, 0), "
                "global_pooling=False, exclusive=True, ceil_mode=False, adaptive=False)",
                "bilinear_interp": interp,
                "nearest_interp": interp,
                "activation": "(x, act_type, *, threshold=6.0, scale=1.0)",
            },
        )


class DeformableConvTest(support.TestCase):
    def sample_row(self, values, shifts, mask=None, **options):
        """A 1x1 kernel of 1 on a row of three, which reads each pixel `shifts` to its right."""
        offset = np.concatenate([_row([0, 0, 0]), _row(shifts)], axis=1)
        y = lite.deformable_conv(_row(values), offset, mask, _row([1]), modulated=False, **options)
        return np.asarray(y).ravel().tolist()

    def test_taps_lie_at_their_index_unlike_in_the_naive_loop(self):
        self.assertEqual(self.sample_row([1, 2, 3], [0, 0, 0]), [1, 2, 3])

    def test_the_border_fades_to_zero_unlike_in_the_naive_loop(self):
        self.assertEqual(self.sample_row([10, 20, 40], [-0.5, 2, 0.5]), [5, 0, 20])

    def test_an_unmodulated_convolution_ignores_the_mask(self):
        self.assertEqual(self.sample_row([1, 2, 3], [0, 0, 0], _row([7])), [1, 2, 3])

    @parameterized.parameters((0, [-4, 2, 8]), (1, [0, 2, 8]), (2, [0, 2, 6]), (4, [-1, 2, 8]))
    def test_act_type(self, act_type, expected):
        y = self.sample_row([-4, 2, 8], [0, 0, 0], act_type=act_type, leaky_relu_alpha=0.25)
        self.assertEqual(y, expected)

    def test_relu_turns_nan_into_zero(self):
        self.assertEqual(self.sample_row([np.nan, 2, 3], [0, 0, 0], act_type=1), [0, 2, 3])

    def test_a_kernel_larger_than_the_input_gives_one_output(self):
        offset, weight = np.zeros((1, 6, 1, 1), np.float32), _row([1, 10, 100])
        y = lite.deformable_conv(_row([1, 2]), offset, None, weight, strides=2, modulated=False)
        np.testing.assert_array_equal(y, _row([21]), strict=True)

    def test_jit_and_gradients_with_four_paddings_and_independent_groups(self):
        arrays = _CONV_ARRAYS | {
            "offset": support.random((2, 24, 3, 5)),
            "mask": support.random((2, 12, 3, 5)),
        }
        options = {"strides": (2, 1), "paddings": (0, 1, 3, 0), "dilations": (1, 2)}
        options |= {"deformable_groups": 2, "act_type": 2}
        self.assert_matches(
            functools.partial(lite.deformable_conv, **options),
            functools.partial(oracles.deformable_conv, **options),
            arrays,
        )

    def test_precision_is_highest(self):
        with jax.default_matmul_precision("bfloat16"):
            program = jax.jit(lite.deformable_conv).lower(**_CONV_ARRAYS)
        self.assertIn("HIGHEST", program.as_text())

    def test_options_as_people_type_them(self):
        self.assert_traced_once(
            functools.partial(lite.deformable_conv, **_CONV_ARRAYS),
            {"act_type": 4},
            {"strides": [1, 1], "paddings": [0, 0, 0, 0], "modulated": 1, "act_type": np.int8(4)},
            {"dilations": np.ones(2, int), "deformable_groups": np.int64(1), "act_type": 4},
        )

    @parameterized.parameters(
        ({"act_type": 5}, ValueError, r"act_type must be one of 0 \(none\).*got 5"),
        ({"deformable_groups": 2}, ValueError, r"offset .*\(2, 24, 4, 4\).*deformable_groups=2"),
        ({"offset": np.zeros((2, 24, 4, 4))}, ValueError, "offset .*deformable_groups=1"),
        ({"deformable_groups": 3}, ValueError, "deformable_groups=3 must divide x's 4 channels"),
        ({"mask": None}, ValueError, "mask is None, but modulated=True"),
        ({"mask": _X}, ValueError, r"mask has shape .* must be \(2, 6, 4, 4\)"),
        ({"groups": 2}, ValueError, "filter has shape.*groups=2"),
        ({"filter": np.zeros((3, 4, 2, 3), "float16")}, TypeError, "filter has type float16"),
        ({"bias": np.zeros(4)}, ValueError, "bias has shape.*filter has 3 output channels"),
        ({"paddings": (1, 1, 1)}, ValueError, r"paddings must be \(height, width\) or \(top"),
        ({"strides": (1, 0)}, ValueError, "strides must be at least 1"),
        ({"dilations": 4}, ValueError, "output would be empty.*dilations=4"),
        ({"leaky_relu_alpha": "0.1"}, TypeError, "leaky_relu_alpha must be a number"),
    )
    def test_refuses(self, change, error, pattern):
        self.assert_refused(error, pattern, [lite.deformable_conv], **_CONV_ARRAYS | change)


class PoolTest(support.TestCase):
    # Each case pools a row by (window, stride, padding).
    @parameterized.named_parameters(
        ("max_keeps_the_last_window", [1, 2, 3], "max", (2, 2, 1), {"ceil_mode": 1}, [1, 3, 0]),
        ("avg_keeps_the_last_window", [1, 2, 3], "avg", (2, 2, 1), {"ceil_mode": 1}, [1, 2.5, 0]),
        (
            "an_overhang_counts_unless_exclusive",
            [1, 2, 3, 4],
            "avg",
            (3, 2, 1),
            {"ceil_mode": True, "exclusive": False},
            [1, 3, 4 / 3],
        ),
        ("padding_beyond_half_the_window", [1, 2, 3], "max", (3, 1, 2), {}, [1, 2, 3, 3, 3]),
        ("an_empty_window_gives_zero", [-1, -np.inf], "max", (1, 1, 1), {}, [0, -1, -np.inf, 0]),
        ("a_window_larger_than_the_input", [1, 2], "max", (3, 2, 0), {}, [2]),
        ("a_maximum_propagates_nan", [1, np.nan, 2], "max", (3, 1, 0), {}, [np.nan]),
        ("global_ignores_the_window", [1, 2, 6], "avg", (-1, 2, 1), {"global_pooling": 1}, [3]),
        ("adaptive_avg", [1, 2, 3, 4, 5], "avg", (3, 2, 1), {"adaptive": True}, [1.5, 3, 4.5]),
        ("adaptive_max", [1, 2, 3, 4, 5], "max", (3, 2, 1), {"adaptive": True}, [2, 4, 5]),
    )
    def test_quirk(self, values, pooling_type, geometry, options, expected):
        window, stride, padding = geometry
        y = lite.pool2d(
            _row(values),
            pooling_type=pooling_type,
            ksize=(1, window),
            strides=(1, stride),
            paddings=(0, padding),
            **options,
        )
        support.assert_close(y, _row(expected))

    @parameterized.parameters("max", "avg")
    def test_jit_and_gradients_with_four_paddings(self, pooling_type):
        options = {"pooling_type": pooling_type, "ksize": (2, 3), "strides": (3, 2)}
        options |= {"paddings": (0, 2, 1, 0), "ceil_mode": True}
        self.assert_matches(
            functools.partial(lite.pool2d, **options),
            functools.partial(oracles.pool2d, **options),
            {"x": _X},
        )

    def test_options_as_people_type_them(self):
        self.assert_traced_once(
            functools.partial(lite.pool2d, _X),
            {"pooling_type": "avg", "ksize": (3, 3), "paddings": (1, 0), "exclusive": False},
            {"pooling_type": "AVG", "ksize": 3, "paddings": [1, 1, 0, 0], "exclusive": 0},
            {"pooling_type": b"Avg", "ksize": np.full(2, 3), "paddings": [1, 0], "exclusive": 0},
        )

    @parameterized.parameters(
        ({"pooling_type": "sum"}, ValueError, "pooling_type must be one of 'max', 'avg'"),
        ({"ksize": (2, 2, 2)}, ValueError, "ksize=.* must have 2 entries"),
        ({"ksize": 0, "adaptive": True}, ValueError, "ksize must be at least 1"),
        ({"ksize": 7, "strides": 2}, ValueError, "output would be empty.*ksize=7"),
        ({"paddings": (0, -1)}, ValueError, "paddings must be at least 0"),
        ({"paddings": "SAME"}, TypeError, "paddings must be an int or a sequence"),
        ({"exclusive": None}, TypeError, "exclusive must be True or False"),
        ({"x": _X[0]}, ValueError, "x has shape.*2 spatial axes"),
        ({"x": _X.astype("int32")}, TypeError, "x has type int32"),
    )
    def test_refuses(self, change, error, pattern):
        call = {"x": _X, "pooling_type": "avg", "ksize": 2} | change
        self.assert_refused(error, pattern, [lite.pool2d], **call)


class InterpTest(support.TestCase):
    BOTH = (lite.bilinear_interp, lite.nearest_interp)

    @parameterized.named_parameters(
        ("out_size_wins", (4, 4), {"out_size": (2, 3), "scale": 2, "out_h": 5, "out_w": 6}, (2, 3)),
        ("scale_comes_second", (4, 4), {"scale": 2, "out_h": 5, "out_w": 6}, (8, 8)),
        ("out_h_and_out_w_come_last", (4, 4), {"scale": -1, "out_h": 5, "out_w": 6}, (5, 6)),
        ("the_float32_product_rounds_up", (10, 90), {"scale": 0.7}, (7, 63)),
        ("the_float32_product_rounds_down", (1, 100), {"scale": 1.05}, (1, 104)),
    )
    def test_size(self, sizes, options, expected):
        for function in self.BOTH:
            y = jax.eval_shape(functools.partial(function, **options), np.zeros((1, 1, *sizes)))
            self.assertEqual(y.shape[2:], expected)

    @parameterized.named_parameters(
        ("mode_0_is_half_pixel", 3, {"out_size": (1, 5), "align_mode": 0}, [0, 0.4, 1, 1.6, 2]),
        ("mode_1_is_asymmetric", 3, {"out_size": (1, 5)}, [0, 0.6, 1.2, 1.8, 2]),
        (
            "align_corners_overrides_the_mode",
            3,
            {"out_size": (1, 5), "align_mode": 0, "align_corners": True},
            [0, 0.5, 1, 1.5, 2],
        ),
        ("one_output_reads_the_first_pixel", 4, {"out_size": (1, 1), "align_mode": 0}, [0]),
        ("the_ratio_ignores_scale", 3, {"scale": 1.5, "align_mode": 0}, [0, 0.625, 1.375, 2]),
        ("an_unchanged_size_copies", 4, {"scale": 1.2, "align_mode": 0}, [0, 1, 2, 3]),
    )
    def test_bilinear_quirk(self, size, options, expected):
        y = lite.bilinear_interp(_row(range(size)), **{"align_corners": False} | options)
        support.assert_close(y, _row(expected, "float64"))

    @parameterized.named_parameters(
        ("the_float32_product_falls_short_of_13", 26, 22, False, 11, 12),
        ("aligned_corners_round_halves_up", 3, 5, True, 1, 1),
        ("the_float32_product_falls_short_of_a_half", 2, 83, True, 41, 0),
    )
    def test_nearest_quirk(self, size, out, align_corners, output, pixel):
        x = _row(range(size), "int32")
        y = lite.nearest_interp(x, out_h=1, out_w=out, align_corners=align_corners)
        self.assertEqual((np.asarray(y).flat[output], y.dtype), (pixel, x.dtype))

    @parameterized.parameters("bilinear", "nearest")
    def test_jit_and_gradients(self, method):
        options = {"method": method, "out_size": (3, 11), "align_corners": False, "align_mode": 0}
        self.assert_matches(
            functools.partial(grids.interp, **options),
            functools.partial(oracles.interp, **options),
            {"x": _X},
        )

    @parameterized.parameters(*BOTH)
    def test_options_as_people_type_them(self, function):
        self.assert_traced_once(
            functools.partial(function, _X),
            {"out_size": (10, 12)},
            {"out_size": np.array([10, 12], np.int32), "align_corners": 1},
            {"out_size": jnp.array([10, 12]), "align_mode": np.int64(1)},
            {"out_h": np.int32(10), "out_w": 12},
            {"scale": np.float32(2)},
        )

    @parameterized.parameters(*BOTH)
    def test_refuses_a_traced_out_size(self, function):
        traced = jax.jit(lambda size: function(_X, out_size=size))
        self.assert_refused(TypeError, "out_size is a traced value", [traced], np.array([3, 4]))

    @parameterized.parameters(
        ({}, ValueError, "no usable output size: give out_size, a positive scale, or"),
        ({"out_h": 3, "out_w": 0}, ValueError, "no usable output size.*out_h=3, out_w=0"),
        ({"out_size": (0, 3), "scale": 2}, ValueError, "out_size must be at least 1"),
        ({"out_size": (2.0, 3.0)}, TypeError, "out_size must be an int"),
        ({"scale": 0.1}, ValueError, "output would be empty: scale=0.1"),
        ({"scale": 1e30}, ValueError, r"at most 2\*\*31 - 1 elements"),
        ({"scale": np.nan}, ValueError, "scale must be finite"),
        ({"scale": 2, "align_mode": 2}, ValueError, "align_mode must be 0 or 1"),
    )
    def test_refuses(self, options, error, pattern):
        self.assert_refused(error, pattern, self.BOTH, _X, **options)


class ActivationTest(support.TestCase):
    @parameterized.product(act_type=(1, 2, 5, 6, 8), dtype=("float16", "bfloat16"))
    def test_every_value(self, act_type, dtype):
        self.assert_within_one_unit(dtype, act_type=act_type)

    @parameterized.product(act_type=(4, 7), scale=(0.5, 0.8, 1.0), dtype=("float16", "bfloat16"))
    def test_every_value_with_a_scale(self, dtype, **attributes):
        self.assert_within_one_unit(dtype, **attributes)

    def assert_within_one_unit(self, dtype, **attributes):
        x = grids.every_value(dtype).reshape(2, 2, 128, 128)
        y = grids.activation_through_image(x, **attributes)
        self.assertEqual(y.dtype, x.dtype)

        def is_close(actual, true):
            rounded = support.widen(true.astype(x.dtype))
            same = (actual == rounded) | (np.isnan(actual) & np.isnan(true))
            return same | (abs(actual - true) <= grids.last_place(true, dtype))

        def flushed(values):
            return np.where(abs(values) < np.finfo(np.float32).tiny, 0, values)

        with np.errstate(all="ignore"):
            inputs, actual = support.widen(x), support.widen(y)
            good = is_close(actual, oracles.activation(inputs, **attributes))
            # XLA may take a float32 subnormal for 0, also one that it hands on unchanged. Only
            # bfloat16 has values so small.
            actual = np.where(actual == inputs, flushed(actual), actual)
            good |= is_close(actual, flushed(oracles.activation(flushed(inputs), **attributes)))
        self.assertEmpty(inputs[~good])

    @parameterized.parameters(1, 2)
    def test_relu_turns_nan_into_zero(self, act_type):
        self.assertEqual(float(lite.activation(np.float32(np.nan), act_type)), 0)

    @parameterized.parameters(1, 2, 4, 5, 6, 7, 8)
    def test_jit_and_gradients_with_traced_parameters(self, act_type):
        arrays = {"x": _X[0, 0], "threshold": np.float32(0.7), "scale": np.float32(0.8)}
        self.assert_matches(
            functools.partial(lite.activation, act_type=np.int32(act_type)),
            functools.partial(oracles.activation, act_type=act_type),
            arrays,
        )

    @parameterized.parameters(
        ({"act_type": 0}, ValueError, r"act_type must be one of 1 \(relu\).*8 \(exp\); got 0"),
        ({"act_type": 3}, ValueError, "act_type must be one of.*got 3"),
        ({"act_type": "relu"}, TypeError, "act_type must be one of.*got 'relu'"),
        ({"act_type": True}, TypeError, "act_type must be one of.*got True"),
        ({"act_type": 7, "scale": np.ones(2)}, ValueError, "scale must be a scalar"),
        ({"act_type": 2, "threshold": None}, TypeError, "threshold must be a number"),
    )
    def test_refuses(self, options, error, pattern):
        self.assert_refused(error, pattern, [lite.activation], _X, **options)


if __name__ == "__main__":
    absltest.main()
