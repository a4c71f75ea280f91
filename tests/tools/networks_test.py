"""The network race: its networks are PyTorch's, it runs, and its results are published."""

import contextlib
import importlib.util
import json
import pathlib
import subprocess
import sys
import tempfile

import extras
import jax
import numpy as np
import support
from absl.testing import absltest, parameterized

extras.require("torch", "torchvision", "matplotlib")

from benchmarks import contestant, publish  # noqa: E402
from benchmarks.networks import pytorch, workloads  # noqa: E402

_ROOT = pathlib.Path(__file__).parents[2]
# VGG's classifier takes only the full size.
_SHAPES = {"R3D-18": (4, 24, 32, 3), "3-D U-Net": (8, 16, 24, 1), "VGG-11": (224, 224, 3)}
# In a process of its own, since the races and the bench command define flags of the same names.
_TINY_RACE = """
from absl import app
from benchmarks.networks import __main__ as race, architectures, workloads

architectures.UNET_2D_WIDTHS = (4, 8)
workloads.NETWORKS["2-D U-Net"] = workloads.Network(architectures.unet2d, None, (8, 12, 3), 2)
app.run(race.main)
"""


def _load(name, train):
    # On the smaller image, its last batch norms would see four values, and magnify every rounding.
    shape = (96, 128, 3) if train and name == "MobileNetV2" else _SHAPES.get(name, (32, 64, 3))
    return workloads.load(name, 2, train=train, example_shape=shape)


class NetworksTest(support.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(jax.numpy_rank_promotion("allow"))
        self.compile_quickly()

    @parameterized.parameters(*workloads.NETWORKS)
    def test_inference_equals_pytorch(self, name):
        apply, params, x = workload = _load(name, train=False)
        theirs = next(pytorch.eager(pytorch.build(name, workload, train=False), workload))
        y = np.asarray(jax.jit(apply)(params, x))
        support.assert_close(y, theirs.results(theirs.run())["y"])
        # If the biases drowned the image, the first layers would go unchecked.
        self.assertGreater(abs(y[0] - y[1]).max(), 1e-2 * abs(y).max())

    @parameterized.parameters("ResNet-18", "MobileNetV2", "2-D U-Net", "3-D U-Net")
    def test_training_equals_pytorch_in_each_gradient(self, name):
        apply, params, x = workload = _load(name, train=True)
        labels, step = workloads.labels(workload), jax.jit(workloads.training_step(apply))
        results = workloads.training_results(*step(params, x, labels))

        def giving(results):
            return contestant.Contestant("JAX", lambda: results, dict)

        theirs = pytorch.training(pytorch.build(name, workload, train=True), workload, labels)
        workloads.check_agreement([giving(results), *theirs])

        unnoticed = []
        for leaf in (leaf for leaf, array in results.items() if array.ndim):
            layer = {k: v for k, v in results.items() if k.endswith(leaf[leaf.index(" of ") :])}
            with contextlib.suppress(AssertionError):
                workloads.check_agreement([giving(layer | {leaf: 0 * layer[leaf]}), giving(layer)])
                unnoticed.append(leaf)
        # Each of MobileNetV2's 17 blocks ends in a bias that the next batch norm removes.
        self.assertLen(unnoticed, 17 if name == "MobileNetV2" else 0, unnoticed)


class CommandsTest(absltest.TestCase):
    def test_a_race_runs_and_is_published(self):
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        output, page = folder / "results.json", folder / "performance.md"
        engines = ["onnxruntime", "openvino"] if importlib.util.find_spec("openvino") else []
        flags = ["--only=2-D", "--mode=forward", "--mode=train", "--batch=1", "--rounds=1"]
        flags += [f"--rivals={','.join(['pytorch', *engines])}", f"--output={output}"]
        subprocess.check_call([sys.executable, "-c", _TINY_RACE, *flags], cwd=_ROOT)
        forward, train = json.loads(output.read_text())["races"]
        everyone = ["jaxkernels", "plain JAX", "torch first", "torch last"]
        self.assertCountEqual(forward["ms"], everyone + engines)
        self.assertCountEqual(train["ms"], everyone)

        page.write_text("Before\n<!-- networks -->\nStale\n<!-- /networks -->\nAfter\n")
        publish.publish_networks(output, folder)
        self.assertRegex(
            page.read_text(),
            r"^Before\n<!-- networks -->\n\n\| network .* inference, batch 1 .* training .*\n.*\n"
            r"\| 2-D U-Net .*\n\| geometric mean .*\n\n<!-- /networks -->\nAfter\n$",
        )
        self.assertTrue((folder / "networks.png").exists())


if __name__ == "__main__":
    absltest.main()
