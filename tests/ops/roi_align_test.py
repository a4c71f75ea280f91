"""`roi_align` against its reference and against stored outputs of torchvision."""

import dataclasses
import functools
import json
import pathlib

import forms
import jax
import jax.numpy as jnp
import numpy as np
import sampling_support
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels._src.ops.roi_align import api, reference, spec

_BOTH = (jk.roi_align, jk.reference.roi_align)
# Small, overhanging, inverted, tiny and large. No sample lies on a kink.
_BOXES = [
    [0.83, 1.29, 4.41, 3.77],
    [-2.71, -1.93, 9.37, 7.19],
    [5.13, 4.61, 1.79, 0.47],
    [2.23, 2.67, 2.61, 2.91],
    [-20.3, 1.11, 31.9, 40.7],
]
_FIXED = {"batch_indices": np.int32([1, 0, 1, 1, 0]), "size": (2, 3)}


def _inputs(dtypes=("float32", "float32"), data_format="channels_last"):
    x = support.image_in(data_format, support.random((2, 6, 7, 3), dtypes[0]))
    return {"x": x, "boxes": np.array(_BOXES, jnp.dtype(dtypes[1]))}


def _golden_cases():
    with np.load(pathlib.Path(__file__).parents[1] / "golden/roi_align/cases.npz") as file:
        for case in sorted({key.partition("/")[0] for key in file if "/" in key}):
            parts = ("options", "input.x", "cotangent", "output", "gradient.x")
            yield f"_{case}", *(file[f"{case}/{part}"] for part in parts)


def _max_of_corners(run, x, boxes, ratio):
    parsed = spec.parse(x, boxes, *_FIXED.values(), 1.0, ratio, True, "max", "channels_last")
    return run(dataclasses.replace(parsed, max_of_corners=True), x, boxes, _FIXED["batch_indices"])


class RoiAlignTest(sampling_support.TestCase):
    @support.sampled(
        8,
        sampling_ratio=[None, 2, None, 3],
        reduction=["avg", "max"],
        aligned=[True, False],
        spatial_scale=[1.0, 0.7],
        dtypes=sampling_support.TYPES,
        data_format=support.DATA_FORMATS,
        form=forms.BLOCKED,
    )
    def test_values_and_gradients(self, dtypes, form, **options):
        self.enable(*dtypes)
        self.check(_BOTH, _inputs(dtypes, options["data_format"]), form, **_FIXED, **options)

    @parameterized.named_parameters(_golden_cases())
    def test_torchvision(self, options, x, cotangent, output, gradient):
        options = json.loads(options.item()) | {"data_format": "channels_first"}
        options |= {name: np.array(options[name]) for name in ("boxes", "batch_indices")}
        support.assert_close(jk.reference.roi_align(x, **options), output, "float64")
        align = functools.partial(jk.roi_align, **options)
        y, gradients = support.value_and_gradients(align, {"x": x}, cotangent)
        support.assert_close(y, output)
        support.assert_close(gradients["x"], gradient)

    def test_a_whole_bin_takes_no_extra_sample(self):
        x, boxes = support.random((1, 9, 99, 1)), np.float32([[0, 0, 7 * n, 7] for n in range(14)])
        y, expected = (f(x, boxes, np.zeros(14, np.uint8), (7, 7)) for f in _BOTH)
        support.assert_close(y, expected)

    def test_a_box_far_larger_than_the_image_takes_few_steps(self):
        # Of its 2**40 samples, one at each whole position, 8 x 9 are within a pixel of the image.
        box = np.float32([[-(2**19), -(2**19), 2**19, 2**19]])
        y = jk.roi_align(np.ones((1, 6, 7, 1), np.float32), box, np.int32([0]), (1, 1))
        support.assert_close(y.ravel(), [8 * 9 / 2.0**40])

    @parameterized.parameters((None, "avg"), (2, "max"))
    def test_far_boxes_give_zeros_and_nan_boxes_and_stray_indices_nan(self, ratio, reduction):
        count = len(sampling_support.WILD)
        boxes = np.tile(np.float32(_BOXES[0]), (count + 3, 1))
        boxes[np.arange(count), np.arange(count) % 4] = sampling_support.WILD

        @jax.jit
        def run(x, boxes, indices):
            options = {"sampling_ratio": ratio, "reduction": reduction}
            y, pull = jax.vjp(lambda *a: jk.roi_align(*a, indices, (2, 2), **options), x, boxes)
            return y, pull(jnp.ones_like(y))

        x = np.full((2, 6, 7, 1), np.nan, np.float32)
        y, gradients = run(x, boxes, np.int32([0] * count + [-1, 2, 2**31 - 1]))
        expected = np.reshape([np.nan, *[0] * count, np.nan, np.nan], (-1, 1, 1, 1))
        np.testing.assert_array_equal(y, np.broadcast_to(expected, y.shape))
        for gradient in gradients:
            np.testing.assert_array_equal(gradient, 0)

    def test_a_maximum_propagates_nan_and_picks_the_first_of_equals(self):
        x = np.float32([[5, 5, 5], [1, np.nan, 2]]).reshape(2, 1, 3, 1)
        options = {"boxes": np.float32([[0, 0, 3, 1]] * 2), "batch_indices": np.arange(2)}
        align = functools.partial(jk.roi_align, **options, size=(1, 1), reduction="max")
        y, gradients = support.value_and_gradients(align, {"x": x}, np.ones((2, 1, 1, 1), "f"))
        support.assert_close(y.ravel(), [5, np.nan])
        support.assert_close(gradients["x"][0].ravel(), [1, 0, 0])

    @parameterized.parameters(None, 2)
    def test_the_maximum_of_corners(self, ratio):
        both = [functools.partial(_max_of_corners, run) for run in (api.run, reference.run)]
        self.check(both, _inputs(), ratio=ratio)

    @parameterized.parameters(0, 2)
    def test_no_boxes(self, batch):
        arrays = {"x": support.random((batch, 6, 7, 3)), "boxes": np.zeros((0, 4), np.float32)}
        self.check(_BOTH, arrays, batch_indices=np.int32([]), size=(2, 3))

    def test_second_derivatives_of_an_adaptive_maximum(self):
        both = [functools.partial(f, **_FIXED, reduction="max") for f in _BOTH]
        with forms.portable():
            self.assert_second_derivatives(*both, _inputs())

    def test_a_known_batch_index_of_minus_one_gives_zeros(self):
        expected = jk.reference.roi_align(**_inputs(), **_FIXED)
        expected[[0, 3]] = 0
        for align in _BOTH:
            y = align(**_inputs(), batch_indices=np.int32([-1, 0, 1, -1, 0]), size=(2, 3))
            support.assert_close(y, expected, "float32")

    def test_export_with_any_number_of_images_and_boxes(self):
        images, boxes = jax.export.symbolic_shape("images, boxes")
        shapes = ((images, 6, 7, 3), "float32"), ((boxes, 4), "float32"), ((boxes,), "int32")
        align = jax.jit(functools.partial(jk.roi_align, size=(2, 3)))
        exported = jax.export.export(align)(*(jax.ShapeDtypeStruct(*s) for s in shapes))
        y = exported.call(*_inputs().values(), _FIXED["batch_indices"])
        support.assert_close(y, jk.reference.roi_align(**_inputs(), **_FIXED))

    def test_memory_with_a_thousand_adaptive_boxes(self):
        shapes = ((2, 100, 168, 256), "float32"), ((1000, 4), "float32"), ((1000,), "int32")
        align = functools.partial(jk.roi_align, size=(7, 7))
        self.assert_bounded_memory(align, *(jax.ShapeDtypeStruct(*s) for s in shapes))

    def test_refusals(self):
        for error, pattern, name, value in (
            (ValueError, r"boxes has shape \(5, 5\).*batch_indices", "boxes", np.zeros((5, 5))),
            (TypeError, "boxes has type int32", "boxes", np.zeros((5, 4), np.int32)),
            (TypeError, "batch_indices has type float64", "batch_indices", np.zeros(5)),
            (TypeError, "batch_indices must be a JAX or NumPy", "batch_indices", [0] * 5),
            (ValueError, r"batch_indices has shape \(2,\)", "batch_indices", np.arange(2)),
            (ValueError, r"batch_indices holds 2.*\[0, 2\)", "batch_indices", jnp.arange(5)),
            (ValueError, "batch_indices holds -2", "batch_indices", np.full(5, -2)),
            (TypeError, r"write size=\(7, 7\)", "size", 7),
            (ValueError, "size=.*2 entries", "size", (7, 7, 7)),
            (ValueError, "sampling_ratio must be.*None to adapt.*-1", "sampling_ratio", -1),
            (ValueError, "spatial_scale must be positive", "spatial_scale", 0),
            (ValueError, "reduction must be one of", "reduction", "sum"),
            (ValueError, "x has shape.*2 spatial axes", "x", np.zeros((6, 7, 3))),
        ):
            self.assert_refused(error, pattern, _BOTH, **_inputs() | _FIXED | {name: value})


if __name__ == "__main__":
    absltest.main()
