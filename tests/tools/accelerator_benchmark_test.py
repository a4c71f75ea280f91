"""`python -m benchmarks.accelerator` must survive its contestants, and must not trust them."""

import json
import math
import os
import pathlib
import sys
import tempfile
import time
from unittest import mock

import numpy as np
from absl.testing import absltest

from benchmarks.accelerator import entry, report, stages, target, worker

_REHEARSAL = target.Target("gpu", rehearse=True)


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

    def test_a_run_goes_on_where_time_ran_out_and_still_compares(self):
        ran = []

        def contestant(name, y):
            def call():
                ran.append(name)
                if name == "slow" and ran.count(name) == 1:
                    sys.exit()
                return y

            return _entry(name, call)

        entries = {
            "ours": [contestant("first", 1.0), contestant("second", 1.0)],
            "pytorch": [contestant("slow", 1.0), contestant("wrong", 2.0)],
        }

        def supervise(command, *_, journal):
            try:
                worker.work(entries.get(command[3], []), journal.parent, lambda: None)
            except SystemExit:
                return stages.OUT_OF_TIME
            return "finished"

        def run(earlier):
            scratch = pathlib.Path(tempfile.mkdtemp(dir=self.scratch))
            with mock.patch.object(stages, "supervise", supervise):
                found = [*stages.run("defaults", earlier, scratch, math.inf, _REHEARSAL)]
            return json.loads(json.dumps(found[-1])) if found else None

        stopped = run({})
        self.assertEqual(report.faults(**stopped), ["pytorch: out of time"])
        ran[:] = ["slow"]
        ended = run(stopped)
        self.assertEqual(set(ran), {"first", "slow", "wrong"})
        self.assertEqual(ended["groups"]["group"]["second"], stopped["groups"]["group"]["second"])
        self.assertEqual(report.faults(**ended), ["group: wrong disagrees with first"])
        self.assertIsNone(run(ended))

    @absltest.skipUnless(sys.platform == "linux", "Needs an affinity mask.")
    def test_the_cpu_stage_takes_each_count_of_cores_that_the_machine_has(self):
        with (
            mock.patch.object(os, "sched_getaffinity", lambda _: range(10, 16)),
            mock.patch.object(stages.cores, "usable", lambda: 6),
            mock.patch.object(stages, "supervise", return_value="exit status 1") as supervise,
        ):
            list(stages.run("cpu", {}, self.scratch, math.inf, _REHEARSAL))
        masks = [call.args[0][2] for call in supervise.call_args_list]
        self.assertEqual(masks, ["10,11,12,13,14,15", "10,11,12,13", "10,11", "10"])

    def test_every_workload_is_in_one_stage(self):
        raced = [
            name
            for family in stages._FAMILIES.values()
            if family.operators
            for name in target.Target("gpu", operators=family.operators).suite
        ]
        self.assertCountEqual(raced, target.Target("gpu").suite)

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
            mock.patch.object(stages.cores, "usable", lambda: 1),
        ):
            (results,) = stages.run("access", {}, self.scratch, math.inf, _REHEARSAL)
        outcome = results["steps"]["tests"]
        self.assertEqual(outcome["status"], "finished", outcome["log"])

    def test_overlapping_work_counts_once(self):
        self.assertEqual(entry.busy([(7, 9), (0, 4), (1, 2), (3, 5)]), 7)


if __name__ == "__main__":
    absltest.main()
