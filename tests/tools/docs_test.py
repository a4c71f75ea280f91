"""Runs the Python examples of the README and the manual."""

import pathlib
import re

from absl.testing import absltest, parameterized

ROOT = pathlib.Path(__file__).parents[2]


def examples():
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))):
        blocks = re.findall(
            r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE
        )
        # tests/ecosystem runs the pages that need model libraries.
        if blocks and page.stem not in ("accelerate", "flax"):
            yield page.stem, "\n".join(blocks)


class DocsTest(parameterized.TestCase):
    @parameterized.named_parameters(examples())
    def test_examples_run_and_their_assertions_hold(self, source):
        self.assertIn("assert ", source)
        exec(source, {})


if __name__ == "__main__":
    absltest.main()
