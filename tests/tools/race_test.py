"""The races of single layers run, on small workloads, and refuse results that differ."""

import importlib.util
import json
import pathlib
import subprocess
import sys
import tempfile

import numpy as np
from absl.testing import absltest, parameterized

from benchmarks import contestant

_ROOT = pathlib.Path(__file__).parents[2]
# In a process of its own, since the race and the bench command define flags of the same names.
_TINY_RACE = """
from absl import app
from benchmarks import layers, race, suite

suite.SUITES["layers"] = {"tiny": layers.conv((1, 6, 7, 4), 5)}
app.run(race.main)
"""
# The packages that each module of rivals needs, and one of its contestants.
_RIVALS = {
    "pytorch": (("torch", "torchvision"), "torch"),
    "onnx_engines": (("onnxruntime", "openvino"), "openvino"),
}


def _contestant(name, y):
    return contestant.Contestant(name, lambda: y, lambda y: {"y": np.float32(y)})


class RaceTest(parameterized.TestCase):
    def test_forward_and_training(self):
        installed = {
            module: name
            for module, (packages, name) in _RIVALS.items()
            if all(map(importlib.util.find_spec, packages))
        }
        output = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "results.json")
        flags = ["--mode=forward", "--mode=train", "--rounds=1", f"--output={output}"]
        command = [sys.executable, "-c", _TINY_RACE, *flags, f"--rivals={','.join(installed)}"]
        table = subprocess.check_output(command, cwd=_ROOT, text=True)
        self.assertIn("| tiny ", table)
        forward, train = json.loads(output.read_text())["races"]
        for name in ("jaxkernels", "plain JAX", *installed.values()):
            self.assertTrue(any(entry.startswith(name) for entry in forward["ms"]), name)
        for race in (forward, train):
            self.assertCountEqual([*race["distance"], "jaxkernels"], race["ms"])
            self.assertLess(race["distance"]["plain JAX"], 1e-5)

    def test_the_race_against_plain_jax_puts_its_worst_draws_first(self):
        output = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()), "results.json")
        command = [sys.executable, "-m", "benchmarks.plain", "--count=3", "--rounds=1"]
        table = subprocess.check_output([*command, f"--output={output}"], cwd=_ROOT, text=True)
        races = json.loads(output.read_text())["races"]
        races.sort(key=lambda race: race["ms"]["plain JAX"] / race["ms"]["jaxkernels"])
        printed = [int(line.split("|")[1]) for line in table.splitlines()[2:5]]
        self.assertEqual(printed, [race["draw"] for race in races])

    @parameterized.parameters(([1, 2.1],), ([1, np.nan],), ([1, 2, 0],))
    def test_a_rival_with_another_result_stops_the_race(self, y):
        field = [_contestant("ours", [1, 2]), _contestant("rival", y)]
        with self.assertRaisesRegex(AssertionError, "rival's y differs"):
            contestant.check_agreement(field, lambda _: 1e-3)


if __name__ == "__main__":
    absltest.main()
