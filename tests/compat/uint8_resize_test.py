"""The resizes that return Pillow's and PyTorch's bytes, against stored checksums of theirs."""

import enum
import functools

import detection_cases as cases
import forms
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

import jaxkernels as jk
from jaxkernels.compat import pillow

_FORMS = ("native16", "portable", "native", "native4")
_SIZES, _FILTERS = range(len(cases.PILLOW_SIZES)), range(len(cases.PILLOW_FILTERS))


class PillowTest(support.TestCase):
    @parameterized.parameters(*_SIZES)
    def test_bytes_of_every_filter(self, case):
        shape, size = cases.PILLOW_SIZES[case]
        for number, name in enumerate(cases.PILLOW_FILTERS):
            form = _FORMS[(case + number) % len(_FORMS)]
            with forms.use(form):
                y = pillow.resize(cases.picture(shape), size, name)
            self.assertEqual(y.shape, (size[1], size[0], shape[2]))
            self.assertEqual(cases.checksum(y), cases.golden("pillow")[case, number], (name, form))

    @parameterized.parameters(
        ((2, 9, 31, 3), (19, 4)),
        ((2, 9, 5, 3), (43, 9)),
        ((1, 3, 20, 3), (20, 7)),
        ((1, 4, 1, 3), (1, 2)),
        ((2, 5, 13, 1), (11, 8)),
        ((1, 5, 13, 4), (18, 3)),
        ((1, 2, 7, 2), (10, 3)),
    )
    def test_nearest_picks_from_bytes_what_it_does_from_labels(self, shape, size):
        x = cases.picture(shape)
        with forms.native():
            y, labels = (pillow.resize(a, size, "nearest") for a in (x, x + np.int32(2**30)))
        np.testing.assert_array_equal(y, labels - 2**30)

    def test_floats_are_mode_f_and_have_a_gradient(self):
        image = cases.picture((9, 14)).astype(np.float32)[..., None]
        every = jax.jit(lambda x: [pillow.resize(x, (5, 12), n)[..., 0] for n in _FILTERS])
        support.assert_close(np.stack(every(image)), cases.golden("pillow_floats"))
        gradient = jax.grad(lambda x: pillow.resize(x, (5, 12)).sum())(image)
        np.testing.assert_allclose(gradient.sum(), 5 * 12, rtol=1e-5)

    def test_batch_axes_vmap_and_export(self):
        images = cases.picture((2, 3, 11, 20, 3))
        resize = functools.partial(pillow.resize, size=(9, 7))
        with forms.portable():
            expected = np.moveaxis(resize(np.moveaxis(images, -1, 0)[..., None])[..., 0], 0, -1)
        with forms.native():
            np.testing.assert_array_equal(resize(images), expected)
            np.testing.assert_array_equal(jax.vmap(resize, 1, 1)(images), expected)
            self.assertEqual(resize(images[:0]).shape, (0, 3, 7, 9, 3))
        shapes = jax.export.symbolic_args_specs([images[0]], "batch, ...")
        exported = jax.export.export(jax.jit(resize), platforms=("cpu", "cuda", "tpu"))(*shapes)
        np.testing.assert_array_equal(exported.call(images[0]), expected[0])

    def test_a_photograph_gets_the_kernel(self):
        program = jax.jit(lambda x: pillow.resize(x, (224, 224))).lower(
            cases.picture((375, 500, 3))
        )
        self.assertIn("jaxkernels_native", program.as_text())

    def test_every_grey_under_every_alpha(self):
        y = pillow.resize(*cases.ALPHA_PAIRS)
        self.assertEqual(cases.checksum(y), cases.golden("pillow_alpha"))

    def test_the_same_size_keeps_colours_under_no_alpha(self):
        image = cases.picture((4, 5, 4))
        np.testing.assert_array_equal(pillow.resize(image, (5, 4)), image)

    def test_spellings_share_a_trace(self):
        member = enum.IntEnum("Resampling", {"BILINEAR": 2}).BILINEAR
        spellings = [
            {"resample": value} for value in ("bilinear", "BILINEAR", 2, np.int8(2), member)
        ]
        resize = functools.partial(pillow.resize, cases.picture((4, 5, 3)), [3, 2])
        self.assert_traced_once(resize, *spellings)

    @parameterized.parameters(
        (ValueError, "image has shape", (4,), "uint8", (3, 2), "box"),
        (ValueError, "channels-first.*jk.interpolate", (3, 8, 5), "uint8", (3, 2), "box"),
        (ValueError, "channels-first.*jk.interpolate", (2, 3, 8, 9), "float32", (3, 2), "box"),
        (TypeError, "image has type complex64", (4, 5, 1), "complex64", (3, 2), "box"),
        (TypeError, "box must be", (4, 5), "uint8", (3, 2), "box", (0, 0, 2)),
        (ValueError, "within the image", (4, 5), "uint8", (3, 2), "box", (0, 0, 4, 5)),
        (ValueError, "not empty", (4, 5), "uint8", (3, 2), "box", (3, 0, 2, 4)),
        (ValueError, "size must be at least 1", (4, 5, 1), "uint8", (0, 2), "box"),
        (ValueError, "resample must be", (4, 5, 1), "uint8", (3, 2), 8),
        (ValueError, "resample must be", (4, 5, 1), "uint8", (3, 2), "cubic"),
    )
    def test_refusals(self, error, pattern, shape, dtype, *options):
        self.assert_refused(error, pattern, [pillow.resize], np.ones(shape, dtype), *options)


class TorchTest(support.TestCase):
    @parameterized.parameters(*range(len(cases.TORCH_SIZES)))
    def test_bytes_of_every_mode(self, case):
        shape, target = cases.TORCH_SIZES[case]
        for number, mode in enumerate(cases.TORCH_MODES):
            with forms.use(_FORMS[(case + number) % len(_FORMS)]):
                y = jk.compat.torch.interpolate(cases.picture(shape), **target, **mode)
            self.assertEqual(cases.checksum(y), cases.golden("torch")[case, number], mode)


if __name__ == "__main__":
    absltest.main()
