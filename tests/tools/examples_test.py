"""Runs the models under docs/examples at a small size."""

import contextlib
import functools
import importlib.util
import io
import pathlib
import re
import tempfile

import detection_cases as cases
import extras
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

_EXTRA = ("flax", "huggingface_hub", "matplotlib", "optax", "PIL", "safetensors")
if all(map(importlib.util.find_spec, _EXTRA)):
    from huggingface_hub import errors
    from safetensors.numpy import save_file

    from docs.examples import deformable_resnet, mask_rcnn, mask_rcnn_weights, resnet, unet3d

_GOLDEN = pathlib.Path(__file__).parents[1] / "golden/models"


def printed(main, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(argv))
    return output.getvalue()


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


def downloaded(load):
    try:
        return load()
    except errors.LocalEntryNotFoundError as error:
        raise extras.unavailable(f"Hugging Face cannot be reached: {error}") from error


class ExampleTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        extras.require(*_EXTRA)


class ResNetTest(ExampleTest):
    def setUp(self):
        super().setUp()
        self.model = downloaded(resnet.pretrained)

    def test_preprocesses_as_timm_does(self):
        y = resnet.normalise(resnet.read_picture(None, 224))[0][cases.EVERY_NINTH_PIXEL]
        # One grey level would be 0.017.
        np.testing.assert_allclose(y, np.load(_GOLDEN / "resnet18.npz")["picture"], atol=1e-5)

    def test_logits_match_pytorch_before_and_after_the_swap(self):
        golden = np.load(_GOLDEN / "resnet18.npz")
        x = support.random(tuple(golden["shape"]))
        check = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-4)
        check(resnet.predict(self.model, x), golden["logits"])
        deformable_resnet.make_deformable(*self.model.layer4)
        check(resnet.predict(self.model, x), golden["logits"])

    def test_classifies_the_portrait(self):
        # A bow tie, a suit or a uniform.
        self.assertRegex(printed(resnet.main, "--size=96"), r"\AImageNet class (457|834|652):")

    def test_training_the_offsets_lowers_the_loss_and_draws(self):
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "sampling.png")
        flags = ("--size=64", "--steps=8", "--blocks=2", f"--output={path}")
        found = losses(printed(deformable_resnet.main, *flags))
        self.assertLess(found[-1], found[0] / 2)
        self.assertStartsWith(path.read_bytes(), b"\x89PNG")

    def test_drawn_points_follow_the_offsets(self):
        deformable_resnet.make_deformable(*self.model.layer4)
        # The third tap, which is the top right one, moves down by half a feature.
        self.model.layer4[0].conv1.offset_bias[4] = 0.5
        x = support.random((4, 3, 64, 64))
        usual, moved, mask = jax.device_get(deformable_resnet.sample_points(self.model, x))
        np.testing.assert_array_equal(usual[0, 2, :, 1, 0], [16, 16])
        np.testing.assert_array_equal(moved[0, 2, :, 1, 0], [24, 16])
        np.testing.assert_array_equal(mask, 1)


class MaskRCNNTest(ExampleTest):
    def test_finds_what_torchvision_does_with_a_checkpoint_from_a_path(self):
        weights, golden = downloaded(mask_rcnn_weights.seeded), np.load(_GOLDEN / "mask_rcnn.npz")
        model = mask_rcnn.MaskRCNN(weights, mask_rcnn.Settings(**cases.MASK_RCNN_SETTINGS))
        found = jax.device_get(mask_rcnn.detect(model, resnet.read_pixels(None)))
        found, count = (
            found._replace(masks=found.masks[cases.EVERY_NINTH_PIXEL]),
            len(golden["labels"]),
        )
        self.assertBetween(count, 10, len(found.labels) - 1)
        for name, y in found._asdict().items():
            np.testing.assert_allclose(y[:count], golden[name], rtol=0, atol=1e-3, err_msg=name)
            np.testing.assert_array_equal(y[count:], -1 if name == "labels" else 0, name)

        # This checkpoint differs from the seeded weights: it sees class 7 everywhere.
        weights["roi_heads.box_predictor.cls_score.bias"][7] = 100
        path = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "seven.safetensors")
        save_file(weights, path)
        flags = (f"--{name}={value}" for name, value in cases.MASK_RCNN_SETTINGS.items())
        text = printed(mask_rcnn.main, f"--checkpoint={path}", *flags)
        self.assertRegex(text, r"\A(class 7: 100.0% in .* pixels\n)+\Z")

    def test_refuses_the_checkpoint_of_a_deeper_backbone(self):
        third_block = {"backbone.body.layer1.2.conv1.weight": np.ones((64, 64, 3, 3))}
        weights = downloaded(mask_rcnn_weights.seeded) | third_block
        with self.assertRaisesRegex(ValueError, "another model.*layer1.2"):
            mask_rcnn.MaskRCNN(weights, mask_rcnn.Settings())


class UNetTest(ExampleTest):
    @parameterized.parameters(("float32", "trilinear"), ("bfloat16", "transposed"))
    def test_learns_from_the_input(self, dtype, upsampling):
        flags = (f"--dtype={dtype}", f"--upsampling={upsampling}", "--widths", "8", "16")
        found = losses(printed(unet3d.main, *flags, "--size=8", "--steps=100"))
        # Knowing only how many voxels are in a ball would give this loss.
        share = unet3d.volumes(np.random.default_rng(0), 300, 8)[1].mean()
        guessing = -share * np.log(share) - (1 - share) * np.log(1 - share)
        self.assertLess(np.mean(found[-10:]), guessing / 2)


if __name__ == "__main__":
    absltest.main()
