"""Holds the manual's preprocessing table and its recipes to what other libraries gave."""

import pathlib
import re

import detection_cases as cases
import jax
import numpy as np
import preprocessing_table as table
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk


def _recipe(page, name):
    """The function as the page defines it. docs_test.py runs the lines around it."""
    text = (pathlib.Path(__file__).parents[2] / "docs" / page).read_text(encoding="utf-8")
    names = {"jax": jax, "jnp": jax.numpy, "jk": jk}
    exec(re.search(rf"^def {name}\(.*?\n\n", text, re.DOTALL | re.MULTILINE)[0], names)
    return names[name]


class PreprocessingTest(parameterized.TestCase):
    @parameterized.parameters(table.rows())
    def test_a_call_is_as_close_as_the_table_says(self, theirs, ours, difference):
        with np.load(table.GOLDEN) as golden:
            found = table.largest_difference(table.evaluate(ours, *table.SMALL), golden[theirs])
        self.assertLessEqual(found, difference)

    def test_random_crops_lie_inside_and_have_the_area_and_ratio_asked_for(self):
        # Each pixel holds its own centre, so a crop shows where it came from.
        centres = np.broadcast_to(np.indices((60, 80)).transpose(1, 2, 0) + 0.5, (50, 60, 80, 2))
        crop = jax.jit(_recipe("preprocessing.md", "random_resized_crop"), static_argnums=2)
        y = np.asarray(crop(jax.random.key(0), centres, (2, 2), area=(0.1, 0.5)))
        sides, middle = 2 * (y[:, 1, 1] - y[:, 0, 0]), y.mean(axis=(1, 2))
        self.assertLess((abs(middle - (30, 40)) + sides / 2 - (30, 40)).max(), 0.05)
        extremes = [(x.min(), x.max()) for x in (sides.prod(1) / 4800, sides[:, 1] / sides[:, 0])]
        np.testing.assert_allclose(extremes, [(0.1, 0.5), (3 / 4, 4 / 3)], atol=0.04)

    def test_rotation_is_torchvisions(self):
        x = cases.picture(cases.ROTATED_SHAPE)
        rotate = jax.jit(_recipe("preprocessing.md", "rotate"))
        image, labels = rotate(x, x[..., 0], np.radians([cases.ROTATION]))
        np.testing.assert_array_equal(labels, cases.golden("rotated_labels"))
        # torchvision blends the edge with its fill twice, so only the middle compares.
        middle = np.s_[:, 4:-4, 6:-6]
        np.testing.assert_allclose(image[middle], cases.golden("rotated")[middle], atol=0.501)


class SamplingTest(absltest.TestCase):
    def test_dcnv3_is_a_depthwise_deformable_convolution_with_weights_of_one(self):
        x, offset, mask = (support.random((2, 4, 5, channels)) for channels in (6, 36, 18))
        y = jax.jit(_recipe("sampling.md", "dcnv3"), static_argnums=3)(x, offset, mask, 2, 2.0)
        # There, taps run along rows, and y is first. A scale of 2 dilates them.
        offset = 2 * offset.reshape(2, 4, 5, 2, 3, 3, 2).swapaxes(4, 5)[..., ::-1]
        mask = mask.reshape(2, 4, 5, 2, 3, 3).swapaxes(4, 5).reshape(mask.shape)
        options = {"mask": mask, "padding": 2, "dilation": 2, "groups": 6}
        arrays = x, offset.reshape(2, 4, 5, 36), np.ones((3, 3, 1, 6))
        support.assert_close(y, jk.reference.deform_conv2d(*arrays, **options))

    def test_rafts_lookup_is_torchvisions(self):
        pyramid, look_up = (_recipe("sampling.md", n) for n in ("correlation_pyramid", "look_up"))
        found = jax.jit(lambda a, b, matches: look_up(pyramid(a, b, 2), matches, 1))
        support.assert_close(found(*cases.RAFT_INPUTS), cases.golden("raft"))


if __name__ == "__main__":
    absltest.main()
