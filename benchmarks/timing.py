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
import jax.numpy as jnp
from absl import app, flags, logging

from benchmarks import report
from jaxkernels._src.native import system
from jaxkernels.bench import _measure

flags.DEFINE_integer("rounds", 5, "How many turns each contestant gets.", lower_bound=1)
flags.DEFINE_bool("reuse_memory", False, "Make glibc keep freed memory, for every contestant.")
flags.DEFINE_string("output", None, "Write the results to this JSON file.")
FLAGS = flags.FLAGS

# Thread pools spin for a while after their work, which would slow the next contestant.
_PAUSE_S = 0.03
_TURN_MS = 50
# A turn's first call finds cold caches and memory, so any shorter call than this is made twice.
_LONG_CALL_MS = 5000
# A contestant this many times slower than the leader needs no more turns.
_HOPELESS = 4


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
    """The rates of a large matrix product and of a copy, which bound what any kernel can do."""
    square, vector = jnp.ones((1536, 1536)), jnp.ones(4 << 20)
    multiply, copy = jax.jit(jnp.matmul), jax.jit(jnp.negative)
    ms = fastest({report.OURS: lambda: multiply(square, square).block_until_ready()})
    copy_ms = fastest({report.OURS: lambda: copy(vector).block_until_ready()})
    about = pathlib.Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    names = re.findall(r"model name\s*: (.*)", about)
    return {
        "cpu": names[0] if names else platform.processor() or platform.machine(),
        "cores": system.allowed_cores(),
        "matmul_gflops": 2 * len(square) ** 3 / ms[report.OURS] / 1e6,
        "copy_gb_per_s": 2 * vector.nbytes / copy_ms[report.OURS] / 1e6,
    }


def record(
    module: str, versions: Mapping[str, str], races: Sequence[report.Race]
) -> dict[str, Any]:
    """The races with what is needed to repeat them, which `--output` also gets."""
    results = {
        "command": shlex.join(["python", "-m", module, *sys.argv[1:]]),
        "machine": _machine(),
        "versions": {"jax": jax.__version__, **versions},
        "races": races,
    }
    if FLAGS.output:
        pathlib.Path(FLAGS.output).write_text(json.dumps(results, indent=1) + "\n")
    return results
