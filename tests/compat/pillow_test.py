"""`pillow.resize` against Pillow itself, on what `np.asarray` gives for each mode."""

import forms
import jax
import numpy as np
import pytest
import support
from absl.testing import absltest, parameterized

from jaxkernels.compat import pillow

Image = pytest.importorskip("PIL.Image", minversion="13")

_SHAPE = (18, 24)
_PIXELS = {
    "1": support.random(_SHAPE) > 0,
    "L": support.random(_SHAPE, "uint8"),
    "RGB": support.random((*_SHAPE, 3), "uint8"),
    "RGBA": support.random((*_SHAPE, 4), "uint8"),
    "I;16": support.random(_SHAPE, "uint16"),
    # Halved, since Pillow lets an overshoot overflow.
    "I": support.random(_SHAPE, "int32") // 2,
    "F": support.random(_SHAPE),
}


class PillowTest(support.TestCase):
    def check(self, mode, *options):
        image = Image.fromarray(_PIXELS[mode])
        y, expected = pillow.resize(np.asarray(image), *options), np.asarray(image.resize(*options))
        self.assertEqual(y.dtype, expected.dtype)
        support.assert_close(y, expected)

    @support.sampled(
        24,
        mode=list(_PIXELS),
        resample=range(8),
        size=[(8, 3), (31, 5), (24, 40)],
        box=[None, (2, 3, 20, 17), (0.3, 1.7, 23.1, 9.25)],
        form=["portable", "automatic"],
    )
    def test_modes_filters_and_boxes(self, mode, size, resample, box, form):
        with forms.use(form):
            self.check(mode, size, resample, box)

    @parameterized.parameters("L", "RGBA")
    def test_a_box_on_the_kernel(self, mode):
        with forms.native():
            for resample in (Image.NEAREST, Image.BICUBIC):
                self.check(mode, (9, 21), resample, (10.5, 2, 24, 11.3))

    @parameterized.product(mode=("I;16", "I"), resample=(Image.BOX, Image.BILINEAR))
    def test_sums_that_end_on_a_half(self, mode, resample):
        self.check(mode, (4, 3), resample)

    @parameterized.parameters("L", "I;16", "I")
    def test_centres_between_two_pixels(self, mode):
        for size in ((21, 21), (45, 33), (63, 39)):
            self.check(mode, size, Image.NEAREST)

    @parameterized.product(mode=("RGBA", "I;16", "F"), size=((10, 8), (10, 5)))
    def test_a_box_of_the_results_size_is_only_cropped(self, mode, size):
        self.check(mode, size, Image.Resampling.MKS2013, (3, 2, 13, 10))

    def test_big_endian_pixels(self):
        x = _PIXELS["I;16"]
        np.testing.assert_array_equal(*(pillow.resize(a, (7, 5)) for a in (x.astype(">u2"), x)))

    def test_int16_is_clipped_only_at_the_end(self):
        x = support.random(_SHAPE, "int16")
        expected = np.asarray(Image.fromarray(x).resize((31, 40))).clip(-(2**15), 2**15 - 1)
        np.testing.assert_array_equal(pillow.resize(x, (31, 40)), np.int16(expected), strict=True)

    def test_wide_integers_under_vmap(self):
        images = np.stack([_PIXELS["I"], -_PIXELS["I"]])
        y = jax.jit(jax.vmap(lambda image: pillow.resize(image, (7, 5))))(images)
        np.testing.assert_array_equal(y, [Image.fromarray(x).resize((7, 5)) for x in images])


if __name__ == "__main__":
    absltest.main()
