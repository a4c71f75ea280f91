"""Builds or serves the site with Zensical: `python -m docs.site_files build|serve [its options]`.

The pages are first copied to build/pages, laid out as the repository is, so that one link serves
both. They are the README, which is the home page, each page of docs/, and any file they link to.
"""

import pathlib
import re
import shutil
import subprocess
import sys

_ROOT = pathlib.Path(__file__).resolve().parents[1]
_PAGES = _ROOT / "build/pages"
_LINK_TARGET = re.compile(r"\]\(([^)#\s]+)")


def _with_linked_files(paths: list[pathlib.Path]) -> list[pathlib.Path]:
    for path in paths:
        if path.suffix == ".md":
            for target in _LINK_TARGET.findall(path.read_text(encoding="utf-8")):
                linked = (path.parent / target).resolve()
                if linked.is_file() and linked not in paths:
                    paths.append(linked)
    return paths


def _files() -> list[pathlib.Path]:
    roots = [_ROOT / name for name in ("README.md", "docs/site.css")]
    return _with_linked_files([*roots, *sorted(_ROOT.glob("docs/**/*.md"))])


def _check_navigation() -> None:
    """Zensical does not notice a page that is missing on either side."""
    settings = (_ROOT / "mkdocs.yml").read_text(encoding="utf-8")
    listed = set(re.findall(r"^ *- (?:.*: )?(\S+\.md)$", settings, re.MULTILINE))
    pages = {path.relative_to(_ROOT).as_posix() for path in _files() if path.suffix == ".md"}
    if listed != pages:
        sys.exit(f"The nav of mkdocs.yml and the pages differ in: {sorted(listed ^ pages)}")


def _copy_changed_files() -> None:
    for path in _files():
        copy = _PAGES / path.relative_to(_ROOT)
        if not copy.exists() or copy.read_bytes() != path.read_bytes():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def main(arguments: list[str]) -> int:
    _check_navigation()
    shutil.rmtree(_PAGES, ignore_errors=True)
    _copy_changed_files()
    command = [sys.executable, "-m", "zensical", *(arguments or ["build", "--clean", "--strict"])]
    with subprocess.Popen(command, cwd=_ROOT) as zensical:
        while True:
            try:
                return zensical.wait(timeout=1)
            except subprocess.TimeoutExpired:
                _copy_changed_files()  # So that `serve` shows an edit.


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
