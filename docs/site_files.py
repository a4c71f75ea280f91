"""An MkDocs hook that lays the site out as the repository is, so that one link serves both.

The README is the home page. The site also gets each page of docs/, and any file that they link to.
"""

import pathlib
import re

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

_ROOT = pathlib.Path(__file__).resolve().parents[1]
_LINK_TARGET = re.compile(r"\]\(([^)#\s]+)")


def _with_linked_files(paths: list[pathlib.Path]) -> list[pathlib.Path]:
    for path in paths:
        if path.suffix == ".md":
            for target in _LINK_TARGET.findall(path.read_text(encoding="utf-8")):
                linked = (path.parent / target).resolve()
                if linked.is_file() and linked not in paths:
                    paths.append(linked)
    return paths


def on_files(files: Files, config: MkDocsConfig) -> Files:
    site = Files([file for file in files if file.src_dir != config.docs_dir])  # The theme's.
    roots = [_ROOT / name for name in ("README.md", "docs/site.css")]
    for path in _with_linked_files([*roots, *sorted(_ROOT.glob("docs/**/*.md"))]):
        name = path.relative_to(_ROOT).as_posix()
        site.append(File(name, str(_ROOT), config.site_dir, config.use_directory_urls))
    return site
