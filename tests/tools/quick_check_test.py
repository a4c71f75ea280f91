"""A renamed test must not drop out of the quick check unnoticed."""

import pathlib
import subprocess
import sys

import quick_check
from absl.testing import absltest


class QuickCheckTest(absltest.TestCase):
    def collect(self, *options):
        command = [sys.executable, "-m", "pytest", "--collect-only", *options]
        return subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[2], text=True)

    def test_each_entry_selects_a_test(self):
        quick, everything = self.collect(), self.collect("--all")
        self.assertIn(quick_check.LEFT_OUT, quick)
        for name, cases in quick_check.CHECKS.items():
            listed = quick if name == "quick" else everything
            self.assertEmpty([start for start in cases if f"tests/{start}" not in listed])


if __name__ == "__main__":
    absltest.main()
