"""Suppression in every form, against torchvision and the reference, and under transformations."""

import functools

import detection_cases as cases
import forms
import jax
import jax.numpy as jnp
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk

_BOTH = (jk.nms, jk.reference.nms)
_FORMS = ("portable", "native")
_assert_equal = functools.partial(np.testing.assert_array_equal, strict=True)


def _suppress(boxes, scores, classes=None, library=jk, **options):
    options = {"iou_threshold": 0.5, "max_outputs": 8} | options
    return library.nms(boxes, scores, classes=classes, **options)


class TorchvisionTest(support.TestCase):
    def check(self, library, by_class, count):
        boxes, scores, classes = cases.nms_inputs()
        golden = cases.golden("nms_by_class" if by_class else "nms").astype(np.int32)
        for threshold, expected in zip(cases.NMS_THRESHOLDS, golden, strict=True):
            options = {"iou_threshold": threshold, "max_outputs": count}
            found = _suppress(boxes, scores, classes if by_class else None, library, **options)
            _assert_equal(found, expected[:, :count], f"at a threshold of {threshold}")

    @parameterized.parameters(
        ("portable", False, cases.NMS_BOXES),
        ("portable", True, 300),
        ("native", False, 300),
        ("native16", True, cases.NMS_BOXES),
        ("native4", True, 7),
    )
    def test_kernel(self, form, by_class, count):
        with forms.use(form):
            self.check(jk, by_class, count)

    @parameterized.parameters(False, True)
    def test_reference(self, by_class):
        self.check(jk.reference, by_class, cases.NMS_BOXES)


class CornersTest(support.TestCase):
    @parameterized.parameters(*_FORMS)
    def test_odd_scores_and_boxes(self, form):
        scores = np.float32([0.0, -np.inf, np.nan, -0.0, 0.0, np.inf, 9, -1, 1e-30])
        boxes = np.float32([0, 0, 1, 1]) + 2 * np.arange(9, dtype=np.float32)[:, None]
        boxes[6, 3], boxes[7, 2] = np.nan, np.inf
        with forms.use(form):
            for library in (jk, jk.reference):
                found = _suppress(boxes, scores, None, library, max_outputs=11)
                self.assertEqual(found.tolist(), [5, 8, 0, 3, 4, 7, 1, -1, -1, -1, -1])
                found = _suppress(boxes, scores, None, library, score_threshold=0)
                self.assertEqual(found.tolist(), [5, 8, *[-1] * 6])

    @parameterized.parameters(*_FORMS)
    def test_a_chain_across_tiles_keeps_every_other_box(self, form):
        steps = np.arange(601, dtype=np.float32)
        boxes = np.float32([0, 0, 4, 1]) + np.float32([1, 0, 1, 0]) * steps[:, None]
        with forms.use(form):
            found = _suppress(boxes, -steps, max_outputs=302)
        self.assertEqual(found.tolist(), [*range(0, 601, 2), -1])

    @parameterized.parameters(((0,), 3), ((0, 5), 3), ((2, 0), 3), ((5,), 0))
    def test_nothing_to_choose(self, shape, count):
        found = _suppress(np.ones((*shape, 4)), np.ones(shape), max_outputs=count)
        _assert_equal(found, np.full((*shape[:-1], count), -1, np.int32))

    @parameterized.parameters(
        ("bfloat16", "float16", "uint8"),
        ("float64", "float64", "int64"),
        ("int32", "float32", "uint32"),
    )
    def test_types(self, *dtypes):
        self.enable(*dtypes)
        inputs = [
            x[1:].astype(jnp.dtype(t)) for x, t in zip(cases.nms_inputs(40), dtypes, strict=True)
        ]
        options = {"max_outputs": 40, "score_threshold": -0.35}
        _assert_equal(_suppress(*inputs, **options), _suppress(*inputs, jk.reference, **options))

    @parameterized.parameters(*_FORMS)
    def test_memory_grows_linearly(self, form):
        def temporary_bytes(count):
            shapes = (jax.ShapeDtypeStruct(s, np.float32) for s in ((count, 4), (count,)))
            program = jax.jit(functools.partial(_suppress, max_outputs=count)).lower(*shapes)
            return program.compile().memory_analysis().temp_size_in_bytes

        with forms.use(form):
            self.assertLess(temporary_bytes(100_000), 100 * 100_000)

    @parameterized.parameters(
        (ValueError, "boxes has shape", {"boxes": np.ones((3, 5))}),
        (ValueError, "scores has shape", {"scores": np.ones(4)}),
        (TypeError, "classes has type", {"classes": np.ones(3)}),
        (ValueError, "iou_threshold must be from 0 to 1", {"iou_threshold": 50}),
        (ValueError, "max_outputs must be at least 0", {"max_outputs": -1}),
    )
    def test_refusals(self, error, pattern, change):
        arguments = {"boxes": np.ones((3, 4)), "scores": np.ones(3), "max_outputs": 2}
        self.assert_refused(error, pattern, _BOTH, **arguments | {"iou_threshold": 0.5} | change)


class TransformationsTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.compile_quickly()
        self.inputs = tuple(np.concatenate([x, x[:1]]) for x in cases.nms_inputs(30))
        self.expected = _suppress(*self.inputs, jk.reference)

    @parameterized.parameters(*_FORMS)
    def test_vmap_of_images_and_of_thresholds(self, form):
        thresholds = np.float32([0.5, 0.125])
        with forms.use(form):
            found = jax.vmap(
                lambda t: jax.vmap(functools.partial(_suppress, iou_threshold=t))(*self.inputs)
            )(thresholds)
        _assert_equal(found[0], self.expected)
        _assert_equal(found[1], _suppress(*self.inputs, jk.reference, iou_threshold=0.125))

    @parameterized.parameters(*_FORMS)
    def test_a_gradient_passes_through_what_is_chosen(self, form):
        boxes, scores, classes = (x[0] for x in self.inputs)

        def loss(boxes, scores):
            return scores[_suppress(boxes, scores, classes)].sum()

        with forms.use(form):
            d_boxes, d_scores = jax.grad(loss, (0, 1))(boxes, scores)
        self.assertCountEqual(np.flatnonzero(d_scores), self.expected[0])
        self.assertFalse(d_boxes.any())

    @parameterized.parameters(*_FORMS)
    def test_sharded_batch(self, form):
        mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
        by_device = jax.shard_map(_suppress, mesh=mesh, out_specs=jax.P("batch"))
        with forms.use(form), jax.set_mesh(mesh):
            inputs = jax.device_put(self.inputs, jax.P("batch"))
            for function in (_suppress, by_device):
                _assert_equal(jax.jit(function)(*inputs), self.expected)

    def test_export_with_a_symbolic_batch_and_count(self):
        shapes = jax.export.symbolic_args_specs(self.inputs, "batch, count, ...")
        exported = jax.export.export(jax.jit(_suppress), platforms=("cpu", "cuda", "tpu"))(*shapes)
        _assert_equal(exported.call(*self.inputs), self.expected)

    def test_only_a_cpu_gets_the_kernel(self):
        traced = jax.jit(_suppress).trace(*self.inputs)
        for platform in ("cpu", "cuda", "tpu"):
            program = traced.lower(lowering_platforms=(platform,)).as_text()
            self.assertEqual("jaxkernels_native" in program, platform == "cpu")


if __name__ == "__main__":
    absltest.main()
