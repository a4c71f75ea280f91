"""What the CPU races share: their flags, their interleaved turns, and the loop over a plan."""

import ctypes
import importlib.metadata
import itertools
import json
import math
import pathlib
import platform
import re
import shlex
import sys
import time
import traceback
from collections.abc import Callable, Collection, Iterable, Sequence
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


def define_subset(name: str, known: Collection[str], text: str) -> None:
    """A flag that lists some of the `known` names, and by default all."""
    flags.DEFINE_list(name, list(known), text)
    flags.register_validator(name, set(known).issuperset, f"takes only {', '.join(known)}")


def chosen(only: str, names: Collection[str]) -> list[str]:
    """The races in whose name the expression `only` is found."""
    if not (found := [name for name in names if re.search(only, name)]):
        raise app.UsageError(f"--only must match one of: {'; '.join(names)}")
    return found


def set_up(argv: Sequence[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"give only flags; got {' '.join(argv[1:])}")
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


def _versions(packages: Iterable[str]) -> dict[str, str]:
    try:
        return {name: importlib.metadata.version(name) for name in ("jax", *packages)}
    except importlib.metadata.PackageNotFoundError as error:
        raise app.UsageError(f"install {error.name}, or leave it out of --rivals") from None


def _read(path: pathlib.Path | None) -> dict[str, Any]:
    """Earlier races, with what is needed to repeat them, or none yet."""
    if not (path and path.exists() and (text := path.read_text())):
        return {"commands": [], "machine": _machine(), "versions": {}, "races": []}
    if (results := json.loads(text))["machine"] != _machine():
        raise app.UsageError(f"{path} is from another machine: remove it, or name another")
    return results


def _write(path: pathlib.Path, results: dict[str, Any]) -> None:
    """In one step, since a run that is stopped must not leave half a file."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=1) + "\n")
    draft.replace(path)


def run(
    module: str,
    packages: Iterable[str],
    plan: Sequence[report.Race],
    measure: Callable[[report.Race], report.Race],
    tables: Callable[[Sequence[report.Race]], str],
) -> None:
    """Measures the rows of `plan` that `--output` lacks, and prints the `tables` of them all.

    A row is the fields that tell one race from the others. The process exits with an error if a
    race has raised one, or has found that its contestants do not agree.
    """
    path, versions = FLAGS.output and pathlib.Path(FLAGS.output), _versions(packages)
    results, command = _read(path), shlex.join(["python", "-m", module, *sys.argv[1:]])
    races, done, failed = results["races"], [], []
    for number, row in enumerate(plan, start=1):
        title = ", ".join(map(str, row.values()))
        place = next((i for i, race in enumerate(races) if row.items() <= race.items()), len(races))
        if FLAGS.again or place == len(races):
            print(f"[{number}/{len(plan)}] {title}", end=": ", file=sys.stderr, flush=True)
            try:
                races[place : place + 1] = [{**row, **measure(row)}]
            except Exception:  # The other races are still worth their time.
                traceback.print_exc()
                failed.append(title)
                continue
            print(report.standing(races[place]), file=sys.stderr, flush=True)
            results["commands"] = list(dict.fromkeys([*results["commands"], command]))
            results["versions"] |= versions
            if path:
                _write(path, results)
            jax.clear_caches()
        done.append(races[place])
        if not races[place].get("agrees", True):
            failed.append(f"{title}, where the results differ")
    if done:
        print(tables(done))
    if failed:
        sys.exit(f"These races failed: {'; '.join(failed)}")
