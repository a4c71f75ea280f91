"""The tests that every form and every backend of 2-D `max_pool` and `avg_pool` must pass."""

import functools

import forms
import jax
import numpy as np
import support
from absl.testing import parameterized

import jaxkernels as jk

_WINDOWS = {
    "window": [(2, 2), (3, 3), (1, 1), (2, 3), (4, 1)],
    "stride": [1, 2, (3, 1), (2, 3)],
    "padding": [0, 1, "SAME", "SAME_LOWER", ((0, 2), (4, 1)), ((-1, 1), (2, -2))],
    "dilation": [1, (2, 1), (1, 2)],
    "ceil_mode": [False, True],
    "data_format": support.DATA_FORMATS,
}
# Channels below and above one vector register.
_SHAPES = [(2, 8, 9, 3), (1, 9, 7, 9)]
NAN, INF = np.nan, np.inf


def with_ties(shape, dtype="float32"):
    """Mostly negative, so that padding with 0 would win, and so coarse that maxima often tie."""
    return (np.round(support.random(shape) * 2) / 2 - 1).astype(dtype)


def first_wins(reference):
    """`reference`, tilted so that its differences follow the first of equal elements."""

    def tilted(x):
        tilt = 1e-5 * np.arange(x.size).reshape(x.shape)
        return reference(x - tilt)

    return tilted


class Base(support.TestCase):
    """Subclasses set `implementation`, or the `form` of the XLA one."""

    implementation = None
    form = "automatic"

    def setUp(self):
        super().setUp()
        self.enter_context(forms.use(self.form))

    def max_pool(self, *args, **kwargs):
        return jk.max_pool(*args, **kwargs, implementation=self.implementation)

    def avg_pool(self, *args, **kwargs):
        return jk.avg_pool(*args, **kwargs, implementation=self.implementation)

    def check_maximum(self, function, reference, x, **options):
        """Checks exact values, and that each gradient goes to the first of equal elements."""
        function, reference = (functools.partial(f, **options) for f in (function, reference))
        expected = reference(x)
        cotangent = support.random(expected.shape, x.dtype, seed=1)
        y, gradients = support.value_and_gradients(function, {"x": x}, cotangent)
        self.assertEqual(y.dtype, x.dtype)
        np.testing.assert_array_equal(support.widen(y), expected, strict=True)
        support.assert_gradients(gradients, first_wins(reference), {"x": x}, cotangent)

    def check_average(self, function, reference, x, **options):
        function, reference = (functools.partial(f, **options) for f in (function, reference))
        self.assert_matches(function, reference, {"x": x})


class Suite(Base):
    def along_a_row(self, name, rows, window, *, padding=0, **options):
        """The pooled rows, also checked against the reference, and the gradient of their sum."""
        x = np.asarray(rows, np.float32).reshape(-1, 1, np.shape(rows)[-1], 1)
        options |= {"window": (1, window), "padding": (0, padding)}
        expected = getattr(jk.reference, name)(x, **options)
        y, gradients = support.value_and_gradients(
            functools.partial(getattr(self, name), **options), {"x": x}, np.ones_like(expected, "f")
        )
        support.assert_close(y, expected)
        return (a.reshape(*np.shape(rows)[:-1], -1) for a in (y, gradients["x"]))

    @support.sampled(10, shape=_SHAPES, dtype=support.FLOAT_TYPES, **_WINDOWS)
    def test_max_values_and_gradients(self, shape, dtype, **options):
        self.enable(dtype)
        x = support.image_in(options["data_format"], with_ties(shape, dtype))
        self.check_maximum(self.max_pool, jk.reference.max_pool, x, **options)

    @support.sampled(
        12,
        shape=_SHAPES,
        dtype=support.FLOAT_TYPES,
        divisor=["valid", "padded", "window", 5],
        **_WINDOWS,
    )
    def test_average_values_and_gradients(self, shape, dtype, **options):
        self.enable(dtype)
        x = support.image_in(options["data_format"], support.random(shape, dtype))
        self.check_average(self.avg_pool, jk.reference.avg_pool, x, **options)

    @parameterized.parameters("int8", "uint8", "int32", "uint32")
    def test_max_of_integers(self, dtype):
        x = support.random((2, 5, 6, 3), dtype)
        x[0] = np.iinfo(dtype).min
        options = {"window": (2, 3), "stride": 2, "padding": (2, 1)}
        y = self.max_pool(x, **options)
        self.assertEqual(y.dtype, dtype)
        np.testing.assert_array_equal(y, jk.reference.max_pool(x, **options))

    @parameterized.parameters(
        ([1, 2, 3], 2, {"stride": 2, "divisor": "valid"}, [1, 2.5]),
        ([1, 2, 3, 4], 3, {"stride": 2}, [1, 3, 2]),
        ([1, 2, 3, 4], 3, {"stride": 2, "divisor": "valid"}, [1.5, 3, 4]),
        ([1, 2, 3, 4], 3, {"stride": 2, "divisor": "window"}, [1, 3, 4 / 3]),
        ([1, 2, 3, 4], 3, {"stride": 2, "divisor": 1}, [3, 9, 4]),
    )
    def test_divisors_in_ceil_mode(self, values, window, options, expected):
        y, _ = self.along_a_row("avg_pool", values, window, padding=1, ceil_mode=True, **options)
        support.assert_close(y, expected)

    @parameterized.parameters(("bfloat16", 1), ("float16", 100))
    def test_narrow_types_are_summed_in_float32(self, dtype, value):
        y = self.avg_pool(np.full((1, 32, 32, 1), value, dtype), (32, 32), stride=32)
        self.assertEqual(y.item(), value)

    @parameterized.parameters(
        ([0, 1, 2, 3], 2, {}, [0, 1, 1, 1]),
        ([0, 1, 2, 3], 2, {"dilation": 2}, [0, 0, 1, 1]),
        ([9, 1, 2, 9], 2, {"padding": -1}, [0, 0, 1, 0]),
    )
    def test_max_gradient(self, values, window, options, expected):
        _, gradient = self.along_a_row("max_pool", values, window, stride=1, **options)
        np.testing.assert_array_equal(gradient, expected)

    def test_max_of_ties_nans_and_infinities(self):
        rows = [[5, 5, 5], [1, NAN, 2], [2, 1, NAN], [INF, NAN, NAN], [-INF] * 3, [1, INF, INF]]
        y, gradient = self.along_a_row("max_pool", rows, 4, stride=4, padding=(1, 0))
        np.testing.assert_array_equal(y.ravel(), [5, NAN, NAN, NAN, -INF, INF])
        np.testing.assert_array_equal(gradient, np.eye(3)[[0, 1, 2, 1, 0, 1]])

    @parameterized.parameters(("max_pool", {}), ("avg_pool", {"divisor": "valid"}))
    def test_a_window_with_no_real_element_gives_zero(self, name, options):
        y, gradient = self.along_a_row(name, [-INF, -2, NAN], 1, stride=1, padding=1, **options)
        np.testing.assert_array_equal(y, [0, -INF, -2, NAN, 0])
        np.testing.assert_array_equal(gradient, [1, 1, 1])

    @parameterized.parameters("max_pool", "avg_pool")
    def test_non_finite_values_stay_in_their_windows(self, name):
        x = support.random((2, 8, 9, 3))
        x[0, 0, 0], x[0, 4, 5], x[1, 7, 8], x[1, 2, 2] = NAN, INF, NAN, -INF
        options = {"window": (3, 3), "stride": 2, "padding": 1}
        expected = getattr(jk.reference, name)(x, **options)
        support.assert_close(getattr(self, name)(x, **options), expected)

    def test_an_empty_batch(self):
        x, options = np.zeros((0, 4, 5, 3), np.float32), {"window": (2, 2), "stride": 2}
        self.check_maximum(self.max_pool, jk.reference.max_pool, x, **options)
        self.check_average(self.avg_pool, jk.reference.avg_pool, x, **options)

    def test_an_image_of_one_pixel(self):
        x, options = with_ties((2, 1, 1, 3)), {"window": (3, 2), "stride": 1, "padding": 1}
        self.check_maximum(self.max_pool, jk.reference.max_pool, x, **options)
        self.check_average(self.avg_pool, jk.reference.avg_pool, x, **options)

    @parameterized.parameters("max_pool", "avg_pool")
    def test_forward_mode(self, name):
        x, tangent = with_ties((2, 5, 6, 3)), support.random((2, 5, 6, 3), seed=1)
        options = {"window": (3, 2), "stride": (1, 2), "padding": 1}
        reference = first_wins(functools.partial(getattr(jk.reference, name), **options))
        jvp = jax.jit(functools.partial(jax.jvp, functools.partial(getattr(self, name), **options)))
        expected = support.directional_derivative(reference, {"x": x}, {"x": tangent})
        support.assert_close(jvp([x], [tangent])[1], expected)
