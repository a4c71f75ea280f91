"""What the CPU races share: their flags, their interleaved turns and their results file."""

import ctypes
import itertools
import json
import math
import pathlib
import platform
import re
import shlex
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
from absl import app, flags, logging

from benchmarks import report
from jaxkernels._src.native import system, target
from jaxkernels.bench import _measure

flags.DEFINE_integer("rounds", 5, "How many turns each contestant gets.", lower_bound=1)
flags.DEFINE_bool("reuse_memory", False, "Make glibc keep freed memory, for every contestant.")
flags.DEFINE_string(
    "output", None, "A JSON file, which gains each race that it lacks as that ends."
)
flags.DEFINE_bool("again", False, "Also run the races that --output has, and replace them there.")
FLAGS = flags.FLAGS

# Thread pools spin for a while after their work, which would slow the next contestant.
_PAUSE_S = 0.03
_TURN_MS = 50
# A turn's first call finds cold caches and memory, so any shorter call than this is made twice.
_LONG_CALL_MS = 5000
# A contestant this many times slower than the leader needs no more turns.
_HOPELESS = 4
# Those that decide a race, by LLVM's names.
_INSTRUCTIONS = (
    *("avx2", "avxvnni", "avx512f", "avx512vnni", "avx512bf16", "amx-bf16", "amx-int8"),
    *("neon", "dotprod", "i8mm", "bf16", "sve"),
)


def _reuse_memory() -> None:
    """Without this, each result of 32 MB or more is timed with the page faults of a new mapping.

    The two engines keep their outputs in arenas of their own, and would alone be spared.
    """
    trim_threshold, mmap_max, arena_max = -1, -4, -8
    for option, value in ((trim_threshold, 2**31 - 1), (mmap_max, 0), (arena_max, 1)):
        ctypes.CDLL(None).mallopt(option, value)


def chosen(argv: Sequence[str], only: str, names: Collection[str]) -> list[str]:
    """The races in whose name the expression `only` is found."""
    found = [name for name in names if re.search(only, name)]
    if argv[1:] or not found:
        raise app.UsageError(f"give only flags; --only must match one of {list(names)}")
    return found


def set_up() -> None:
    logging.set_verbosity(logging.WARNING)
    if FLAGS.reuse_memory:
        _reuse_memory()
    jax.config.update("jax_platforms", "cpu")


def fastest(calls: dict[str, Callable[[], Any]]) -> dict[str, float]:
    """Each one's fastest call, over turns that are interleaved so that all share the noise."""
    best = dict.fromkeys(calls, math.inf)
    for turn, name in itertools.product(range(FLAGS.rounds), calls):
        leader = min((ms for n, ms in best.items() if n not in report.JAX), default=math.inf)
        if turn and name != report.OURS and best[name] > _HOPELESS * leader:
            continue
        time.sleep(_PAUSE_S)
        times = [_measure.milliseconds(calls[name])]
        while sum(times) < _TURN_MS or (len(times) < 2 and times[0] < _LONG_CALL_MS):
            times.append(_measure.milliseconds(calls[name]))
        best[name] = min(best[name], *times)
    return best


def _machine() -> dict[str, Any]:
    about = pathlib.Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    fields = dict(re.findall(r"^(.*?)\s*: (.*)", about, re.MULTILINE))
    return {
        "cpu": fields.get("model name") or platform.processor() or platform.machine(),
        # Virtual machines give several generations one name.
        "family": fields.get("cpu family"),
        "model": fields.get("model") or fields.get("CPU part"),
        "instructions": [name for name in _INSTRUCTIONS if target.features().get(name)],
        "cores": system.allowed_cores(),
    }


class Results:
    """Races, with what is needed to repeat them. They go on from `--output`, and are kept there.

    A `row` is the fields that tell one race from the others.
    """

    def __init__(self, module: str, versions: Mapping[str, str]):
        self._path = FLAGS.output and pathlib.Path(FLAGS.output)
        self._command = shlex.join(["python", "-m", module, *sys.argv[1:]])
        self._versions = {"jax": jax.__version__, **versions}
        self._all = {"commands": [], "machine": _machine(), "versions": {}, "races": []}
        if self._path and self._path.exists() and (text := self._path.read_text()):
            self._all = json.loads(text)
        if self._all["machine"] != _machine():
            raise app.UsageError(
                f"{self._path} is from another machine: remove it, or name another"
            )

    def of(self, rows: Sequence[report.Race]) -> list[report.Race]:
        return [race for row in rows for race in self._all["races"] if row.items() <= race.items()]

    def wants(self, row: report.Race) -> bool:
        return FLAGS.again or not self.of([row])

    def add(self, row: report.Race, measured: report.Race) -> None:
        races, replaced = self._all["races"], self.of([row])
        place = races.index(replaced[0]) if replaced else len(races)
        races[place : place + 1] = [{**row, **measured}]
        self._all["commands"] = list(dict.fromkeys([*self._all["commands"], self._command]))
        self._all["versions"] |= self._versions
        if self._path:
            # A run that is stopped must not leave half a file.
            draft = self._path.with_name(f"{self._path.name}.part")
            draft.write_text(json.dumps(self._all, indent=1) + "\n")
            draft.replace(self._path)
