"""The API reference must say what the docstrings do."""

from absl.testing import absltest, parameterized

import jaxkernels as jk
from docs import make_api


class ApiDocsTest(parameterized.TestCase):
    def test_page_is_current(self):
        self.assertMultiLineEqual(
            make_api.PAGE.read_text(encoding="utf-8"),
            make_api.markdown(),
            "docs/api.md is stale: run `python -m docs.make_api`.",
        )

    @parameterized.parameters(
        ("jk", jk),
        ("jk.layout", jk.layout),
        *((f"jk.compat.{name}", getattr(jk.compat, name)) for name in jk.compat.__all__),
    )
    def test_page_has_every_function(self, prefix, module):
        headings = [f"### {prefix}.{n}" for n in module.__all__ if callable(getattr(module, n))]
        self.assertContainsSubset(headings, make_api.markdown().splitlines())


if __name__ == "__main__":
    absltest.main()
