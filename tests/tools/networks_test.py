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
# Large enough for shifted windows, and for patches of 2x2 at the coarsest scale.
_SHAPES |= {"Swin-T": (64, 96, 3), "MobileViT": (64, 64, 3), "DDPM U-Net": (8, 12, 3)}
# In a process of its own, since the races and the bench command define flags of the same names.
_TINY_RACE = """
from absl import app
from benchmarks.networks import __main__ as race, pytorch, shared_architectures, workloads

unet = lambda net, x: shared_architectures.unet2d(net, x, (4, 8))
workloads.NETWORKS["2-D U-Net"] = workloads.Network(unet, None, (8, 12, 3), 2)
inference = pytorch.inference


def one_is_wrong(model, workload, variant, precision):
    wrong = workload._replace(x=-9 * workload.x) if variant == "torch first" else workload
    return inference(model, wrong, variant, precision)


pytorch.inference = one_is_wrong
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
        theirs = pytorch.inference(
            pytorch.build(name, workload, train=False), workload, "torch last"
        )
        y = np.asarray(jax.jit(apply)(params, x))
        support.assert_close(y, theirs.results(theirs.run())["y"])
        # If the biases drowned the image, the first layers would go unchecked.
        self.assertGreater(abs(y[0] - y[1]).max(), 1e-2 * abs(y).max())

    @parameterized.parameters("ResNet-18", "MobileNetV2", "2-D U-Net", "3-D U-Net", "DDPM U-Net")
    def test_training_equals_pytorch_in_each_gradient(self, name):
        apply, params, x = workload = _load(name, train=True)
        labels, step = workloads.labels(workload), jax.jit(workloads.training_step(apply))
        results = workloads.training_results(*step(params, x, labels))

        def giving(results):
            return contestant.Contestant("JAX", lambda: results, dict)

        model = pytorch.build(name, workload, train=True)
        for variant in ("torch first", "torch last"):
            workloads.distance(pytorch.training(model, workload, variant), results)

        unnoticed = []
        for leaf in (leaf for leaf, array in results.items() if array.ndim):
            layer = {k: v for k, v in results.items() if k.endswith(leaf[leaf.index(" of ") :])}
            with contextlib.suppress(AssertionError):
                workloads.distance(giving(layer), layer | {leaf: 0 * layer[leaf]})
                unnoticed.append(leaf)
        # Each of MobileNetV2's 17 blocks ends in a bias that the next batch norm removes.
        # Softmax removes the keys' bias, in each of the DDPM U-Net's three attention layers.
        self.assertLen(unnoticed, {"MobileNetV2": 17, "DDPM U-Net": 3}.get(name, 0), unnoticed)

    def test_a_narrow_result_has_its_error_measured_and_garbage_is_refused(self):
        def error(y):
            entry = contestant.Contestant("rival", lambda: {"y": np.float32(y)}, dict)
            return workloads.narrow_error(entry, {"y": np.float32([3, 4])})

        self.assertAlmostEqual(error([3, 4.5]), 0.1)
        for garbage in ([0, 0], [3, np.nan], [[3, 4]]):
            self.assertRaisesRegex(AssertionError, "rival differs from float32", error, garbage)


class CommandsTest(absltest.TestCase):
    def test_a_race_goes_on_from_its_file_and_is_published(self):
        root = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        output, page = root / "results.json", root / "docs/performance.md"
        packages = {"onnxruntime": "onnxruntime", "openvino": "openvino", "mnn": "MNN"}
        engines = [name for name, package in packages.items() if importlib.util.find_spec(package)]

        def race(*flags):
            flags += ("--only=2-D", "--batch=1", "--rounds=1", f"--output={output}")
            flags += (f"--rivals={','.join(['pytorch', *engines])}",)
            subprocess.check_call([sys.executable, "-c", _TINY_RACE, *flags], cwd=_ROOT)
            return json.loads(output.read_text())["races"]

        forward, train = race("--mode=forward", "--mode=train")
        everyone = ["jaxkernels", "plain JAX", "torch last"]
        self.assertCountEqual(forward["ms"], everyone + engines)
        self.assertCountEqual(train["ms"], [*everyone, "torch first"])
        self.assertRegex(forward["left_out"]["torch first"], "y differs from ours")

        *kept, half, integer = race(*(f"--precision={p}" for p in ("float32", "bfloat16", "int8")))
        self.assertEqual(kept, [forward, train])
        for narrow in (half, integer):
            self.assertCountEqual(narrow["ms"], [*narrow["error"], "jaxkernels float32"])
        self.assertGreater(half["error"]["torch last"], 1e-4)
        self.assertGreater(integer["error"]["onnxruntime"], 1e-4)

        page.parent.mkdir()
        markers = ("convnets", "headline", "machine", "left out", "bfloat16", "int8")
        page.write_text("".join(f"Before\n<!-- {m} -->\nStale\n<!-- /{m} -->\n" for m in markers))
        publish.publish_networks(output, root)
        self.assertNotIn("Stale", page.read_text())
        self.assertRegex(
            page.read_text(),
            r"^Before\n<!-- convnets -->\n\n\| network .* inference, batch 1 .* training .*\n.*\n"
            r"\| 2-D U-Net .*\n\| geometric mean .*\n\| weakest .*\n\n<!-- /convnets -->\nBefore\n",
        )
        self.assertCountEqual([p.stem for p in root.glob("docs/*.png")], ["networks", "narrow"])


if __name__ == "__main__":
    absltest.main()
