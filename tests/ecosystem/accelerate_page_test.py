"""Runs the snippets of docs/accelerate.md."""

import contextlib
import io
import pathlib
import re

import extras
import jax
from absl.testing import absltest, parameterized

extras.require("equinox", "flax", "haiku", "huggingface_hub", "keras", "matplotlib", "optax")

from huggingface_hub import errors  # noqa: E402

_PAGE = (pathlib.Path(__file__).parents[2] / "docs/accelerate.md").read_text(encoding="utf-8")


def _blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", _PAGE, re.DOTALL | re.MULTILINE)


def _cells(table):
    """Without the algorithm of each kernel, which depends on the processor."""
    return [
        re.split("  +", re.sub(r"native \w[\w ]*,", "native,", row)) for row in table.splitlines()
    ]


class PageTest(parameterized.TestCase):
    @parameterized.named_parameters((f"_{i}", code) for i, code in enumerate(_blocks("python")))
    def test_snippet(self, snippet):
        self.assertIn("assert ", snippet)
        try:
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(snippet, {"__name__": __name__})
        except errors.LocalEntryNotFoundError as error:
            raise extras.unavailable(f"Hugging Face cannot be reached: {error}") from error
        if "jk.explain" in snippet and jax.default_backend() == "cpu":
            self.assertEqual(_cells(output.getvalue()), _cells(*_blocks("text")))


if __name__ == "__main__":
    absltest.main()
