"""Measures one stage's entries in a process of its own, so that a crash loses only one entry.

Progress goes to a journal, a JSON record a line. An entry is written as failed before it starts and
again when it ends, so a worker that is started again passes over the one that ended the last.
"""

import importlib
import json
import pathlib
import sys
from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.accelerator import entry
from benchmarks.accelerator.target import Target

JOURNAL = "journal.jsonl"
UNFINISHED = {"error": "the process crashed or was stopped"}


def read(scratch: pathlib.Path) -> dict[str, dict[str, Any]]:
    """The latest record of each entry, by group and name. A record of `None` withdraws one."""
    latest = {(group, name): record for group, name, record in _lines(scratch)}
    groups: dict[str, dict[str, Any]] = {}
    for (group, name), record in latest.items():
        if record is not None:
            groups.setdefault(group, {})[name] = record
    return groups


def _lines(scratch: pathlib.Path) -> list[Any]:
    path = scratch / JOURNAL
    return [*map(json.loads, path.read_text().splitlines())] if path.exists() else []


def write(scratch: pathlib.Path, group: str, name: str, record: Any) -> None:
    with (scratch / JOURNAL).open("a") as journal:
        journal.write(json.dumps([group, name, record]) + "\n")


def withdraw_unfinished(scratch: pathlib.Path) -> None:
    """An entry that was running when time ran out has not failed, and is left for the next run."""
    for group, name, record in _lines(scratch)[-1:]:
        if record == UNFINISHED:
            write(scratch, group, name, None)


def work(
    entries: Iterable[entry.Entry], scratch: pathlib.Path, check_device: Callable[[], None]
) -> None:
    done = read(scratch)
    for item in entries:
        if item.name in done.get(item.group, {}):
            continue
        write(scratch, item.group, item.name, UNFINISHED)
        try:
            record = entry.measure(item, scratch)
        except Exception as error:  # Whatever one contestant does, the others go on.
            record = {"error": repr(error)[:2000]}
        write(scratch, item.group, item.name, record)
        print(f"{item.group}: {item.name}: {record.get('error', 'done')[:200]}", flush=True)
        check_device()


def main(module_name: str, platform: str, mode: str, directory: str, *operators: str) -> None:
    module, scratch = (
        importlib.import_module(f"benchmarks.accelerator.{module_name}"),
        pathlib.Path(directory),
    )
    (scratch / f"{module_name}.json").write_text(json.dumps(module.describe()))
    work(
        module.entries(Target(platform, mode == "rehearse", operators)),
        scratch,
        module.check_device,
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
