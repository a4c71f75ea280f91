"""The overlap of boxes, against torchvision and the reference."""

import detection_cases as cases
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.box_iou, jk.reference.box_iou)


class BoxIouTest(support.TestCase):
    @parameterized.parameters("iou", "giou")
    def test_matches_torchvision(self, kind):
        expected = cases.golden(kind)
        self.assertTrue(np.isnan(expected).any())
        for function in _BOTH:
            support.assert_close(function(*cases.IOU_BOXES, kind=kind), expected, "float32")

    def test_a_box_overlaps_itself_by_exactly_one(self):
        boxes = support.random((200, 4)) + np.float32([0, 0, 20, 20])
        np.testing.assert_array_equal(jk.box_iou(boxes, boxes).diagonal(), 1)

    @parameterized.parameters(
        ("float16", "float16", "float16"),
        ("int16", "int16", "float32"),
        ("bfloat16", "float32", "float32"),
    )
    def test_narrow_types_do_not_overflow_and_batches_broadcast(self, a_type, b_type, result_type):
        boxes = 50 * support.random((2, 3, 4)) + np.float32([0, 0, 900, 900])
        a, b = boxes.astype(jnp.dtype(a_type)), boxes[0, :2].astype(jnp.dtype(b_type))
        y = jk.box_iou(a, b)
        self.assertEqual(y.dtype, result_type)
        support.assert_close(y, jk.reference.box_iou(a, b))

    def test_masking_pairs_of_padding_leaves_a_finite_gradient(self):
        a, b = np.float32([[0, 0, 2, 2], [0, 0, 0, 0]]), np.float32([[1, 1, 3, 4], [0, 0, 0, 0]])
        gradient = jax.grad(lambda a, b: jk.box_iou(a, b, kind="giou")[0, 0])
        support.assert_close(gradient(a, b), [gradient(a[:1], b[:1])[0], np.zeros(4)])

    @parameterized.parameters(
        ((4,), (1, 4), "a has shape"),
        ((1, 4), (1, 5), "b has shape"),
        ((2, 1, 4), (3, 1, 4), "broadcast"),
    )
    def test_refusals(self, a, b, pattern):
        self.assert_refused(ValueError, pattern, _BOTH, np.ones(a), np.ones(b))


if __name__ == "__main__":
    absltest.main()
