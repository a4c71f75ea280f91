"""Pooling from a feature pyramid, against torchvision and the reference."""

import functools

import detection_cases as cases
import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.multiscale_roi_align, jk.reference.multiscale_roi_align)


class MultiscaleRoiAlignTest(support.TestCase):
    @parameterized.product(ratio=cases.PYRAMID_RATIOS, form=("portable", "automatic"))
    def test_matches_torchvision(self, ratio, form):
        options = {
            "spatial_scales": cases.PYRAMID_SCALES,
            "sampling_ratio": ratio,
            "aligned": False,
        }
        with forms.use(form):
            for function in _BOTH:
                y = function(*cases.pyramid_inputs(), (3, 2), **options)
                support.assert_close(y, cases.golden(f"pyramid_{ratio}"), "float32")

    def test_given_levels_padding_and_gradients_channels_first(self):
        # Neither level holds the other, so a box that read past its own would be seen.
        arrays = {"x": support.random((2, 3, 9, 5)), "coarse": support.random((2, 3, 4, 7))}
        arrays["boxes"] = 2 * support.random((8, 4)) + np.float32([1, 1, 12, 10])
        images, levels = np.int32([0, 1, 1, 0, -1, 1, 0, 1]), np.int8([0, 1, 0, 1, 0, -1, 1, 1])

        def pool(function, x, coarse, boxes):
            options = {
                "spatial_scales": (1, 0.6),
                "levels": levels,
                "data_format": "channels_first",
            }
            return function([x, coarse], boxes, images, (2, 3), **options)

        ours, reference = (functools.partial(pool, function) for function in _BOTH)
        self.assert_matches(ours, reference, arrays)
        np.testing.assert_array_equal(reference(**arrays)[4:6], 0)

    def test_a_traced_level_out_of_range_gives_nan_and_other_levels_stay_unread(self):
        features = [np.full((1, 4, 4, 1), value, np.float32) for value in (np.nan, 3)]
        boxes, images = np.float32([[0, 0, 4, 4]] * 4), np.zeros(4, np.int32)
        pool = functools.partial(jk.multiscale_roi_align, spatial_scales=(1, 1), sampling_ratio=1)
        y = jax.jit(lambda levels: pool(features, boxes, images, (1, 1), levels=levels))
        np.testing.assert_array_equal(y(np.int32([1, -1, 2, -7])).ravel(), [3, 0, np.nan, np.nan])

    @parameterized.parameters(
        (TypeError, "features must be a sequence", {"features": np.ones((2, 1, 4, 4, 3))}),
        (ValueError, "number of channels", {"features": [np.ones((1, 4, 4, c)) for c in (3, 2)]}),
        (TypeError, "types", {"features": [np.ones((1, 4, 4, 3), t) for t in ("f4", "f2")]}),
        (ValueError, "each of the 2 features", {"spatial_scales": 0.25}),
        (ValueError, "finest level to the coarsest", {"spatial_scales": (4, 8)}),
        (ValueError, "levels holds 2", {"levels": np.int32([2])}),
    )
    def test_refusals(self, error, pattern, change):
        arguments = {
            "features": [np.ones((1, 4, 4, 3))] * 2,
            "boxes": np.ones((1, 4)),
            "batch_indices": np.int32([0]),
            "size": (2, 2),
            "spatial_scales": (1 / 4, 1 / 8),
        }
        self.assert_refused(error, pattern, _BOTH, **arguments | change)


if __name__ == "__main__":
    absltest.main()
