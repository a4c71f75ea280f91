"""A renamed test must not drop out of the quick check unnoticed."""

import pathlib
import subprocess
import sys

import quick_check
from absl.testing import absltest


class QuickCheckTest(absltest.TestCase):
    def test_each_entry_selects_a_test(self):
        command = [sys.executable, "-m", "pytest", "--collect-only"]
        listed = subprocess.check_output(command, cwd=pathlib.Path(__file__).parents[2], text=True)
        self.assertEmpty([start for start in quick_check.CASES if f"tests/{start}" not in listed])
        self.assertIn(quick_check.LEFT_OUT, listed)


if __name__ == "__main__":
    absltest.main()
