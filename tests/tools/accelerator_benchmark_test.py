"""`python -m benchmarks.accelerator` must survive its contestants, and must not trust them."""

import os
import pathlib
import sys
import tempfile
import time
from unittest import mock

import numpy as np
from absl.testing import absltest

from benchmarks.accelerator import entry, report, stages, target, worker


def _entry(name, call):
    runner = entry.Runner(call, id, lambda y: {"y": np.full(3, y)}, lambda _: [(0, 2e7)])
    return entry.Entry("group", name, lambda: runner)


class BenchmarkTest(absltest.TestCase):
    def setUp(self):
        super().setUp()
        self.scratch = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))

    def test_each_fault_costs_one_entry(self):
        entries = [
            _entry("first", lambda: 1.0),
            _entry("raises", lambda: 1 / 0),
            _entry("crashes", sys.exit),
            _entry("wrong", lambda: 1.1),
            _entry("nan", lambda: np.nan),
            _entry("last", lambda: 1.001),
        ]
        with self.assertRaises(SystemExit):
            worker.work(entries, self.scratch, lambda: None)
        worker.work(entries, self.scratch, lambda: None)
        groups = worker.read(self.scratch)
        faults = report.faults({}, groups)
        self.assertEqual([f.split()[1] for f in faults], ["raises", "crashes", "wrong", "nan"])
        heading, *rows = report.table(groups)
        self.assertEqual(heading, "group (device time)")
        self.assertEqual(
            [row.split()[::3] for row in rows], [["2.000", "first"], ["2.000", "last"]]
        )

    def test_a_process_is_stopped_at_its_deadline_or_when_silent(self):
        sleep, start = [sys.executable, "-c", "import time; time.sleep(120)"], time.monotonic()
        self.assertEqual(stages.supervise(sleep, {}, start + 0.2), "out of time")
        with mock.patch.object(stages, "_PATIENCE", 0.2):
            status = stages.supervise(sleep, {}, start + 100, journal=self.scratch / "journal")
        self.assertEqual(status, "hung")
        self.assertLess(time.monotonic() - start, 60)

    def test_the_tests_run_whatever_plugins_pytest_has(self):
        # An installed plugin that warns as it starts, as pytest-benchmark does beside xdist.
        metadata = self.scratch / "noisy-1.dist-info"
        metadata.mkdir()
        (metadata / "METADATA").write_text("Name: noisy\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[pytest11]\nnoisy = noisy\n")
        (self.scratch / "noisy.py").write_text(
            "import warnings\ndef pytest_configure():\n    warnings.warn('disabled')\n"
        )
        path = os.pathsep.join([str(self.scratch), *sys.path])
        with (
            mock.patch.dict(os.environ, PYTHONPATH=path, JAX_PLATFORMS="cpu"),
            mock.patch.object(os, "cpu_count", lambda: 1),
        ):
            _, outcome = next(stages.run_all(self.scratch, 3000, target.Target("gpu", True)))
        self.assertEqual(outcome["status"], "finished", outcome["log"])

    def test_overlapping_work_counts_once(self):
        self.assertEqual(entry.busy([(7, 9), (0, 4), (1, 2), (3, 5)]), 7)


if __name__ == "__main__":
    absltest.main()
