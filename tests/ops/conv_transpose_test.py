"""Transposed convolution, and the ranks of convolution that share a core with conv3d."""

import functools

import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

GEOMETRIES = (
    {"kernel": (2, 2, 2), "stride": 2},
    {"kernel": (3, 3, 3), "stride": 2, "padding": 1, "output_padding": 1},
    {"kernel": (3, 3, 3), "padding": 1},
    {"kernel": (1, 4, 3), "stride": (1, 2, 3), "padding": "SAME_LOWER"},
    {"kernel": (1, 2, 1), "stride": (2, 3, 2), "padding": "same"},
    {"kernel": (2, 2, 3), "dilation": (1, 3, 2), "output_padding": (0, 2, 1)},
    {"kernel": (1, 3, 2), "stride": 2, "padding": ((0, 0), (-2, 4), (3, -1))},
)


def both(name, **options):
    kernel = functools.partial(getattr(jk, name), **options)
    if jax.default_backend() != "cpu":
        kernel = functools.partial(kernel, precision="highest")
    return kernel, functools.partial(getattr(jk.reference, name), **options)


def last_axes(options, rank):
    return {k: v[-rank:] if isinstance(v, tuple) else v for k, v in options.items()}


class TransposedTest(support.TestCase):
    @support.sampled(
        10,
        geometry=GEOMETRIES,
        rank=(2, 3),
        channels=((3, 5, 1), (4, 6, 2), (3, 3, 3), (4, 2, 2)),
        dtype=support.FLOAT_TYPES,
        data_format=support.DATA_FORMATS,
        form=(*forms.PLAIN, *forms.NATIVE),
    )
    def test_matches_the_reference(self, geometry, rank, channels, dtype, data_format, form):
        self.enable(dtype)
        (inputs, outputs, groups), options = channels, last_axes(geometry, rank)
        weight = support.random((*options.pop("kernel"), outputs // groups, inputs), dtype)
        x = support.random((2, *(3, 4, 5)[-rank:], inputs), dtype)
        arrays = {
            "x": support.image_in(data_format, x),
            "weight": support.weight_in(data_format, weight),
            "bias": support.random((outputs,), dtype),
        }
        options |= {"groups": groups, "data_format": data_format}
        kernel, reference = both(f"conv_transpose{rank}d", **options)
        if form == "portable":
            # Otherwise a GPU rounds half types before it adds the bias, as it does for lax.
            kernel = functools.partial(kernel, precision="highest")
        with forms.use(form):
            self.assert_matches(kernel, reference, arrays)

    @parameterized.parameters(g for g in GEOMETRIES if "dilation" not in g)
    def test_the_reference_is_the_adjoint_of_convolution(self, kernel, output_padding=0, **options):
        x, weight = support.random((2, 3, 4, 5, 4)), support.random((*kernel, 3, 4))
        y = jk.reference.conv_transpose3d(
            x, weight, groups=2, output_padding=output_padding, **options
        )
        probe = support.random(y.shape)
        forward = jk.reference.conv3d(probe, weight, groups=2, **options)
        self.assertAlmostEqual(np.sum(y * probe), np.sum(x * forward), places=9)

    def test_the_kernel_is_not_flipped(self):
        x, weight = support.row([1, 2], rank=2), support.row([1, 10, 100], rank=2)[0, ..., None]
        for function in both("conv_transpose2d", stride=(1, 2)):
            self.assertEqual(function(x, weight).ravel().tolist(), [1, 10, 102, 20, 200])

    @parameterized.parameters(
        ("conv3d", (1, 3, 4, 4, 1), (2, 2, 2, 1, 2), (0, 1, 1)),
        ("conv3d", (1, 3, 3, 2, 1), (3, 2, 2, 1, 2), (0, 1, 1)),
        ("conv_transpose2d", (1, 2, 1, 2), (2, 3, 2, 2), (1, 0)),
    )
    def test_shapes_on_which_xla_would_abort(self, name, x, weight, padding):
        arrays = {"x": support.random(x), "weight": support.random(weight)}
        self.assert_matches(*both(name, stride=2, padding=padding), arrays)

    def test_empty_batch(self):
        y = jk.conv_transpose2d(np.ones((0, 3, 3, 2)), np.ones((2, 2, 5, 2)), stride=2)
        self.assertEqual(y.shape, (0, 6, 6, 5))

    @parameterized.parameters(
        ({"output_padding": 2, "stride": 2}, "output_padding.*less than stride"),
        ({"output_padding": 1, "stride": 2, "padding": "SAME"}, "output_padding.*must be 0"),
        ({"output_padding": -1}, "output_padding must be at least 0"),
        ({"padding": 3}, "would be empty: padding=3"),
        ({"groups": 3}, "groups=3 must divide"),
        ({"bias": np.ones(4)}, r"bias has shape \(4,\)"),
        ({"data_format": "channels_first"}, "weight has shape.*would fit.*channels_last"),
    )
    def test_errors(self, options, message):
        functions = (jk.conv_transpose2d, jk.reference.conv_transpose2d)
        x, weight = np.ones((1, 3, 3, 4)), np.ones((2, 2, 5, 4))
        self.assert_refused(ValueError, message, functions, x, weight, **options)


class OtherRanksTest(support.TestCase):
    @parameterized.parameters(
        ("portable", 2, 2, "channels_first"),
        ("native", 1, 1, "channels_last"),
        ("cpu", 2, 4, "channels_first"),
    )
    def test_conv2d(self, form, stride, groups, data_format):
        arrays = {
            "x": support.image_in(data_format, support.random((2, 11, 9, 4))),
            "weight": support.weight_in(data_format, support.random((3, 3, 4 // groups, 8))),
            "bias": support.random((8,)),
        }
        options = {"stride": stride, "groups": groups, "padding": (1, 2), "activation": "relu"}
        with forms.use(form):
            self.assert_matches(*both("conv2d", data_format=data_format, **options), arrays)

    @parameterized.parameters(("portable", "channels_first"), ("tiny_blocks", "channels_last"))
    def test_deform_conv3d(self, form, data_format):
        images = {"x": (2, 3, 4, 5, 4), "offset": (2, 4, 3, 3, 36), "mask": (2, 4, 3, 3, 12)}
        arrays = {k: support.image_in(data_format, support.random(v)) for k, v in images.items()}
        arrays["weight"] = support.weight_in(data_format, support.random((2, 1, 3, 4, 5)))
        options = {"stride": (1, 2, 2), "padding": 1, "data_format": data_format}
        with forms.use(form):
            self.assert_matches(*both("deform_conv3d", **options), arrays)

    def test_deform_conv3d_offsets_run_depth_height_width(self):
        x = np.arange(24, dtype=np.float32).reshape(1, 2, 3, 4, 1)
        offset = np.broadcast_to(np.float32([0.5, 0.25, 2]), (1, 2, 3, 4, 3))
        for function in both("deform_conv3d"):
            y = function(x, offset, np.ones((1,) * 5, np.float32))
            self.assertEqual(y[0, 0, 0, 0, 0], 0.5 * 12 + 0.25 * 4 + 2)


if __name__ == "__main__":
    absltest.main()
