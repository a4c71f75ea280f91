"""MNN's 3-D convolution: its quirks, the options that its grid leaves out, and errors."""

import functools

import engine_oracles as oracles
import engine_signatures
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

conv3d = jk.compat.mnn.conv3d
_ARRAYS = {
    "x": support.random((2, 4, 5, 6, 7), scale=2),
    "weight": support.random((6, 4, 2, 1, 3)),
    "bias": support.random((6,)),
}


def _row(values, dtype="float32"):
    return support.image_in("channels_first", support.row(values, dtype, rank=3))


class Conv3dTest(support.TestCase):
    def test_signatures(self):
        self.assertContainsSubset(["mnn", "paddle_lite"], jk.compat.__all__)
        self.assertEqual(
            engine_signatures.of(jk.compat.mnn),
            {
                "conv3d": "(x, weight, bias=None, *, pad_mode='CAFFE', pads=(0, 0, 0), "
                "strides=(1, 1, 1), dilates=(1, 1, 1), group=1, relu=False, relu6=False)"
            },
        )

    @parameterized.named_parameters(
        ("same_pads_the_odd_element_behind", 4, [1, 10], {"pad_mode": "SAME"}, [21, 32, 43, 4]),
        ("negative_same_padding_crops", 6, [1], {"pad_mode": "SAME", "strides": 3}, [2, 5]),
        ("same_padding_divides_toward_zero", 4, [1], {"pad_mode": "SAME", "strides": 4}, [2]),
        ("same_keeps_dilation", 5, [1, 10], {"pad_mode": "SAME", "dilates": 3}, [30, 41, 52, 3, 4]),
        ("a_kernel_larger_than_the_input", 2, [1, 10, 100], {"strides": 2}, [21]),
        ("valid_ignores_pads", 3, [1, 10], {"pad_mode": "VALID", "pads": 1}, [21, 32]),
        ("relu6_wins_over_relu", 3, [3], {"relu": True, "relu6": True}, [3, 6, 6]),
    )
    def test_quirk(self, size, weight, options, expected):
        y = conv3d(_row(range(1, size + 1)), _row(weight), **options)
        np.testing.assert_array_equal(y, _row(expected), strict=True)

    @parameterized.parameters(("float16", 2048), ("bfloat16", 256))
    def test_reduced_precision_rounds_weight_and_bias_but_not_partial_sums(self, dtype, large):
        # `large + 1` is the first whole number that the type cannot hold.
        x, weight, bias = _row([1, 1, 1], dtype), _row([large + 1, 1, 2]), _row([-large - 1])
        y = conv3d(x, weight, bias.ravel())
        np.testing.assert_array_equal(np.asarray(y), _row([3], dtype), strict=True)

    @support.sampled(
        6,
        pad_mode=("CAFFE", "VALID", "SAME"),
        strides=((1, 2, 3), (3, 4, 1)),
        dilates=((1, 1, 1), (3, 2, 2)),
        group=(1, 2),
        clip=({}, {"relu": True}, {"relu6": True}),
    )
    def test_strides_dilations_and_groups(self, clip, **options):
        options |= clip | {"pads": (2, 0, 1)}
        arrays = _ARRAYS | {"weight": _ARRAYS["weight"][:, : 4 // options["group"]]}
        support.assert_close(conv3d(**arrays, **options), oracles.conv3d(**arrays, **options))

    def test_jit_and_gradients_with_cropping(self):
        options = {"pad_mode": "SAME", "strides": (2, 3, 7), "relu": True}
        self.assert_matches(
            functools.partial(conv3d, **options),
            functools.partial(oracles.conv3d, **options),
            _ARRAYS,
        )

    def test_precision_is_highest(self):
        with jax.default_matmul_precision("bfloat16"):
            self.assertIn("HIGHEST", jax.jit(conv3d).lower(**_ARRAYS).as_text())

    def test_options_as_people_type_them(self):
        self.assert_traced_once(
            functools.partial(conv3d, **_ARRAYS),
            {"pad_mode": "CAFFE", "pads": (1, 1, 1), "strides": (1, 2, 1), "relu": True},
            {"pad_mode": "caffe", "pads": 1, "strides": [1, 2, 1], "relu": 1, "group": np.int32(1)},
            {"pads": np.ones(3, np.int64), "strides": np.array([1, 2, 1]), "relu": np.True_},
        )

    @parameterized.parameters(
        ({"pad_mode": "FULL"}, ValueError, "pad_mode must be one of 'CAFFE', 'VALID', 'SAME'"),
        ({"pads": (1, 1)}, ValueError, "pads=.* must have 3 entries"),
        ({"pads": (0, -1, 0)}, ValueError, "pads must be at least 0"),
        ({"strides": 0}, ValueError, "strides must be at least 1"),
        ({"dilates": (1.0, 1, 1)}, TypeError, "dilates must be an int"),
        ({"dilates": 5}, ValueError, "output would be empty.*dilates=5"),
        ({"group": 2}, ValueError, "weight has shape.*group=2"),
        ({"relu6": "yes"}, TypeError, "relu6 must be True or False"),
        ({"x": _ARRAYS["x"][0]}, ValueError, "x has shape.*3 spatial axes"),
        ({"weight": _ARRAYS["weight"].astype("int32")}, TypeError, "weight has type int32"),
        ({"bias": _ARRAYS["bias"][:5]}, ValueError, r"bias has shape \(5,\)"),
    )
    def test_refuses(self, change, error, pattern):
        self.assert_refused(error, pattern, [conv3d], **_ARRAYS | change)


if __name__ == "__main__":
    absltest.main()
