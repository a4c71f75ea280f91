"""Reads the records of a run: what went wrong, and a table of times."""

from collections.abc import Iterator, Mapping
from typing import Any

Groups = Mapping[str, Mapping[str, Any]]


def faults(steps: Mapping[str, Any], groups: Groups) -> list[str]:
    found = [f"{k}: {step['status']}" for k, step in steps.items() if step["status"] != "finished"]
    for group, records in groups.items():
        for name, record in records.items():
            if not record.get("agrees", True):
                found.append(f"{group}: {name} disagrees with {record['compared_with']}")
            # A candidate tile may well be one that does not compile.
            elif "error" in record and (not name.startswith("tile") or "default" in name):
                found.append(f"{group}: {name} failed")
    return found


def table(groups: Groups) -> Iterator[str]:
    """Each group's entries, fastest first, by the device's clock if all of them have it."""
    for group, records in groups.items():
        timed = {k: r for k, r in records.items() if "wall_ms" in r and r.get("agrees", True)}
        clock = "device" if all(record.get("device_ms") for record in timed.values()) else "wall"
        times = sorted((record[f"{clock}_ms"], name) for name, record in timed.items())
        yield f"{group} ({clock} time)"
        for time, name in times:
            yield f"  {time:10.3f} ms {time / times[0][0]:7.2f}x  {name}"
