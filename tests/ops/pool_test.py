"""Pooling: the 2-D suite in every XLA form, other ranks, adaptive and global pools, arguments."""

import functools

import chex
import forms
import jax
import numpy as np
import pool_suite
import support
from absl.testing import absltest, parameterized
from pool_suite import INF, NAN, with_ties

import jaxkernels as jk

_IMAGE = np.zeros((2, 6, 7, 3), np.float32)


def _both(*names):
    return [getattr(module, name) for name in names for module in (jk, jk.reference)]


class PortableTest(pool_suite.Suite):
    form = "portable"


class CpuTest(pool_suite.Suite):
    form = "cpu"


class OtherWindowsTest(pool_suite.Base):
    @parameterized.product(
        case=[
            {"shape": (2, 11, 3), "window": (3,), "stride": 2, "ceil_mode": True, "padding": 1},
            {"shape": (1, 2, 2), "window": (3,), "stride": 2, "ceil_mode": True},
            # Too many taps to unroll, and too many windows over one input to look each up.
            {"shape": (1, 50, 2), "window": (35,), "stride": 1, "padding": "SAME"},
            # Crops that are longer than the input, and leave only padding.
            {"shape": (1, 3, 3, 2), "window": (2, 2), "stride": 1, "padding": ((-4, 4), (5, -4))},
            {"shape": (2, 4, 5, 6, 8), "window": (2, 3, 2), "stride": (1, 2, 2), "padding": 1},
            {
                "shape": (1, 2, 5, 4, 6),
                "window": (2, 1, 3),
                "stride": (2, 1, 1),
                "dilation": (1, 1, 2),
                "padding": (0, (-1, 1), (2, 0)),
                "ceil_mode": True,
                "data_format": "channels_first",
            },
        ],
        form=forms.PLAIN,
    )
    def test_values_and_gradients(self, case, form):
        options = dict(case)
        shape = options.pop("shape")
        with forms.use(form):
            self.check_maximum(jk.max_pool, jk.reference.max_pool, with_ties(shape), **options)
            self.check_average(jk.avg_pool, jk.reference.avg_pool, support.random(shape), **options)

    @parameterized.parameters("valid", "padded")
    def test_the_divisors_of_a_long_axis(self, divisor):
        x = support.random((1, 40_000, 1))
        options = {"stride": 2, "padding": ((7, 2),), "dilation": 2, "ceil_mode": True}
        pair = (functools.partial(f, **options, divisor=divisor) for f in _both("avg_pool"))
        with forms.use("portable"):
            support.assert_close(*(pool(x, (3,)) for pool in pair))

    @parameterized.parameters(*forms.PLAIN)
    def test_a_large_window_keeps_nan(self, form):
        x = support.random((4, 70, 70, 2))
        x[0, 0, 0, 0] = x[1, 33, 41, 1] = x[2, 69, 69, 0] = NAN
        for window, stride in (((70, 70), 70), ((35, 35), 35), ((1, 70), 1)):
            with forms.use(form):
                y = jk.max_pool(x, window, stride=stride)
            np.testing.assert_array_equal(y, jk.reference.max_pool(x, window, stride=stride))

    @parameterized.parameters(*forms.PLAIN)
    def test_64_bit_integers_keep_every_bit(self, form):
        self.enable("int64")
        x = support.row([2**62, 2**62 + 1, -(2**62) - 1, -(2**62) - 2], "int64")
        with forms.use(form):
            y = jk.max_pool(x, (2,), stride=2)
        self.assertEqual(y.ravel().tolist(), [2**62 + 1, -(2**62) - 1])


class AdaptiveTest(pool_suite.Base):
    @support.sampled(
        12,
        shape_and_size=[
            ((2, 7, 3), (3,)),
            ((1, 2, 2), (5,)),
            ((1, 41, 2), (2,)),
            ((2, 7, 9, 8), (3, 4)),
            ((1, 6, 5, 3), (6, 1)),
            ((2, 4, 5, 3), (1, 1)),
            ((1, 1, 3, 2), (2, 3)),
            ((2, 4, 6, 3), (2, 2)),
            ((1, 5, 4, 3, 2), (2, 3, 4)),
        ],
        dtype=support.FLOAT_TYPES,
        data_format=support.DATA_FORMATS,
        form=forms.TABLES,
    )
    def test_values_and_gradients(self, shape_and_size, dtype, data_format, form):
        self.enable(dtype)
        x = support.image_in(data_format, with_ties(shape_and_size[0], dtype))
        options = {"size": shape_and_size[1], "data_format": data_format}
        with forms.use(form):
            self.check_maximum(*_both("adaptive_max_pool"), x, **options)
            self.check_average(*_both("adaptive_avg_pool"), x, **options)

    @parameterized.parameters(
        ("adaptive_avg_pool", [1, 2, 3, 4, 5], "float32", [1.5, 3, 4.5]),
        ("adaptive_avg_pool", [1, 2, 3, 4, NAN], "float32", [1.5, 3, NAN]),
        ("adaptive_avg_pool", [INF, 2, 3, 4, 5], "float32", [INF, 3, 4.5]),
        ("adaptive_avg_pool", [1, 2], "float32", [1, 1.5, 2]),
        ("adaptive_avg_pool", [60000] * 5, "float16", [60000] * 3),
        ("adaptive_max_pool", [1, 2, 3, 4, 5], "float32", [2, 4, 5]),
        ("adaptive_max_pool", [-INF, -INF, NAN, 4, 5], "float32", [-INF, NAN, 5]),
        ("adaptive_max_pool", [-128, -128, -3, -4, 127], "int8", [-128, -3, 127]),
    )
    def test_known_rows(self, name, values, dtype, expected):
        for function in _both(name):
            support.assert_close(function(support.row(values, dtype), (3,)).ravel(), expected)

    def test_an_empty_batch(self):
        self.check_maximum(*_both("adaptive_max_pool"), _IMAGE[:0], size=(2, 3))
        self.check_average(*_both("adaptive_avg_pool"), _IMAGE[:0], size=(2, 3))


class GlobalTest(pool_suite.Base):
    @support.sampled(
        6,
        shape=[(2, 7, 3), (2, 4, 5, 3), (1, 3, 4, 2, 5), (2, 1, 1, 1), (0, 3, 3, 2)],
        dtype=support.FLOAT_TYPES,
        data_format=support.DATA_FORMATS,
        keepdims=[True, False],
    )
    def test_values_and_gradients(self, shape, dtype, **options):
        self.enable(dtype)
        x = support.image_in(options["data_format"], with_ties(shape, dtype))
        options["rank"] = x.ndim - 2
        self.check_maximum(*_both("global_max_pool"), x, **options)
        self.check_average(*_both("global_avg_pool"), x, **options)

    @parameterized.parameters(
        ((2, 17, 12), "float16", "channels_last"),
        ((2, 7, 7, 5), "float32", "channels_last"),
        ((1, 5, 6, 7, 2), "bfloat16", "channels_first"),
        ((2, 16, 16, 1), "float64", "channels_first"),
    )
    def test_ties_in_a_large_image(self, shape, dtype, data_format):
        self.enable(dtype)
        x = support.image_in(data_format, with_ties(shape, dtype))
        self.check_maximum(*_both("global_max_pool"), x, rank=x.ndim - 2, data_format=data_format)

    def test_the_first_nan_of_a_large_image_takes_the_gradient(self):
        x = support.random((1, 101, 4))
        x[0, [8, 97], 0] = x[0, 100, 1] = NAN
        gradient = jax.grad(lambda x: jk.global_max_pool(x, rank=1).sum())(x)
        np.testing.assert_array_equal(gradient[0].T, np.eye(101)[x[0].argmax(0)])

    @parameterized.product(data_format=support.DATA_FORMATS, dtype=["float32", "bfloat16"])
    def test_a_large_maximum_keeps_nan_and_infinities(self, data_format, dtype):
        x = support.random((4, 96, 96, 2), dtype)
        x[0, 0, 0, 0] = x[0, 50, 41, 1] = x[1, 95, 95, 0] = NAN
        x[2], x[3, 1, 1], x[3, 2, 2] = -INF, INF, -INF
        x = support.image_in(data_format, x)
        actual, expected = (f(x, rank=2, data_format=data_format) for f in _both("global_max_pool"))
        np.testing.assert_array_equal(support.widen(actual), expected)

    @parameterized.parameters(("bfloat16", 1), ("float16", 100))
    def test_narrow_types_are_summed_in_float32(self, dtype, value):
        self.assertEqual(
            jk.global_avg_pool(np.full((1, 32, 32, 1), value, dtype), rank=2).item(), value
        )

    def test_max_of_integers(self):
        x = support.random((2, 3, 4, 5), "int32")
        np.testing.assert_array_equal(jk.global_max_pool(x, rank=2), x.max((1, 2), keepdims=True))


_OPTIONS = {
    "max_pool": {"window": (2, 2), "stride": 2},
    "avg_pool": {"window": (2, 2), "stride": 2},
    "adaptive_max_pool": {"size": (2, 3)},
    "adaptive_avg_pool": {"size": (2, 3)},
    "global_max_pool": {"rank": 2},
    "global_avg_pool": {"rank": 2},
}


class CallTest(support.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @parameterized.parameters(*_OPTIONS)
    def test_with_and_without_jit(self, name):
        pool, reference = (functools.partial(f, **_OPTIONS[name]) for f in _both(name))
        x = support.random(_IMAGE.shape)
        support.assert_close(self.variant(lambda x: pool(x))(x), reference(x))

    def test_spellings_share_a_trace(self):
        for pool in (jk.max_pool, jk.avg_pool):
            self.assert_traced_once(
                functools.partial(pool, _IMAGE),
                {"window": (3, 3), "stride": 1, "padding": 1},
                {"window": [3, np.int8(3)], "stride": [1, 1], "padding": "same", "ceil_mode": 0},
                {"window": np.full(2, 3), "stride": np.int64(1), "padding": np.ones((2, 2), int)},
                {"window": (3, 3), "stride": 1, "padding": b"SAME", "data_format": "CHANNELS_LAST"},
            )
        for pool in (jk.adaptive_max_pool, jk.adaptive_avg_pool):
            sizes = ({"size": size} for size in ((2, 3), [2, 3], np.array([2, 3], np.int32)))
            self.assert_traced_once(functools.partial(pool, _IMAGE), *sizes)
        for pool in (jk.global_max_pool, jk.global_avg_pool):
            self.assert_traced_once(
                functools.partial(pool, _IMAGE, rank=2), {}, {"keepdims": np.True_}
            )

    @parameterized.parameters(
        (TypeError, r"window=2 .* write window=\(2, 2\)", {"window": 2}),
        (TypeError, r"window.*\(2.0, 2.0\)", {"window": (2.0, 2.0)}),
        (ValueError, r"window must be at least 1.*\(2, 0\)", {"window": (2, 0)}),
        (ValueError, r"window=\(\) must have 1 to 3", {"window": ()}),
        (ValueError, r"empty.*window of \(7, 7\)", {"window": (7, 7)}),
        (ValueError, "empty.*padding=-3", {"padding": -3}),
        (TypeError, "stride.*None", {"stride": None}),
        (TypeError, "ceil_mode.*'yes'", {"ceil_mode": "yes"}),
    )
    def test_refuses_sliding_options(self, error, pattern, options):
        functions = _both("max_pool", "avg_pool")
        self.assert_refused(error, pattern, functions, _IMAGE, **_OPTIONS["max_pool"] | options)

    @parameterized.parameters(
        (ValueError, "divisor.*'valid'.*'mean'", "mean"),
        (ValueError, "divisor must be at least 1, got 0", 0),
        (TypeError, "divisor.*2.5", 2.5),
        (TypeError, "divisor.*True", True),
        (TypeError, "divisor.*None", None),
    )
    def test_refuses_divisors(self, error, pattern, divisor):
        functions = _both("avg_pool")
        self.assert_refused(error, pattern, functions, _IMAGE, (2, 2), stride=2, divisor=divisor)

    @parameterized.parameters(
        (TypeError, r"size=7 .* write size=\(7, 7\)", 7),
        (TypeError, r"size.*\(None, 2\)", (None, 2)),
        (ValueError, r"size must be at least 1.*\(0, 2\)", (0, 2)),
    )
    def test_refuses_sizes(self, error, pattern, size):
        functions = _both("adaptive_max_pool", "adaptive_avg_pool")
        self.assert_refused(error, pattern, functions, _IMAGE, size)

    @parameterized.parameters(
        (ValueError, "x has shape.*rank=3 declares", 3),
        (ValueError, "rank must be from 1 to 3", 4),
        (ValueError, "rank must be at least 1", 0),
        (TypeError, "rank must be an int", (2, 2)),
    )
    def test_refuses_ranks(self, error, pattern, rank):
        functions = _both("global_max_pool", "global_avg_pool")
        self.assert_refused(error, pattern, functions, _IMAGE[0], rank=rank)

    @parameterized.parameters(*_OPTIONS)
    def test_refuses_images(self, name):
        cases = [
            (TypeError, "x has type bool", _IMAGE.astype(bool)),
            (TypeError, "x has type complex64", _IMAGE.astype(np.complex64)),
            (TypeError, "x must be a JAX or NumPy array, got list", _IMAGE.tolist()),
            (ValueError, r"x has shape \(7, 3\)", _IMAGE[0, 0]),
            (ValueError, "x has shape.*at least 1", _IMAGE[:, :, :0]),
        ]
        if "avg" in name:
            cases.append((TypeError, "x has type int32", _IMAGE.astype(np.int32)))
        for error, pattern, x in cases:
            self.assert_refused(error, pattern, _both(name), x, **_OPTIONS[name])

    def test_refuses_integers_that_jax_would_truncate(self):
        with self.assertRaisesRegex(ValueError, "x holds int64.*jax_enable_x64"):
            jk.global_max_pool(support.row([2**40], "int64"), rank=1)

    def test_says_when_the_other_format_would_fit(self):
        x = np.zeros((1, 3, 8, 8), np.float32)
        pattern = "would fit data_format='channels_first'"
        self.assert_refused(ValueError, pattern, _both("max_pool"), x, (5, 5), stride=1)

    @parameterized.parameters("max_pool", "avg_pool")
    def test_stride_is_required_and_implementation_is_checked(self, name):
        with self.assertRaisesRegex(TypeError, "stride"):
            getattr(jk, name)(_IMAGE, (2, 2))
        with self.assertRaisesRegex(ValueError, "implementation.*'xla'.*'triton'"):
            getattr(jk, name)(_IMAGE, (2, 2), stride=2, implementation="triton")


if __name__ == "__main__":
    absltest.main()
