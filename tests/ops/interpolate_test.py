"""`interpolate` against the reference in every form, and how it reads its arguments."""

import functools

import chex
import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.interpolate, jk.reference.interpolate)
_COORDINATES = ["half_pixel", "align_corners", "asymmetric"]
_RESIZES = [
    ((2, 5, 3), {"size": (12,)}),
    ((1, 60, 2), {"size": (5,)}),  # Antialiased, it has too many taps to unroll.
    ((2, 5, 6, 8), {"scale": (2, 2)}),
    ((1, 9, 4, 3), {"scale": (0.6, 1.7)}),
    ((1, 1, 7, 2), {"size": (3, 1)}),
    ((1, 4, 6, 2), {"size": (4, 5)}),
    ((1, 3, 4, 5, 8), {"size": (4, 2, 7)}),
]
_IMAGE = np.zeros((2, 4, 5, 3), np.float32)
NAN, INF = np.nan, np.inf


class _Suite(metaclass=parameterized.TestGeneratorMetaclass):
    """The tests that every form must pass."""

    def setUp(self):
        super().setUp()
        self.enter_context(forms.use(self.form))
        if self.form != "cpu":
            self.compile_quickly()

    def check(self, shape, dtype="float32", data_format="channels_last", **options):
        self.enable(dtype)
        x = support.image_in(data_format, support.random(shape, dtype))
        functions = (functools.partial(f, data_format=data_format, **options) for f in _BOTH)
        self.assert_matches(*functions, {"x": x}, gradients=dtype in support.FLOAT_TYPES)

    @support.sampled(
        12,
        resize=_RESIZES,
        method=["linear", "cubic"],
        coordinates=_COORDINATES,
        antialias=[False, True],
        cubic_coefficient=[-0.75, -0.5],
        dtype=support.FLOAT_TYPES,
        data_format=support.DATA_FORMATS,
    )
    def test_filters(self, resize, **options):
        self.check(resize[0], **resize[1], **options)

    @support.sampled(
        8,
        resize=_RESIZES,
        coordinates=_COORDINATES,
        rounding=["half_up", "half_down", "floor", "ceil"],
        dtype=[*support.FLOAT_TYPES, "uint8", "int32"],
        data_format=support.DATA_FORMATS,
    )
    def test_nearest(self, resize, **options):
        self.check(resize[0], method="nearest", **resize[1], **options)

    def test_an_empty_batch(self):
        self.check((0, 4, 5, 3), size=(6, 2), method="linear")

    def test_non_finite_pixels_reach_only_outputs_that_weigh_them(self):
        x = support.random((2, 7, 8, 2))
        x[0, 0, 0], x[0, 4, 5], x[1, 6, 7], x[1, 2, 2] = NAN, INF, NAN, -INF
        for options in (
            {"size": (13, 15), "method": "cubic", "coordinates": "align_corners"},
            {"size": (4, 3), "method": "linear", "antialias": True},
        ):
            support.assert_close(*(f(x, **options) for f in _BOTH))


class TpuTest(_Suite, support.TestCase):
    form = "tpu"


class TpuBandedTest(_Suite, support.TestCase):
    form = "tpu_banded"


class ComputedTapsTest(_Suite, support.TestCase):
    form = "computed_taps"


class CpuTest(_Suite, support.TestCase):
    form = "cpu"


class KnownRowsTest(support.TestCase):
    def assert_row(self, values, expected, size=None, **options):
        for resize in _BOTH:
            y = resize(support.row(values), size and (size,), **options).ravel()
            np.testing.assert_allclose(y[: len(expected)], expected, atol=1e-5)

    @parameterized.parameters(
        ([0, 1], [0, 1 / 3, 2 / 3, 1], {"size": 4, "coordinates": "align_corners"}),
        ([0, 1, 2], [0, 0.4, 1, 1.6, 2], {"size": 5}),
        ([0, 1, 2], [0, 0.6, 1.2, 1.8, 2], {"size": 5, "coordinates": "asymmetric"}),
        ([0, 1, 2, 3], [1.5], {"size": 1}),
        ([0, 1, 2, 3], [0], {"size": 1, "coordinates": "align_corners"}),
        ([0, 1, 2, NAN], [0, 0.25, 0.75, 1.25, 1.75, NAN, NAN, NAN], {"size": 8}),
        ([0, 1, 2, 3], [5 / 7, 16 / 7], {"size": 2, "antialias": True}),
        # The ratio is 1 / scale, even where the size does not change.
        ([0, 1, 2, 3, 4], [0.5, 2.5], {"scale": (0.5,)}),
        ([0, 1, 2, 3], [0, 0.75, 19 / 12, 29 / 12], {"scale": (1.2,)}),
    )
    def test_linear(self, values, expected, options):
        self.assert_row(values, expected, method="linear", **options)

    def test_cubic(self):
        self.assert_row([0, 1, 0, 0], [-0.10547, 0.26172], 8, method="cubic")
        self.assert_row([0, 1, 0, 0], [-0.08824, 0.21168], 8, method="cubic", antialias=True)

    @parameterized.parameters(
        (4, [1, 3], {"size": 2}),
        (4, [0, 2], {"size": 2, "coordinates": "asymmetric", "rounding": "floor"}),
        (4, [0, 2], {"size": 2, "rounding": "half_down"}),
        (3, [0, 1, 1, 2, 2], {"size": 5, "coordinates": "align_corners"}),
        (3, [0, 1, 2, 2, 2], {"size": 5, "coordinates": "asymmetric", "rounding": "ceil"}),
    )
    def test_nearest(self, length, expected, options):
        self.assert_row(range(length), expected, method="nearest", **options)

    @parameterized.parameters(
        (26, {"size": 22}, np.arange(22) * 26 // 22),
        (14, {"size": 2}, [0, 7]),
        (20, {"scale": (1.1,)}, np.arange(22) * 10 // 11),
        (20, {"scale": (np.float32(1.1),)}, np.arange(22) * 10 // 11),
    )
    def test_nearest_is_exact_where_floats_are_not(self, length, resize, expected):
        options = {"method": "nearest", "coordinates": "asymmetric", "rounding": "floor"}
        self.assert_row(range(length), expected, **resize, **options)

    @parameterized.parameters((10, 0.7, 7), (90, 0.7, 62), (100, 1.05, 105), (9, 1 / 3, 3))
    def test_the_size_is_the_floor_of_a_float64_product(self, length, scale, expected):
        resize = functools.partial(jk.interpolate, scale=(scale,), method="linear")
        self.assertEqual(jax.eval_shape(resize, support.row(range(length))).shape, (1, expected, 1))

    def test_narrow_types_keep_coordinates_far_from_the_origin(self):
        x = support.row(np.arange(1100) % 2, "bfloat16")
        support.assert_close(*(f(x, (1501,), method="linear") for f in _BOTH))


class CallTest(support.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_with_and_without_jit(self):
        x, options = support.random(_IMAGE.shape), {"size": (6, 3), "method": "linear"}
        resize = self.variant(lambda x: jk.interpolate(x, **options))
        support.assert_close(resize(x), jk.reference.interpolate(x, **options))

    def test_spellings_share_a_trace(self):
        self.assert_traced_once(
            functools.partial(jk.interpolate, _IMAGE),
            {"size": (8, 10), "method": "cubic"},
            {"size": [8, np.int32(10)], "method": "Cubic", "antialias": 0},
            {"size": np.array([8, 10]), "method": b"cubic", "coordinates": "HALF_PIXEL"},
            {"scale": (2, 2), "method": "cubic", "cubic_coefficient": np.float32(-0.75)},
            {"scale": np.float32([2, 2]), "method": "cubic"},
        )

    @parameterized.parameters(
        (ValueError, "one of size and scale.*size=None", {}),
        (ValueError, "one of size and scale.*scale=.2, 2", {"size": (2, 2), "scale": (2, 2)}),
        (TypeError, r"size=8 .* write size=\(8, 8\)", {"size": 8}),
        (TypeError, r"size.*\(2.5, 2\)", {"size": (2.5, 2)}),
        (ValueError, r"size must be at least 1.*\(0, 2\)", {"size": (0, 2)}),
        (ValueError, r"size=\(2, 8, 8, 3\) must have 1 to 3", {"size": (2, 8, 8, 3)}),
        (ValueError, "scale must be positive.*-1", {"scale": (-1, -1)}),
        (ValueError, "scale must be finite.*, got nan", {"scale": (NAN, NAN)}),
        (TypeError, "scale must be a number, got '2'", {"scale": "2"}),
        (ValueError, "empty.*scale=.0.2", {"scale": (0.2, 0.2)}),
        (ValueError, r"output.*2\*\*31", {"scale": (1e5, 1e5)}),
        (ValueError, "method.*'linear'.*'bilinear'", {"scale": (2, 2), "method": "bilinear"}),
        (ValueError, "coordinates.*'corners'", {"scale": (2, 2), "coordinates": "corners"}),
        (ValueError, "rounding.*'round'", {"scale": (2, 2), "rounding": "round"}),
        (TypeError, "antialias.*'no'", {"scale": (2, 2), "antialias": "no"}),
        (
            ValueError,
            "antialias.*'nearest'",
            {"scale": (2, 2), "method": "nearest", "antialias": True},
        ),
        (ValueError, "cubic_coefficient.*inf", {"scale": (2, 2), "cubic_coefficient": INF}),
    )
    def test_refuses_options(self, error, pattern, options):
        self.assert_refused(error, pattern, _BOTH, _IMAGE, **{"method": "linear"} | options)

    @parameterized.parameters(
        (r"x has shape.*size=\(2, 2\) declares", {"size": (2, 2)}),
        (r"x has shape.*scale=\(2, 2\) declares", {"scale": (2, 2)}),
    )
    def test_refuses_too_few_axes(self, pattern, options):
        self.assert_refused(ValueError, pattern, _BOTH, _IMAGE[0, 0], method="linear", **options)

    @parameterized.parameters("linear", "cubic")
    def test_only_nearest_takes_integers_of_over_16_bits(self, method):
        x = _IMAGE.astype(np.int32)
        self.assert_refused(TypeError, "x has type int32", _BOTH, x, scale=(2, 2), method=method)


class LongAxisTest(absltest.TestCase):
    def test_a_scale_that_is_no_simple_fraction(self):
        x, scale = support.random((1, 1_200_000, 1)), 2**-1.5
        y = jk.interpolate(x, scale=(scale,), method="linear")
        coordinates = (np.arange(int(x.size * scale)) + 0.5) / scale - 0.5
        support.assert_close(y.ravel(), np.interp(coordinates, np.arange(x.size), x.ravel()))

    def test_an_area_of_many_pixels(self):
        x = support.random((1, 7 * 60_000, 1)) + 1
        y = jk.interpolate(x, (7,), method="area", implementation="xla")
        support.assert_close(y.ravel(), x.reshape(7, -1).mean(1, np.float64))


class HalvedTest(support.TestCase):
    @parameterized.parameters(
        ((2, 9, 8, 3), (19, 17), "cubic", "float16", "channels_first"),
        ((1, 31, 40, 2), (7, 6), "linear", "bfloat16", "channels_last"),
        ((1, 12, 11, 14, 2), (5, 3, 4), "cubic", "bfloat16", "channels_last"),
    )
    def test_a_gpu_resizes_half_at_a_time(self, shape, size, method, dtype, data_format):
        self.compile_quickly()
        self.enter_context(forms.halved())
        x = support.image_in(data_format, support.random(shape, dtype))
        options = {"size": size, "method": method, "antialias": True, "data_format": data_format}
        ours, reference = (functools.partial(f, **options) for f in _BOTH)
        step = jax.jit(lambda x: support.value_and_gradients(ours, {"x": x}, ours(x)))
        self.assertIn("optimization_barrier", step.lower(x).as_text())
        self.assert_matches(ours, reference, {"x": x})


if __name__ == "__main__":
    absltest.main()
