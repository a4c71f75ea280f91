"""Writes docs/api.md from the docstrings.

Usage: python -m docs.make_api
"""

import inspect
import pathlib
import re
import textwrap
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import jaxkernels as jk

PAGE = pathlib.Path(__file__).with_name("api.md")
_WIDTH = 100
_INTRODUCTION = """# API reference

Made from the docstrings by `python -m docs.make_api`. [Operators](operators.md) gives the rules
that the functions share. `jaxkernels.reference` has a NumPy float64 version of each function of
`jaxkernels`."""


def _modules(module: ModuleType) -> Iterator[ModuleType]:
    yield module
    for name in module.__all__:
        member = getattr(module, name)
        if inspect.ismodule(member) and member is not jk.reference:
            yield from _modules(member)


def _signature(name: str, function: Callable[..., Any]) -> str:
    """Without annotations, which each version of Python and JAX prints its own way."""
    parameters = inspect.signature(function).parameters.values()
    bare = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
    text = name + str(bare).replace("'", '"')
    lines = textwrap.fill(text, _WIDTH, subsequent_indent="    ", break_long_words=False)
    # Not marked as Python, since the manual's Python blocks are run as tests.
    return f"```\n{lines}\n```"


def _paragraph(text: str) -> str:
    """Turns a section such as `Args:` into Markdown."""
    title, _, body = text.partition("\n")
    if not re.fullmatch(r"[A-Z]\w+:", title):
        return text
    body = textwrap.dedent(body)
    if title in ("Args:", "Raises:"):
        return f"**{title}**\n\n" + re.sub(r"^(\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE)
    return f"**{title}** {body}"


def _prose(documented: object) -> Iterator[str]:
    return map(_paragraph, inspect.getdoc(documented).split("\n\n"))


def markdown() -> str:
    parts = [_INTRODUCTION]
    for module in _modules(jk):
        members = {name: getattr(module, name) for name in module.__all__}
        parts += [f"## {module.__name__}", *_prose(module)]
        prefix = module.__name__.replace("jaxkernels", "jk")
        for name, function in members.items():
            if callable(function):
                parts += [f"### {prefix}.{name}", _signature(name, function), *_prose(function)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(markdown(), encoding="utf-8")
