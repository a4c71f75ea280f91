"""`deform_conv2d`: its suite in every XLA form, and how it reads its arguments."""

import functools

import chex
import deform_conv_suite
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.deform_conv2d, jk.reference.deform_conv2d)


class PortableTest(deform_conv_suite.Suite):
    form = "portable"


class CpuTest(deform_conv_suite.Suite):
    form = "cpu"


class TinyBlocksTest(deform_conv_suite.Suite):
    form = "tiny_blocks"


class NativeTest(deform_conv_suite.Suite):
    form = "native"

    @parameterized.parameters(("relu", None), ("leaky_relu", 0))
    def test_the_gradient_of_a_vmap(self, activation, weight_axis):
        x, offset = support.random((3, 4, 5, 2)), support.random((3, 3, 4, 8))
        weight = support.random((3, 2, 2, 2, 6))[slice(None) if weight_axis == 0 else 0]
        arrays = x, offset, weight, support.random((6,)), np.float32(0.2)

        def lowered(implementation):
            def convolve(x, offset, weight, bias, slope):
                options = {"activation": activation, "implementation": implementation}
                return jk.deform_conv2d(x, offset, weight, bias, negative_slope=slope, **options)

            def loss(arrays):
                return (jax.vmap(convolve, (0, 0, weight_axis, None, None))(*arrays) ** 2).sum()

            return jax.jit(jax.grad(loss)).lower(arrays)

        native, xla = lowered("native"), lowered("xla")
        # A shared weight's gradient is summed inside the kernel, not stored for each example.
        self.assertEqual("tensor<3x2x2x2x6xf32>" in native.as_text(), weight_axis == 0)
        jax.tree.map(support.assert_close, native.compile()(arrays), xla.compile()(arrays))


def _zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


class CallTest(support.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_with_and_without_jit(self):
        arrays = deform_conv_suite.inputs()
        convolve = self.variant(lambda arrays: jk.deform_conv2d(**arrays, precision="highest"))
        support.assert_close(convolve(arrays), jk.reference.deform_conv2d(**arrays))

    def test_an_input_large_enough_to_choose_its_own_blocks(self):
        arrays = deform_conv_suite.inputs((3, 3), {"padding": 1}, (64, 8, 1, 2), size=(37, 41))
        actual = jk.deform_conv2d(**arrays, padding=1, precision="highest", implementation="xla")
        support.assert_close(actual, jk.reference.deform_conv2d(**arrays, padding=1))

    def test_zero_offsets_give_a_convolution(self):
        options = {"stride": (1, 2), "padding": ((1, 0), (2, 1)), "dilation": (2, 1)}
        arrays = deform_conv_suite.inputs((2, 3), options)
        x, weight, offset = arrays["x"], arrays["weight"], np.zeros_like(arrays["offset"])
        expected = jax.lax.conv_general_dilated(
            x,
            weight,
            options["stride"],
            options["padding"],
            rhs_dilation=options["dilation"],
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
            precision="highest",
        )
        support.assert_close(expected, jk.reference.deform_conv2d(x, offset, weight, **options))

    def test_spellings_share_a_trace(self):
        self.assert_traced_once(
            functools.partial(jk.deform_conv2d, **deform_conv_suite.inputs()),
            {"activation": "leaky_relu"},
            {"activation": "LEAKY_RELU", "negative_slope": 0.2, "padding": "valid"},
            {"activation": b"leaky_relu", "stride": [1, 1], "groups": np.int64(1)},
            {"activation": "leaky_relu", "dilation": np.ones(2, int), "padding": [[0, 0], 0]},
        )

    @parameterized.parameters(
        (ValueError, r"offset has shape \(2, 6, 7, 18\).*\(4, 5\)", {"offset": (2, 6, 7, 18)}),
        (ValueError, r"offset has shape.*batch axes, \(2,\)", {"offset": (1, 4, 5, 18)}),
        (ValueError, "offset has shape.*multiple of 18", {"offset": (2, 4, 5, 9)}),
        (ValueError, "offset has shape.*multiple of 18", {"offset": (2, 4, 5, 0)}),
        (ValueError, "offset.*3 offset groups.*4 channels", {"offset": (2, 4, 5, 54)}),
        (ValueError, "offset has shape.*2 spatial axes", {"offset": (5, 18)}),
        (ValueError, "mask has shape.*9 channels", {"mask": (2, 4, 5, 18)}),
        (ValueError, r"mask has shape.*\(4, 5\)", {"mask": (2, 5, 4, 9)}),
        (ValueError, r"offset has shape.*batch axes, \(\)", {"x": (6, 7, 4)}),
        (ValueError, "weight has shape.*2 kernel axes", {"weight": (1, 3, 3, 4, 3)}),
        (ValueError, r"bias has shape \(4,\)", {"bias": (4,)}),
    )
    def test_refuses_shapes(self, error, pattern, shapes):
        arrays = deform_conv_suite.inputs() | {n: _zeros(*shape) for n, shape in shapes.items()}
        self.assert_refused(error, pattern, _BOTH, **arrays)

    @parameterized.parameters("x", "offset", "weight", "bias", "mask")
    def test_refuses_what_is_not_a_float_array(self, name):
        arrays = deform_conv_suite.inputs()
        for pattern, value in (
            (f"{name} has type int32", arrays[name].astype(np.int32)),
            (f"{name} must be a JAX or NumPy array, got list", arrays[name].tolist()),
        ):
            self.assert_refused(TypeError, pattern, _BOTH, **arrays | {name: value})

    def test_says_when_the_other_format_would_fit(self):
        arrays = deform_conv_suite.inputs(data_format="channels_first")
        self.assert_refused(ValueError, "would fit data_format='channels_first'", _BOTH, **arrays)

    def test_refuses_an_unknown_implementation(self):
        with self.assertRaisesRegex(ValueError, "implementation.*'xla'.*'triton'"):
            jk.deform_conv2d(**deform_conv_suite.inputs(), implementation="triton")


if __name__ == "__main__":
    absltest.main()
