"""Every algorithm of the native convolutions, at 16, 8 and 4 lanes, in the checked build.

The oracle is `lax` in float64. Sizes cross the edges of vectors, register tiles and blocks.
"""

import functools

import deform_conv_suite
import forms
import jax
import jax.numpy as jnp
import native_support
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized
from jax import lax

import jaxkernels as jk

_LANES = (16, 8, 4)
# The algorithm of the forward pass, x, the kernel, the output channels, and the options.
_CASES = {
    "three panels": ("direct", (2, 9, 11, 21), (3, 2), 150, {"stride": (2, 1), "padding": 1}),
    "chunks of inputs": ("direct", (3, 15, 7, 1100), (1, 2), 70, {}),
    "a matrix in chunks": ("matrix product", (3, 15, 6, 1100), (1, 1), 70, {}),
    "one pixel": ("stationary direct", (1, 1, 1, 530), (1, 1), 150, {}),
    "few pixels": (
        "stationary direct",
        (2, 5, 4, 101),
        (3, 3),
        77,
        {"padding": 1, "stride": (1, 2)},
    ),
    "few pixels in groups": ("stationary direct", (1, 7, 7, 268), (2, 2), 140, {"groups": 2}),
    "chunks of taps": ("direct", (3, 19, 17, 70), (5, 4), 66, {"stride": 2, "padding": 2}),
    "stem": ("direct", (2, 21, 23, 3), (7, 7), 20, {"stride": 2, "padding": 3}),
    "few outputs": ("direct", (2, 9, 10, 53), (2, 3), 2, {"stride": (1, 2), "padding": 1}),
    "narrow groups": ("direct", (2, 9, 13, 22), (3, 3), 22, {"groups": 11, "padding": 1}),
    "groups of 4 to 2": ("direct", (2, 7, 9, 44), (3, 2), 22, {"groups": 11, "stride": (1, 2)}),
    "groups of 4": ("direct", (2, 8, 9, 20), (3, 3), 20, {"groups": 5, "padding": 1}),
    "groups of 8": ("direct", (1, 9, 8, 24), (2, 4), 24, {"groups": 3, "stride": (2, 1)}),
    "groups of 8 to 3": ("direct", (1, 7, 9, 40), (3, 3), 15, {"groups": 5, "padding": 1}),
    "wide groups": ("direct", (1, 8, 9, 40), (2, 2), 38, {"groups": 2, "stride": 2}),
    "multiplier": ("direct", (1, 8, 9, 13), (3, 3), 26, {"groups": 13}),
    "mostly padding": ("direct", (1, 4, 5, 6, 5), (2, 3, 3), 9, {"dilation": 7, "padding": 8}),
    "cropped": ("direct", (1, 12, 13, 6), (2, 2), 7, {"stride": 3, "padding": (-2, (-1, 4))}),
    "depthwise": ("depthwise", (2, 6, 37, 19), (3, 9), 19, {"groups": 19, "padding": (1, 4)}),
    "depthwise strided": (
        "depthwise",
        (1, 4, 7, 41, 35),
        (3, 3, 3),
        35,
        {"groups": 35, "stride": (1, 2, 2), "dilation": (1, 2, 1), "padding": 1},
    ),
    "blur": ("planes", (2, 37, 35, 2), (9, 5), 2, {"groups": 2, "padding": (4, 2)}),
    "strided blur": ("planes", (1, 3, 40, 45, 1), (2, 3, 3), 1, {"stride": 2, "padding": 1}),
}
_WINOGRAD_CASES = {
    "3x3": ((2, 13, 10, 19), (3, 3), 37, {"padding": 1}),
    "volume": ((1, 5, 9, 7, 17), (3, 3, 3), 18, {"padding": (2, 1, 1)}),
    "dilated groups": ((1, 14, 11, 34), (3, 3), 36, {"groups": 2, "dilation": 2, "padding": 2}),
    "many inputs": ((1, 6, 7, 290), (5, 5), 70, {"padding": 2}),
}

_POINTWISE_CASES = {
    "1x1": ((3, 30, 41, 19), (1, 1), 13, {}),
    "one channel": ((4, 25, 38, 1), (1, 1), 1, {}),
    "strided frames": (
        (4, 9, 14, 13, 7),
        (4, 1, 1),
        9,
        {"stride": (2, 1, 1), "padding": (5, 0, 0)},
    ),
    "dilated rows": ((3, 11, 183, 5), (2, 1), 6, {"dilation": (3, 1), "padding": ((-1, 2), 0)}),
}


def _any_plan(plan):
    return True


def _own_weights(plan):
    return not getattr(plan, "shares_weights", False)


def _shared_weights(plan):
    return getattr(plan, "shares_weights", True)


def _arrays(x, kernel, outputs, groups=1, dtype="float32"):
    return {
        "x": support.random(x, dtype),
        "weight": support.random((*kernel, x[-1] // groups, outputs), dtype, seed=1),
        "bias": support.random((outputs,), seed=2),
    }


def _lax(x, weight, bias=0.0, *, stride=1, padding=0, dilation=1, groups=1, activation=None):
    rank = x.ndim - 2
    pads = [padding] * rank if isinstance(padding, int) else padding
    spatial = "DHW"[-rank:]
    y = lax.conv_general_dilated(
        x,
        weight,
        np.broadcast_to(stride, rank).tolist(),
        [np.broadcast_to(pad, 2).tolist() for pad in pads],
        rhs_dilation=np.broadcast_to(dilation, rank).tolist(),
        dimension_numbers=(f"N{spatial}C", f"{spatial}IO", f"N{spatial}C"),
        feature_group_count=groups,
    )
    y += jnp.broadcast_to(bias, y.shape)
    return jax.nn.relu(y) if activation else y


def _oracle(arrays, cotangent, **options):
    with jax.enable_x64(True):
        wide = jax.tree.map(support.widen, (arrays, cotangent))
        return jax.device_get(
            support.value_and_gradients(functools.partial(_lax, **options), *wide)
        )


def _convolve(x, weight, bias=None, *, channels_first=False, **options):
    convolve = jk.conv2d if x.ndim == 4 else jk.conv3d
    if not channels_first:
        return convolve(x, weight, bias, **options)
    x, weight = jnp.moveaxis(x, -1, 1), jnp.moveaxis(weight, (-1, -2), (0, 1))
    return jnp.moveaxis(convolve(x, weight, bias, **options, data_format="channels_first"), 1, -1)


def _both(arrays, cotangent=None, *, channels_first=False, **options):
    """Our result with its gradients and kernels, and the oracle's."""
    ours = functools.partial(_convolve, **options, channels_first=channels_first)
    if cotangent is None:
        cotangent = support.random(jax.eval_shape(ours, **arrays).shape, arrays["x"].dtype, seed=3)
    found = native_support.run_with_gradients(ours, arrays, cotangent)
    return found, _oracle(arrays, cotangent, **options)


def _variants(cases):
    """Each case at each number of lanes. The three runs of a case differ in type and format too."""
    kinds = [("float32", False), ("float32", True), ("bfloat16", False), ("float16", True)]
    return parameterized.named_parameters(
        (f" {name}, {lanes} lanes", case, lanes, *kinds[(i + j) % 4 if j else 0])
        for i, (name, case) in enumerate(cases.items())
        for j, lanes in enumerate(_LANES)
    )


class AlgorithmTest(support.TestCase):
    @_variants(_CASES)
    def test_values_and_gradients(self, case, lanes, dtype, channels_first):
        algorithm, *shapes, options = case
        arrays = _arrays(*shapes, options.get("groups", 1), dtype)
        with forms.native(lanes):
            ours, expected = _both(arrays, **options, channels_first=channels_first)
        native_support.assert_same(ours, expected)
        self.assertLen(ours[2], 3)
        if not channels_first:
            self.assertEndsWith(ours[2][0], algorithm)

    @_variants(_WINOGRAD_CASES)
    def test_winograd(self, case, lanes, dtype, channels_first):
        *shapes, options = case
        arrays = _arrays(*shapes, options.get("groups", 1), dtype)
        with forms.winograd(lanes, _own_weights if lanes == 8 else _shared_weights):
            ours, expected = _both(arrays, **options, channels_first=channels_first)
        native_support.assert_same(ours, expected)
        self.assertEqual(["winograd" in kernel for kernel in ours[2]], [True] * 3)

    @_variants(_POINTWISE_CASES)
    def test_channels_first_without_transposing(self, case, lanes, dtype, _):
        *shapes, options = case
        with forms.native(lanes):
            ours, expected = _both(_arrays(*shapes, dtype=dtype), **options, channels_first=True)
        native_support.assert_same(ours, expected)
        self.assertEqual([kernel.split()[-1] for kernel in ours[2]], ["pointwise"] * 3)

    @parameterized.parameters(5, 8)
    def test_large_patches_of_few_channels(self, channels):
        arrays = _arrays((1, 32, 48, channels), (16, 16), 64)
        with forms.native(16):
            ours, expected = _both(arrays, stride=16, channels_first=True)
        native_support.assert_same(ours, expected)
        self.assertEqual(ours[2][0], "conv2d stationary direct")

    @parameterized.parameters(*_LANES)
    def test_bytes_to_a_single_output(self, lanes):
        def layer(x, weight):
            numbers = "NHWC", "HWIO", "NHWC"
            return lax.conv_general_dilated(
                x,
                weight,
                (1, 1),
                "VALID",
                dimension_numbers=numbers,
                preferred_element_type="int32",
            )

        x, weight = support.random((2, 9, 11, 3), "int8"), np.full((1, 1, 3, 1), -128, np.int8)
        with forms.native(lanes):
            lowered = jax.jit(jk.accelerate(layer)).lower(x, weight)
        self.assertLen(native_support.kernels(lowered), 1)
        np.testing.assert_array_equal(lowered.compile()(x, weight), x.astype(int) @ weight[0, 0])

    @parameterized.parameters("highest", lax.DotAlgorithmPreset.F32_F32_F32)
    def test_the_highest_precision_is_direct(self, precision):
        convolve = functools.partial(jk.conv2d, padding=1, precision=precision)
        with forms.winograd(8, _any_plan):
            found = native_support.kernels_of(
                convolve, *_arrays((1, 8, 8, 16), (3, 3), 16).values()
            )
        self.assertEqual(found, ["conv2d direct"])


class GuardTest(support.TestCase):
    """An output of Winograd's algorithm depends on its own window alone, to rounding."""

    def setUp(self):
        super().setUp()
        self.enter_context(forms.winograd(8, _any_plan))
        self.arrays = _arrays((2, 56, 56, 64), (3, 3), 64)
        del self.arrays["bias"]

    def test_zeros_stay_zero_and_close_the_gate_of_relu(self):
        patch = np.zeros((56, 56, 1), bool)
        patch[9:30, 22:41] = True
        self.arrays["x"] *= patch
        ours, expected = _both(self.arrays, padding=1, activation="relu")
        outside = np.ones((56, 56), bool)
        outside[8:31, 21:42] = False
        np.testing.assert_array_equal(np.asarray(ours[0])[:, outside], 0)
        np.testing.assert_array_equal(np.asarray(ours[1]["x"])[:, :7], 0)
        # A sum within rounding of 0 may open its gate or not, so gradients are compared in norm.
        for name, gradient in ours[1].items():
            error = np.abs(support.widen(gradient) - expected[1][name]).sum()
            self.assertLess(error, 1e-4 * np.abs(expected[1][name]).sum(), name)

    def test_an_outlier_reaches_only_its_own_windows(self):
        convolve = jax.jit(functools.partial(jk.conv2d, padding=1))
        self.assertIn("winograd", native_support.kernels(convolve.lower(**self.arrays))[0])
        expected = _oracle(self.arrays, self.arrays["x"], padding=1)[0]
        touched = np.zeros(expected.shape, bool)
        touched[1, 20:23, 33:36] = True
        for outlier in (1e8, -3e38, np.inf, np.nan):
            self.arrays["x"][1, 21, 34, 5] = outlier
            y = np.asarray(convolve(**self.arrays))
            support.assert_close(y[~touched], expected[~touched], what=f"beside {outlier}")
            self.assertFalse((abs(y[touched]) < 1e3).all())

    def test_an_outlier_that_the_loss_ignores_leaves_the_weight_gradient_alone(self):
        cotangent = support.random((2, 56, 56, 64), seed=3)
        self.arrays["x"][1, 21, 34, 5], cotangent[1, 20:23, 33:36] = 1e8, 0
        ours, expected = _both(self.arrays, cotangent, padding=1)
        support.assert_close(ours[1]["weight"], expected[1]["weight"])

    def test_later_frames_leave_the_bits_of_earlier_ones(self):
        arrays = _arrays((1, 8, 12, 12, 32), (3, 3, 3), 32)
        convolve = jax.jit(functools.partial(jk.conv3d, padding=(0, 1, 1)))
        self.assertIn("winograd", native_support.kernels(convolve.lower(**arrays))[0])
        before = np.asarray(convolve(**arrays))
        arrays["x"][:, 5:] *= 1000
        after = np.asarray(convolve(**arrays))
        np.testing.assert_array_equal(after[:, :3], before[:, :3])
        self.assertFalse(np.array_equal(after[:, 3], before[:, 3]))

    def test_the_weight_gradient_of_data_with_a_large_mean(self):
        self.arrays["x"] = 1000 + 50 * self.arrays["x"]
        ours, expected = _both(self.arrays, padding=1)
        error = np.abs(support.widen(ours[1]["weight"]) - expected[1]["weight"]).max()
        self.assertLess(error, 6e-6 * np.abs(expected[1]["weight"]).max())


# x, the kernel, the output channels, the groups, the offset groups, and other options.
_DEFORMABLE_CASES = {
    "wide": ((2, 13, 11, 70), (3, 3), 69, 1, 1, {"padding": 1}),
    "chunks of taps": ((1, 6, 7, 300), (3, 2), 5, 1, 2, {"stride": (1, 2)}),
    "offset groups": ((2, 9, 8, 36), (3, 3), 40, 2, 6, {"padding": 2, "dilation": 2}),
    "narrow groups": ((1, 7, 9, 28), (3, 3), 28, 7, 2, {"padding": 1}),
    "depthwise": ((1, 9, 12, 21), (2, 3), 21, 21, 3, {}),
    "volume": ((1, 4, 6, 7, 18), (2, 3, 3), 17, 1, 2, {"padding": 1}),
}


class DeformableTest(support.TestCase):
    @_variants(_DEFORMABLE_CASES)
    def test_values_and_gradients(self, case, lanes, dtype, channels_first):
        x, kernel, outputs, groups, offset_groups, options = case
        data_format = support.DATA_FORMATS[channels_first]
        arrays = _arrays(x, kernel, outputs, groups, dtype)
        dense = functools.partial(getattr(jk, f"conv{len(kernel)}d"), groups=groups, **options)
        shape = jax.eval_shape(dense, **arrays).shape
        field = (*shape[:-1], offset_groups * int(np.prod(kernel)))
        offset = support.random((*field[:-1], field[-1] * len(kernel)), seed=4, scale=3)
        offset.flat[::37] = np.resize(
            [-np.inf, np.inf, -3e38, 2.0**31, -1e9], offset.flat[::37].size
        )
        arrays |= {"offset": offset, "mask": support.random(field, seed=5)}
        for name in ("x", "offset", "mask"):
            arrays[name] = support.image_in(data_format, arrays[name])
        arrays["weight"] = support.weight_in(data_format, arrays["weight"])
        cotangent = support.image_in(data_format, support.random(shape, dtype, seed=3))
        options = options | {"groups": groups, "data_format": data_format}
        name = f"deform_conv{len(kernel)}d"

        convolve = functools.partial(getattr(jk, name), **options)
        with forms.native(lanes):
            ours = native_support.run_with_gradients(convolve, arrays, cotangent)
        self.assertLen(ours[2], 3)
        reference = functools.partial(getattr(jk.reference, name), **options)
        support.assert_close(ours[0], reference(**arrays))
        support.assert_gradients(ours[1], reference, arrays, cotangent)

    def test_agrees_with_torchvision(self):
        torch, ops = pytest.importorskip("torch"), pytest.importorskip("torchvision.ops")
        shapes = (3, 3), {"padding": 1}, (48, 40, 2, 4)
        arrays = deform_conv_suite.inputs(*shapes, size=(17, 19), data_format="channels_first")
        cotangent = support.random((2, 40, 17, 19), seed=3)
        options = {"padding": 1, "groups": 2, "data_format": "channels_first"}
        with forms.native(16):
            convolve = functools.partial(jk.deform_conv2d, **options)
            ours = native_support.run_with_gradients(convolve, arrays, cotangent)
        t = {name: torch.tensor(support.widen(a), requires_grad=True) for name, a in arrays.items()}
        y = ops.deform_conv2d(
            t["x"], t["offset"], t["weight"], t["bias"], padding=1, mask=t["mask"]
        )
        y.backward(torch.tensor(support.widen(cotangent)))
        native_support.assert_same(ours, (y.detach(), {name: a.grad for name, a in t.items()}))


if __name__ == "__main__":
    absltest.main()
