"""What docs/operators.md promises for odd input, for every operator."""

import functools

import forms
import jax
import numpy as np
import operator_calls
import support
from absl.testing import absltest, parameterized
from operator_calls import each_form

import jaxkernels as jk


def _strided(array):
    """The same values, in every other place of a reversed column-major buffer."""
    return np.asfortranarray(np.stack([array, 0 * array]).T[::-1])[::-1].T[0, ...]


class OddInputTest(operator_calls.TestCase):
    @each_form()
    def test_an_empty_batch(self, call, form):
        arrays = {n: a if n in call.unbatched else a[:0] for n, a in call.all_arrays.items()}
        with forms.use(form):
            y, gradients = jax.jit(call.train)(arrays, call.cotangent[:0])
        self.assertEqual(y.shape, (0, *call.expected.shape[1:]))
        for name, gradient in gradients.items():
            np.testing.assert_array_equal(gradient, np.zeros_like(arrays[name]), strict=True)

    @each_form()
    def test_non_finite_values_stay_in_their_image(self, call, form):
        train = jax.jit(call.train)
        batched = call.arrays.keys() - set(call.unbatched)

        def second_image(arrays):
            with forms.use(form):
                y, gradients = jax.device_get(train(arrays, call.cotangent))
            return {"y": y[1]} | {name: gradients[name][1] for name in batched}

        clean = second_image(jax.tree.map(_strided, call.all_arrays))
        support.assert_close(clean["y"], call.expected[1], what="from strided arrays")
        # The second box reads the first image.
        places = dict.fromkeys(batched, 0) | ({"x": 1} if call.name == "roi_align" else {})
        for name, image in places.items():
            for value in (np.nan, np.inf, -np.inf, 3e38):
                spoiled = call.arrays[name].copy()
                spoiled[image] = value
                found = second_image(call.all_arrays | {name: spoiled})
                np.testing.assert_equal(found, clean, f"{value} in {name}")

    @each_form(only=["automatic", "cpu", "tiny_blocks", "native"])
    def test_debug_nans_is_quiet_on_finite_input(self, call, form):
        if call.name == "box_iou":
            self.skipTest("The overlap of two empty boxes is 0 / 0, as in torchvision.")
        # Without a jit around it, what the backward pass keeps is checked too.
        with forms.use(form), jax.debug_nans(True):
            call.train(jax.tree.map(np.zeros_like, call.all_arrays), call.cotangent)
            y, _ = call.train(call.all_arrays, call.cotangent)
        support.assert_close(y, call.expected)

    @each_form(only=["automatic", "cpu", "native"])
    def test_numpy_arrays_with_jit_disabled(self, call, form):
        with forms.use(form), jax.disable_jit():
            support.assert_close(call(call.all_arrays), call.expected)

    def test_debug_nans_reports_a_nan_in_a_numpy_array(self):
        with jax.debug_nans(True), self.assertRaises(FloatingPointError):
            jk.max_pool(np.full((1, 4, 4, 1), np.nan, np.float32), (2, 2), stride=2)

    @each_form()
    def test_64_bit_mode_does_not_widen_float32(self, call, form):
        self.enable("float64")
        with forms.use(form):
            results = jax.eval_shape(call.train, call.all_arrays, call.cotangent)
        self.assertEqual({leaf.dtype.name for leaf in jax.tree.leaves(results)}, {"float32"})


_p = functools.partial
_HUGE = (1, 2**15, 2**15, 2)
_LONG = (1, 1, 2**24 + 1, 1)
_WEIGHT = (1, 1, 2, 2)


class SizeLimitTest(support.TestCase):
    @parameterized.named_parameters(
        ("conv", jk.conv2d, [_HUGE, _WEIGHT], "x has.*31"),
        ("padded", _p(jk.conv2d, padding=2**15), [(1, 2, 2, 2), _WEIGHT], "padding.*31"),
        ("spread", _p(jk.conv_transpose2d, stride=2**15), [(1, 3, 3, 2), _WEIGHT], "31"),
        ("deformable", jk.deform_conv2d, [_HUGE, _HUGE, _WEIGHT], "x has.*31"),
        ("pool", _p(jk.max_pool, window=(2, 2), stride=2), [_HUGE], "x has.*31"),
        ("global_pool", _p(jk.global_avg_pool, rank=2), [_HUGE], "x has.*31"),
        ("adaptive", _p(jk.adaptive_avg_pool, size=(2**16, 2**16)), [(1, 2, 2, 1)], "size.*31"),
        (
            "resized",
            _p(jk.interpolate, scale=(2**15,) * 2, method="linear"),
            [(1, 2, 2, 1)],
            "scale.*31",
        ),
        ("table", _p(jk.interpolate, size=(2**26,), method="cubic"), [(1, 2, 1)], "size.*26"),
        ("grid", jk.grid_sample, [_LONG, (1, 1, 1, 2)], "x has.*24"),
        ("affine", _p(jk.affine_grid, size=(2**15, 2**15)), [(1, 2, 3)], "31"),
        ("stride", _p(jk.avg_pool, window=(1,), stride=2**32 + 1), [(1, 4, 1)], "stride.*31"),
    )
    def test_a_call_past_a_limit_is_refused(self, function, shapes, pattern):
        structs = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
        with self.assertRaisesRegex(ValueError, pattern):
            jax.eval_shape(function, *structs)

    def test_the_limit_is_for_one_image(self):
        batch = jax.ShapeDtypeStruct((2**12, 2**10, 2**10, 2), np.float32)
        y = jax.eval_shape(_p(jk.max_pool, window=(2, 2), stride=2), batch)
        self.assertEqual(y.shape, (2**12, 2**9, 2**9, 2))


if __name__ == "__main__":
    absltest.main()
