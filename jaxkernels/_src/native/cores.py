"""How many threads this process can keep running at once."""

import functools
import math
import os
import pathlib
from collections.abc import Iterator

from jaxkernels._src.native import system

# XLA sizes its pool by the first of these that is set, and else by the affinity mask.
_POOL_VARIABLES = ("PJRT_NPROC", "NPROC")
_MEMBERSHIPS = pathlib.Path("/proc/self/cgroup")
_CGROUPS = pathlib.Path("/sys/fs/cgroup")


def usable() -> int:
    pool = [int(size) for name in _POOL_VARIABLES if (size := os.getenv(name, "")).isdecimal()]
    return max(min([system.allowed_cores(), *pool[:1], *_quotas()]), 1)


def _text(path: pathlib.Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def _cgroups() -> Iterator[pathlib.Path]:
    """Ours and those above it. A container may see only its own, as the root."""
    for line in _text(_MEMBERSHIPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = pathlib.PurePath(name.lstrip("/"))
            root = _CGROUPS / "cpu" if controllers else _CGROUPS
            yield from (root / path for path in (group, *group.parents))


@functools.cache
def _quotas() -> list[int]:
    """In cores, from either version of cgroups."""
    files = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
    limits = (" ".join(_text(group / name) for name in files).split() for group in _cgroups())
    return [
        math.ceil(int(words[0]) / int(words[1]))
        for words in limits
        if len(words) == 2 and words[0].isdecimal()
    ]
