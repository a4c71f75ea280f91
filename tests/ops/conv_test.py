"""`conv3d` against the reference in every form, and how it reads its arguments."""

import functools

import chex
import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.conv3d, jk.reference.conv3d)
_KERNELS_AND_OPTIONS = [
    ((3, 3, 3), {"padding": 1}),
    ((1, 1, 1), {"stride": (1, 2, 3)}),
    ((1, 2, 3), {"stride": (2, 1, 2), "padding": (0, (0, 3), (2, 1))}),
    ((2, 1, 2), {"dilation": (3, 1, 2), "stride": (1, 1, 2), "padding": "SAME_LOWER"}),
    ((2, 2, 1), {"stride": (1, 2, 1), "padding": ((-1, 1), (2, -2), -1)}),
]
# Input channels, output channels and groups.
_DENSE, _GROUPED, _DEPTHWISE, _MULTIPLIED = (3, 4, 1), (4, 6, 2), (3, 3, 3), (2, 6, 2)


def _inputs(
    kernel=(3, 3, 3),
    channels=_DENSE,
    *,
    size=(5, 6, 7),
    batch=2,
    dtype="float32",
    bias_dtype="float32",
    data_format="channels_last",
):
    in_channels, out_channels, groups = channels
    weight = support.random((*kernel, in_channels // groups, out_channels), dtype, seed=1)
    arrays = {
        "x": support.image_in(data_format, support.random((batch, *size, in_channels), dtype)),
        "weight": support.weight_in(data_format, weight),
    }
    return arrays | ({"bias": support.random((out_channels,), bias_dtype)} if bias_dtype else {})


class _Base(support.TestCase):
    def check(self, arrays, *, gradients=True, precision="highest", **options):
        self.assert_matches(
            functools.partial(jk.conv3d, **options, precision=precision),
            functools.partial(jk.reference.conv3d, **options),
            arrays,
            gradients=gradients,
        )


class _Suite(metaclass=parameterized.TestGeneratorMetaclass):
    """The tests that every form must pass."""

    def setUp(self):
        super().setUp()
        self.enter_context(forms.use(self.form))

    @support.sampled(
        6,
        geometry=_KERNELS_AND_OPTIONS,
        channels=[_DENSE, _GROUPED, _DEPTHWISE, _MULTIPLIED, (1, 2, 1)],
        dtype=support.FLOAT_TYPES,
        bias_dtype=[None, "float32", "bfloat16"],
        data_format=support.DATA_FORMATS,
        activation=[None, "relu", "relu6", "leaky_relu"],
        batch=[1, 2],
    )
    def test_values_and_gradients(self, geometry, channels, activation, **layout):
        self.enable(layout["dtype"])
        self.check(
            _inputs(geometry[0], channels, **layout),
            **geometry[1],
            groups=channels[2],
            activation=activation,
            negative_slope=0.25,
            data_format=layout["data_format"],
        )

    @parameterized.parameters((_DENSE,), (_DEPTHWISE,))
    def test_crops_hide_non_finite_values_and_others_do_not_spread(self, channels):
        arrays = _inputs((1, 3, 2), channels)
        x = arrays["x"]
        x[:, 0], x[:, :, -2:], x[0, 2, 1, 3, 0], x[1, 4, 3, 6, 1] = np.nan, np.inf, np.nan, -np.inf
        self.check(arrays, padding=((-1, 0), (1, -2), 1), groups=channels[2], gradients=False)

    def test_an_empty_batch(self):
        self.check(_inputs(batch=0))

    def test_a_volume_of_one_voxel(self):
        self.check(_inputs((2, 1, 3), size=(1, 1, 1)), padding=1, gradients=False)


class PortableTest(_Suite, _Base):
    form = "portable"

    @support.sampled(
        8,
        geometry=_KERNELS_AND_OPTIONS,
        channels=[_DENSE, _GROUPED, _DEPTHWISE, _MULTIPLIED],
        dtype=["float16", "bfloat16"],
    )
    def test_narrow_types(self, geometry, channels, dtype):
        self.check(_inputs(geometry[0], channels, dtype=dtype), **geometry[1], groups=channels[2])

    def test_a_crop_longer_than_the_input_leaves_the_bias(self):
        self.check(_inputs((2, 1, 1), size=(3, 3, 2)), padding=((-4, 4), (5, -4), 0))


class CpuTest(_Suite, _Base):
    form = "cpu"

    def test_depthwise_with_negative_padding(self):
        options = {"padding": ((-1, 2), (1, -2), (-2, -1)), "stride": (2, 1, 1), "groups": 3}
        self.check(_inputs((2, 3, 1), _DEPTHWISE), **options)

    def test_depthwise_with_too_many_taps_to_unroll(self):
        self.check(_inputs((1, 5, 7), _DEPTHWISE, size=(4, 5, 4)), padding="SAME", groups=3)


class NativeTest(_Suite, _Base):
    form = "native"


class CallTest(_Base):
    @chex.variants(with_jit=True, without_jit=True)
    def test_with_and_without_jit(self):
        convolve = self.variant(lambda arrays: jk.conv3d(**arrays, precision="highest"))
        support.assert_close(convolve(_inputs()), jk.reference.conv3d(**_inputs()))

    def test_an_input_large_enough_to_choose_its_own_plan(self):
        arrays = _inputs(channels=(32, 32, 1), size=(9, 30, 31), batch=1)
        with jax.default_device(jax.devices("cpu")[0]):
            self.check(arrays, padding=1, precision=None, gradients=False)

    @parameterized.parameters(
        ([1, 2, 3, 4], [1, 10], {"padding": "SAME"}, [21, 32, 43, 4]),
        ([1, 2, 3, 4], [1, 10], {"padding": "SAME_LOWER"}, [10, 21, 32, 43]),
        ([1, 2, 3, 4, 5, 6], [1], {"padding": "SAME", "stride": 3}, [1, 4]),
        ([1, 2, 3, 4, 5], [1, 10], {"padding": "SAME", "dilation": 3}, [30, 41, 52, 3, 4]),
        ([1, 2, 3, 4], [1, 10], {"padding": (0, 0, (-1, 1))}, [32, 43, 4]),
        ([-2, 3, 7, np.nan], [1], {"activation": "relu"}, [0, 3, 7, np.nan]),
        ([-2, 3, 7, np.nan], [1], {"activation": "relu6"}, [0, 3, 6, np.nan]),
        ([-2, 3, 7, np.nan], [1], {"activation": "leaky_relu"}, [-0.02, 3, 7, np.nan]),
    )
    def test_known_rows(self, values, taps, options, expected):
        x, weight = support.row(values, rank=3), np.reshape(np.float32(taps), (1, 1, -1, 1, 1))
        for convolve in _BOTH:
            support.assert_close(convolve(x, weight, **options).ravel(), expected, "float32")

    def test_the_sum_and_the_bias_are_rounded_together(self):
        # The sum, 80000, is beyond float16.
        x, weight = support.row([200, 200], "float16", 3), np.full((1, 1, 2, 1, 1), 200, "float16")
        self.assertEqual(jk.conv3d(x, weight, np.float32([-79999])).item(), 1)

    def test_spellings_share_a_trace(self):
        self.assert_traced_once(
            functools.partial(jk.conv3d, **_inputs()),
            {"padding": 1, "precision": "highest"},
            {"padding": 1, "precision": b"highest"},
            {"padding": "same", "precision": jax.lax.Precision.HIGHEST, "negative_slope": 1},
            {"padding": [1, [1, 1], 1], "precision": ["HIGHEST"] * 2, "groups": np.int32(1)},
            {"padding": np.ones(3, int), "precision": "float32", "stride": [1, 1, 1]},
        )

    @parameterized.parameters(
        (r"x has shape \(6, 7, 3\).*3 spatial axes", {"x": (6, 7, 3)}, {}),
        (r"weight has shape \(3, 3, 3, 4\)", {"weight": (3, 3, 3, 4)}, {}),
        ("weight has shape.*no extent of 0", {"weight": (3, 0, 3, 3, 4)}, {}),
        ("3 channels, but weight.*takes 2", {"weight": (3, 3, 3, 2, 4)}, {}),
        ("3 channels, but weight.*takes 6 with groups=2", {}, {"groups": 2}),
        ("groups=3 must divide the 4 output", {"weight": (3, 3, 3, 1, 4)}, {"groups": 3}),
        (r"bias has shape \(1, 4\).*\(4,\)", {"bias": (1, 4)}, {}),
        (r"empty.*dilation=\(3, 3, 3\)", {}, {"dilation": 3}),
        ("groups must be at least 1, got 0", {}, {"groups": 0}),
        ("activation.*'relu6'.*'gelu'", {}, {"activation": "gelu"}),
        (r"negative_slope.*scalar.*\(4,\)", {}, {"negative_slope": np.ones(4)}),
    )
    def test_refuses_shapes_and_options(self, pattern, shapes, options):
        arrays = _inputs() | {name: np.zeros(shape, "f") for name, shape in shapes.items()}
        self.assert_refused(ValueError, pattern, _BOTH, **arrays, **options)

    @parameterized.parameters(
        ("x", "int32", "x has type int32"),
        ("weight", "int32", "weight has type int32"),
        ("bias", "int32", "bias has type int32"),
    )
    def test_refuses_types(self, name, dtype, pattern):
        arrays = _inputs()
        self.assert_refused(
            TypeError, pattern, _BOTH, **arrays | {name: arrays[name].astype(dtype)}
        )

    def test_refuses_an_unknown_precision(self):
        with self.assertRaisesRegex(ValueError, "precision.*'best'"):
            jk.conv3d(**_inputs(), precision="best")

    @parameterized.parameters(support.DATA_FORMATS, support.DATA_FORMATS[::-1])
    def test_says_when_the_other_format_would_fit(self, actual, claimed):
        arrays, pattern = _inputs(data_format=actual), f"would fit data_format='{actual}'"
        self.assert_refused(ValueError, pattern, _BOTH, **arrays, data_format=claimed)


if __name__ == "__main__":
    absltest.main()
