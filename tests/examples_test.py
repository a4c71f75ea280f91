"""Runs the models under docs/examples at a small size."""

import contextlib
import functools
import importlib.util
import io
import os
import pathlib
import re
import tempfile
import unittest

import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

_EXTRA = ("flax", "huggingface_hub", "matplotlib", "optax", "PIL", "safetensors")
_MISSING = [name for name in _EXTRA if not importlib.util.find_spec(name)]
if not _MISSING:
    from huggingface_hub import errors

    from docs.examples import deformable_resnet, resnet, unet3d


def unavailable(reason):
    required = os.environ.get("JAXKERNELS_REQUIRE_EXAMPLES") == "1"
    return AssertionError(reason) if required else unittest.SkipTest(reason)


def printed(main, *argv):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        main(list(argv))
    return output.getvalue()


def losses(text):
    return [float(loss) for loss in re.findall(r"loss (\S+)", text)]


class ExampleTest(parameterized.TestCase):
    def setUp(self):
        super().setUp()
        if _MISSING:
            raise unavailable(f"{_MISSING} are missing: pip install '.[examples]'")


class ResNetTest(ExampleTest):
    def setUp(self):
        super().setUp()
        try:
            self.model = resnet.pretrained()
        except errors.LocalEntryNotFoundError as error:
            raise unavailable(f"Hugging Face cannot be reached: {error}") from error

    def test_logits_match_pytorch_before_and_after_the_swap(self):
        golden = np.load(pathlib.Path(__file__).parent / "golden/models/resnet18.npz")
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
