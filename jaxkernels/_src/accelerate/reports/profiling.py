"""The table that says where the time of a call goes."""

from __future__ import annotations

import functools
import pathlib
import tempfile
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkernels._src.accelerate import api, prepared
from jaxkernels._src.accelerate.reports import calls, hlo, timeline
from jaxkernels._src.accelerate.reports.tables import Column, Table
from jaxkernels._src.graph import editing
from jaxkernels._src.native import choice

_SPAN = "jaxkernels.profile"
# The first call under the profiler is slow, so there are at least three.
_LEAST_CALLS, _MOST_CALLS, _SECONDS = 3, 10, 0.5
_JITTED = type(jax.jit(abs))
_COLUMNS = (
    Column("scope", is_scope=True),
    Column("operation"),
    Column("shapes", is_detail=True),
    Column("runs on"),
    *(Column(title, is_number=True) for title in ("ms", "share", "rate")),
)


class Row(NamedTuple):
    scope: str
    operation: str
    shapes: str
    # `"native"` or `"XLA"`.
    runner: str
    milliseconds: float
    # Of the time of all rows, from 0 to 1.
    share: float
    # Over all of its `runs`, and 0 if not known. A multiplication counts as two flops.
    flops: int
    bytes: int
    runs: int
    # Its name in the compiled program's text, and in XProf.
    instruction: str

    @property
    def rate(self) -> str:
        amount, unit = (self.flops, "GFLOP/s") if self.flops else (self.bytes, "GB/s")
        if not (amount and self.milliseconds):
            return ""
        return f"{amount / self.milliseconds / 1e6:.1f} {unit}"


class Profile(Table[Row]):
    # The time of the whole call. Unlike the rows, it includes waiting for threads.
    milliseconds: float


class _Executable(NamedTuple):
    text: str
    # Makes a call that may be run once, and that leaves the user's arrays as they are.
    next_call: Callable[[], Callable[[], Any]]


def _executable(function: Any, compiled: Any, args: Any, kwargs: Any) -> _Executable:
    is_donated = any(info.donated for info in jax.tree.leaves(compiled.args_info))

    def own(leaf: Any) -> Any:
        if isinstance(leaf, jax.Ref):
            return jax.new_ref(leaf[...])
        if isinstance(leaf, np.ndarray):
            return jnp.array(leaf)
        return leaf.copy() if is_donated and isinstance(leaf, jax.Array) else leaf

    def next_call() -> Callable[[], Any]:
        positional, named = jax.block_until_ready(jax.tree.map(own, (args, kwargs)))
        return functools.partial(function, *positional, **named)

    return _Executable(compiled.as_text(), next_call)


def _compile(fun: Any, args: Any, kwargs: Any) -> _Executable:
    """Where `fun` has a compiled program of its own, that one."""
    if isinstance(fun, jax.stages.Compiled):
        return _executable(fun, fun, args, kwargs)
    if isinstance(fun, prepared.Prepared):
        program, arrays = fun.program(*args, **kwargs)
        if program.can_pack:
            program(arrays, is_transformed=False)
        if isinstance(folded := program.folded, functools.partial):
            fun, args, kwargs = folded.func, (*folded.args, *arrays), {}
    if isinstance(fun, _JITTED):
        traced = fun.trace(*args, **kwargs)
        # A function with effects may write to references in its closure, which tracing reveals.
        if not traced.jaxpr.effects:
            return _executable(fun, traced.lower().compile(), args, kwargs)
    jaxpr, arrays = calls.trace(fun, args, kwargs)
    # A function that only writes to references needs a result to wait for.
    jitted = jax.jit(lambda *arrays: editing.evaluate(jaxpr, *arrays) or 0)
    return _executable(jitted, jitted.lower(*arrays).compile(), arrays, {})


def _trace(executable: _Executable) -> list[timeline.Event]:
    """The events of some calls, each of which lies in a `_SPAN`."""
    jax.block_until_ready(executable.next_call()())
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory, profiler_options=options):
            deadline = time.perf_counter() + _SECONDS
            for count in range(1, _MOST_CALLS + 1):
                call = executable.next_call()
                with jax.profiler.TraceAnnotation(_SPAN):
                    results = jax.block_until_ready(call())
                del results
                if count >= _LEAST_CALLS and time.perf_counter() > deadline:
                    break
        (path,) = pathlib.Path(directory).rglob("*.xplane.pb")
        data = jax.profiler.ProfileData.from_serialized_xspace(path.read_bytes())
    events = (event for plane in data.planes for line in plane.lines for event in line.events)
    return [timeline.Event(event.name, event.start_ns, event.end_ns) for event in events]


def _fastest_call(events: Sequence[timeline.Event]) -> tuple[float, list[timeline.Event]]:
    """Its duration, and its events with their times counted from its start."""
    spans = sorted((event for event in events if event.name == _SPAN), key=lambda e: e.start)
    # The event that ends an instruction may come after the call has returned.
    span, limit = min(
        zip(spans, [*(s.start for s in spans[1:]), float("inf")], strict=True),
        key=lambda pair: pair[0].end - pair[0].start,
    )
    return span.end - span.start, [
        timeline.Event(name, min(start, span.end) - span.start, min(end, span.end) - span.start)
        for name, start, end in events
        if span.start <= start < (limit if name.startswith(timeline.END) else span.end)
    ]


def _rows(module: hlo.Module, events: Sequence[timeline.Event]) -> list[Row]:
    times = timeline.times(module, events)
    # All that precedes the first instruction, and the work that only serves dispatching.
    dispatch = min((event.start for event in events if event.name in times), default=0)
    dispatch += sum(times.pop(name).duration for name in module.ballast() & times.keys())
    total = dispatch + sum(own.duration for own in times.values()) or 1
    rows = [Row("", "dispatch", "", "XLA", dispatch / 1e6, dispatch / total, 0, 0, 1, "")]
    for name, (nanoseconds, runs) in times.items():
        instruction = module.instructions[name]
        scope, work = module.scope(instruction), module.work(instruction)
        is_unnamed = scope.is_resize and not work.operation.startswith("resize")
        operation = "resize: " * is_unnamed + work.operation
        what = scope.name, operation, work.shapes, "native" if work.is_native else "XLA"
        amounts = 2 * work.products * runs, int(work.bytes * runs)
        rows.append(Row(*what, nanoseconds / 1e6, nanoseconds / total, *amounts, runs, name))
    return sorted(rows, key=lambda row: -row.milliseconds)


def _table(rows: Sequence[Row], milliseconds: float) -> Profile:
    def cells(row: Row) -> list[str]:
        operation = row.operation + f" ({row.runs} runs)" * (row.runs > 1)
        numbers = f"{row.milliseconds:.3f}", f"{row.share:.1%}", row.rate
        return [row.scope, operation, row.shapes, row.runner, *numbers]

    def total(runner: str) -> str:
        own = [row for row in rows if row.runner == runner]
        spent, share = sum(row.milliseconds for row in own), sum(row.share for row in own)
        return f"{runner} {spent:.3f} ms ({share:.0%})"

    summary = f"{total('native')}, {total('XLA')}, in a call of {milliseconds:.3f} ms"
    table = Profile.of(rows, _COLUMNS, [*map(cells, rows)], summary)
    table.milliseconds = milliseconds
    return table


def profile(fun: Callable[..., Any], *args: Any, **kwargs: Any) -> str:
    """Runs a function under JAX's profiler, and says where the time of a call goes.

    The function is profiled as given: it is not accelerated, but it is jitted if it is not yet. It
    runs on the CPU up to a dozen times, and the table is that of the fastest call. Arguments are
    not donated, and NNX objects, Keras variables and references keep their values.

    Args:
      fun: a plain, jitted, compiled, accelerated, prepared or quantized function.
      args: its arguments.
      kwargs: its keyword arguments.

    Returns:
      Text to print, with a row for each kernel and each piece of XLA's work, slowest first: its
      named scope, shapes, who runs it, milliseconds, share and rate. Work that overlaps shares its
      time, and the row `dispatch` is the time until the program starts. The last line has the
      totals of `native` and `XLA`. The attribute `rows` has the same as named tuples, and
      `milliseconds` the time of the call.

    Examples:
      >>> import jax
      >>> import jax.numpy as jnp
      >>> import jaxkernels as jk
      >>> def layer(x):
      ...     with jax.named_scope("square"):
      ...         return x @ x
      >>> slowest = jk.profile(layer, jnp.ones((1024, 1024))).rows[0]
      >>> slowest.scope, slowest.operation, slowest.runner
      ('square', 'matrix product', 'XLA')
    """
    api.check_callable("profile", fun)
    leaves = calls.leaves(fun, args, kwargs)
    if any(isinstance(leaf, jax.ShapeDtypeStruct | jax.core.Tracer) for leaf in leaves):
        raise TypeError(
            "profile runs the function, so it needs arrays with values, outside any `jit` or "
            "`grad`. `explain` takes shapes alone"
        )
    if (platform := choice.platform_of(leaves)) != "cpu":
        raise ValueError(
            f"profile reads the trace of a CPU, but this call is for {platform}: use "
            "`jax.profiler.trace` and XProf"
        )
    executable = _compile(fun, args, kwargs)
    nanoseconds, events = _fastest_call(_trace(executable))
    return _table(_rows(hlo.Module(executable.text), events), nanoseconds / 1e6)
