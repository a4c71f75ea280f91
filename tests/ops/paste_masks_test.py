"""Pasting masks, against PyTorch's sampler, torchvision and the reference."""

import functools

import detection_cases as cases
import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.paste_masks, jk.reference.paste_masks)


class PasteMasksTest(support.TestCase):
    @parameterized.parameters(*forms.PLAIN, *forms.NATIVE)
    def test_matches_pytorch_sampling_at_pixel_centres(self, form):
        with forms.use(form):
            for function in _BOTH:
                y = function(*cases.PASTE_INPUTS, cases.PASTE_SIZE)
                support.assert_close(y, cases.golden("paste"), "float32")

    def test_whole_boxes_around_a_bordered_mask_give_torchvision(self):
        masks, boxes = (x[cases.golden("upright")] for x in cases.PASTE_INPUTS)
        self.assertGreater(len(masks), 4)
        margin = (boxes[:, 2:] - boxes[:, :2]) / masks.shape[-1]
        whole = np.hstack([np.trunc(boxes[:, :2] - margin), np.trunc(boxes[:, 2:] + margin) + 1])
        y = jk.paste_masks(np.pad(masks, ((0, 0), (1, 1), (1, 1))), whole, cases.PASTE_SIZE)
        support.assert_close(y, cases.golden("paste_as_torchvision"))

    @parameterized.parameters(
        ("native16", (1, 1), (1, 1)),
        ("native", (2, 19), (7, 3)),
        ("native4", (5, 1), (9, 1)),
        # Large enough to be split into bands.
        ("native16", (28, 28), (203, 331)),
    )
    def test_kernel_at_awkward_sizes(self, form, cells, size):
        boxes = np.float32(
            [[-0.2, 0.1, 0.7, 1.3], [0.9, 0.6, 0.31, 0.2], [1.5, 0, 2, 1], [0, 0, 1, 1]]
        )
        arrays = support.random((4, *cells)), boxes * np.float32(size[::-1] * 2)
        with forms.use(form):
            support.assert_close(*(function(*arrays, size) for function in _BOTH))

    @parameterized.parameters("portable", "native")
    def test_odd_boxes_give_zeros_and_a_nan_stays_in_its_box(self, form):
        self.enter_context(forms.use(form))
        boxes = np.float32([[2, 2, 2, 5], [np.nan, 0, 4, 4], [0, 0, 4, np.inf], [2, 2, 4, 4]])
        masks = np.full((4, 2, 2), np.nan, np.float32)
        paste = functools.partial(jk.paste_masks, size=(8, 8))
        y, gradients = support.value_and_gradients(
            paste, {"masks": masks, "boxes": boxes}, np.ones((4, 8, 8))
        )
        support.assert_close(y, jk.reference.paste_masks(masks, boxes, (8, 8)))
        for zeros in (y[:3], y[3, 5:], y[3, :, 5:], gradients["masks"][:3], gradients["boxes"][:3]):
            np.testing.assert_array_equal(zeros, 0)

    @parameterized.parameters("portable", "native")
    def test_half_masks_and_integer_boxes(self, form):
        self.enter_context(forms.use(form))
        masks, boxes = (
            support.random((2, 3, 4), "bfloat16"),
            np.int32([[1, 0, 900, 2], [850, 1, 871, 3]]),
        )
        y = jk.paste_masks(masks, boxes, (3, 1000))
        self.assertEqual(y.dtype, jnp.bfloat16)
        support.assert_close(y, jk.reference.paste_masks(masks, boxes, (3, 1000)))

    @parameterized.parameters("cpu", "automatic")
    def test_temporaries_are_a_small_part_of_the_result(self, form):
        self.enter_context(forms.use(form))
        shapes = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((100, 28, 28), (100, 4)))
        program = jax.jit(functools.partial(jk.paste_masks, size=(800, 1216))).lower(*shapes)
        memory = program.compile().memory_analysis()
        self.assertLess(memory.temp_size_in_bytes, memory.output_size_in_bytes / 8)

    @parameterized.parameters(((2, 1, 3, 3), (2, 4), "boxes has shape"), ((3,), (4,), "masks has"))
    def test_refusals(self, masks, boxes, pattern):
        self.assert_refused(ValueError, pattern, _BOTH, np.ones(masks), np.ones(boxes), (4, 4))


if __name__ == "__main__":
    absltest.main()
