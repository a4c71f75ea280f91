"""The docstrings' examples run, and every public function is readable and in the manual."""

import ast
import doctest
import importlib.util
import inspect
import pathlib

from absl.testing import absltest, parameterized

import jaxkernels as jk

_PACKAGE = pathlib.Path(jk.__file__).parent
_API_PAGES = pathlib.Path(__file__).parents[2] / "docs/api"
_DOCUMENTED = ast.Module | ast.ClassDef | ast.FunctionDef


def _docstrings_with_examples():
    """Read from the source, since some modules can be imported only with Flax or on some JAX."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        module = ".".join(path.relative_to(_PACKAGE).with_suffix("").parts)
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, _DOCUMENTED) and ">>>" in (text := ast.get_docstring(node) or ""):
                name = module if isinstance(node, ast.Module) else f"{module}.{node.name}"
                yield f"_{name}", text


def _public_modules():
    """The names of the modules outside `_src`, but for the command and the references."""
    for path in sorted(_PACKAGE.rglob("*.py")):
        parts = path.relative_to(_PACKAGE.parent).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name and name.split(".")[-1] not in ("bench", "compat", "reference"):
            yield name


def _functions(module):
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member):
            yield from _functions(member)
        else:
            yield f"_{module.__name__}.{name}", member


def _failures(docstring):
    """Each docstring starts with no names, so that it can be pasted as it is."""
    examples = doctest.DocTestParser().get_doctest(docstring, {}, "the docstring", None, 0)
    report = []
    doctest.DocTestRunner(verbose=False).run(examples, out=report.append)
    return "".join(report)


class DocstringsTest(parameterized.TestCase):
    @parameterized.named_parameters(_docstrings_with_examples())
    def test_example_prints_what_it_shows(self, docstring):
        if "flax" in docstring and not importlib.util.find_spec("flax"):
            self.skipTest("Flax is not installed.")
        if report := _failures(docstring):
            self.fail(report)

    def test_a_wrong_example_is_reported(self):
        self.assertIn("Expected:\n    3\nGot:\n    2", _failures(">>> 1 + 1\n3"))

    @parameterized.named_parameters(_functions(jk))
    def test_printed_signature_names_its_aliases(self, function):
        self.assertNotRegex(
            str(inspect.signature(function)),
            r"(?<!jax\.)numpy\.|typing\.|collections\.",
            f"{function.__module__} needs `from __future__ import annotations`",
        )

    @parameterized.parameters(name for name in jk.__all__ if callable(getattr(jk, name)))
    def test_an_operator_has_args_returns_and_an_example(self, name):
        function = getattr(jk, name)
        for part in ("Args:", "Returns:", ">>>"):
            self.assertIn(part, function.__doc__)
        for parameter in inspect.signature(function).parameters.values():
            self.assertRegex(function.__doc__, rf"\n +{parameter.name}: ")
            self.assertNotRegex(parameter.annotation, r"^str( \| (None|Int))?$", "Use a Literal.")

    def test_each_public_module_has_an_api_page(self):
        lines = [
            line
            for page in _API_PAGES.glob("*.md")
            for line in page.read_text("utf-8").splitlines()
        ]
        documented = [line.removeprefix("::: ") for line in lines if line.startswith("::: ")]
        self.assertCountEqual(documented, _public_modules())


if __name__ == "__main__":
    absltest.main()
