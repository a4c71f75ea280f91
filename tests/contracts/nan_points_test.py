"""A NaN position shows in the outputs that use it, and in no other, in every form."""

import functools

import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_FORMS = ("portable", "tiny_blocks", *forms.NATIVE, "interpret_gpu")
_BOXES = np.float32([[0.8, 1.3, 4.4, 3.7], [2.2, 0.6, 6.1, 5.2]] * 3)


class NanPointsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()

    def in_form(self, name, form, **options):
        if form == "interpret_gpu":
            return functools.partial(getattr(jk, name), **options, implementation=form)
        self.enter_context(forms.use(form))
        return functools.partial(getattr(jk, name), **options)

    def check(self, name, form, arrays, field, places, outputs, **options):
        """With NaN at `places` of `field`, all is as with a far point, but for NaN at `outputs`."""
        function = self.in_form(name, form, **options)
        cotangent = support.random(jax.eval_shape(function, **arrays).shape, seed=1)
        run = jax.jit(lambda arrays: support.value_and_gradients(function, arrays, cotangent))
        for place in places:
            arrays[field][place] = np.inf
        expected, expected_gradients = jax.tree.map(np.array, run(arrays))
        self.assertTrue(np.isfinite(support.widen(expected)).all())
        for place, output in zip(places, outputs, strict=True):
            arrays[field][place] = expected[output] = np.nan
        y, gradients = run(arrays)
        np.testing.assert_array_equal(support.widen(y), support.widen(expected))
        support.assert_close(y, getattr(jk.reference, name)(**arrays, **options))
        for key in gradients.keys() - {"weight"}:
            jax.tree.map(support.assert_close, gradients[key], expected_gradients[key])

    @support.sampled(
        9,
        form=_FORMS,
        method=["nearest", "linear", "cubic"],
        boundary=["zeros", "reflection"],
        align_corners=[False, True],
        shape=[(5, 6, 1), (1, 6, 20)],
    )
    def test_grid_sample(self, form, shape, **options):
        arrays = {"x": support.random((2, *shape)), "grid": support.random((2, 3, 7, 2), scale=0.5)}
        # No coordinate is far along an axis of one pixel with aligned corners.
        arrays["grid"][1, 2, 6, 0] = np.inf
        places, outputs = [(0, 1, 2, 0), (1, 2, 6, 1)], [(0, 1, 2), (1, 2, 6)]
        self.check("grid_sample", form, arrays, "grid", places, outputs, **options)

    @parameterized.parameters(*_FORMS)
    def test_deformable_attention(self, form):
        arrays = {
            "value": support.random((2, 14, 2, 3)),
            "locations": 0.5 + support.random((2, 5, 2, 2, 2, 2), scale=0.2),
            "weights": support.random((2, 5, 2, 2, 2)),
        }
        places = [(0, 1, 0, 1, 1, 0), (1, 4, 1, 0, 0, 1)]
        outputs = [np.s_[0, 1, :3], np.s_[1, 4, 3:]]
        options = {"spatial_shapes": ((3, 4), (1, 2))}
        self.check("deformable_attention", form, arrays, "locations", places, outputs, **options)

    @parameterized.parameters(
        ("portable", 3, 2),
        ("native", 3, 2),
        ("native16", 2, 2),
        ("native4", 2, 8),
        ("native", 2, 8),
    )
    def test_deformable_convolution(self, form, rank, groups):
        taps = groups * 2**rank
        arrays = {
            "x": support.random((1, *[4] * rank, 8)),
            "offset": support.random((1, *[3] * rank, rank * taps)),
            "weight": support.random((*[2] * rank, 8 // groups, 8)),
            "mask": support.random((1, *[3] * rank, taps)),
        }
        pixel = (0, *[1] * rank)
        places, outputs = [(*pixel, rank - 1)], [(*pixel, slice(8 // groups))]
        self.check(f"deform_conv{rank}d", form, arrays, "offset", places, outputs, groups=groups)

    @support.sampled(6, form=_FORMS, sampling_ratio=[None, 2], dtype=["float32", "bfloat16"])
    def test_roi_align(self, form, dtype, **options):
        arrays = {"x": support.random((2, 6, 7, 19), dtype), "boxes": _BOXES.copy()}
        options |= {"batch_indices": np.int32([0, 1, 1, 0, -1, 1]), "size": (2, 3)}
        # A padding box may hold anything.
        arrays["boxes"][4] = np.nan
        self.check("roi_align", form, arrays, "boxes", [(1, 0), (3, 3)], [1, 3], **options)

    @parameterized.parameters("portable", "native", "interpret_gpu")
    def test_a_pyramid(self, form):
        features = [support.random((1, side, side, 3)) for side in (6, 3)]
        options = {"batch_indices": np.zeros(6, np.int32), "size": (2, 2)}
        options["spatial_scales"] = 1, 0.5
        arrays = {"features": features, "boxes": _BOXES.copy()}
        self.check("multiscale_roi_align", form, arrays, "boxes", [(2, 1)], [2], **options)

    @parameterized.product(form=("portable", "native", "interpret_gpu"), dtype=("int8", "uint32"))
    def test_a_traced_batch_index_out_of_range(self, form, dtype):
        align = self.in_form("roi_align", form, size=(1, 1), data_format="channels_first")
        y = jax.jit(align)(
            np.ones((2, 3, 6, 7)), _BOXES[:4], np.array([1, 2, -2, -1]).astype(dtype)
        )
        expected = [1, np.nan, np.nan, 0 if dtype == "int8" else np.nan]
        support.assert_close(y[..., 0, 0], np.tile(expected, (3, 1)).T)

    def test_a_traced_nan_index_in_torchvisions_boxes(self):
        boxes = np.column_stack([[0, np.nan, -1, 1], _BOXES[:4]])
        y = jax.jit(lambda boxes: jk.compat.torch.roi_align(jnp.ones((1, 1, 6, 7)), boxes, 1))(
            boxes
        )
        support.assert_close(y.ravel(), [1, np.nan, 0, np.nan])

    @support.sampled(6, form=_FORMS, channels=[1, 20], boundary=["zeros", "border", "reflection"])
    def test_nearest_has_no_gradient_by_its_grid_even_at_nan(self, form, channels, boundary):
        sample = self.in_form("grid_sample", form, method="nearest", boundary=boundary)
        x = np.resize(np.float32([np.nan, np.inf, 1]), (1, 4, 5, channels))
        arrays = {"x": x, "grid": support.random((1, 5, 7, 2), scale=0.5)}
        cotangent = np.resize(np.float32([1, np.nan]), (1, 5, 7, channels))
        _, gradients = support.value_and_gradients(sample, arrays, cotangent)
        np.testing.assert_array_equal(gradients["grid"], 0)


if __name__ == "__main__":
    absltest.main()
