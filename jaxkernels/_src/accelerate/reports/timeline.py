"""Shares the time of one call out between its instructions, from the events of JAX's trace."""

import bisect
import collections
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxkernels._src.accelerate.reports import hlo

END = "end: "


class Event(NamedTuple):
    name: str
    start: float
    end: float


class _Run(NamedTuple):
    name: str
    start: float
    # From then until its end, it runs on other threads or waits for them.
    handed_over: float
    end: float


class Time(NamedTuple):
    duration: float
    runs: int


def _followers(
    module: hlo.Module, own: hlo.Instruction, starts: Mapping[str, Sequence[float]]
) -> set[str]:
    """The instructions whose next run cannot start before a run of `own` has ended."""
    found, waiting, seen = {own.name}, [own], set()
    while waiting:
        one = waiting.pop()
        users = [*module.users[one.name]]
        for caller in module.callers[one.computation] if one.is_root else ():
            waiting.append(caller)
            ran = [i.name for i in module.computations[one.computation] if i.name in starts]
            if caller.opcode == "while" and ran:
                # It opens the next iteration.
                found.add(min(ran, key=lambda name: starts[name][0]))
        for user in users:
            if user.name in starts:
                found.add(user.name)
            elif user.name not in seen:
                seen.add(user.name)
                waiting.append(user)
    return found


def _runs(module: hlo.Module, events: Iterable[Event]) -> Iterator[_Run]:
    """An instruction that other threads finish has a short event, and a second one for its end.

    That comes late, since the thread first runs whatever has become ready. So the start of an
    instruction that needs the result is an end too.
    """
    begun: dict[str, list[Event]] = collections.defaultdict(list)
    ends: dict[str, list[float]] = collections.defaultdict(list)
    for event in sorted(events, key=lambda event: event.start):
        if event.name in module.instructions:
            begun[event.name].append(event)
        elif event.name.startswith(END):
            ends[event.name.removeprefix(END)].append(event.start)
    starts = {name: [event.start for event in own] for name, own in begun.items()}
    for name, own in begun.items():
        limits = [starts[f] for f in _followers(module, module.instructions[name], starts)]
        marks = ends[name] if len(ends[name]) == len(own) else [event.end for event in own]
        for event, mark in zip(own, marks, strict=True):
            later = (s[i] for s in limits if (i := bisect.bisect_right(s, event.start)) < len(s))
            yield _Run(*event, max(event.end, min([mark, *later])))


def times(module: hlo.Module, events: Iterable[Event]) -> dict[str, Time]:
    """Each moment counts once: instructions that overlap share it equally.

    A loop or a conditional gets only the moments in which no other instruction runs. Work that XLA
    has handed to other threads gets none while a custom call runs, since that takes them all.
    """
    runs = [*_runs(module, events)]
    # The time, whether a span opens or closes, and the instruction with whether it is handed over.
    edges: list[tuple[float, int, tuple[str, bool]]] = []
    for name, start, handed_over, end in runs:
        edges += [(start, 1, (name, False)), (handed_over, -1, (name, False))]
        edges += [(handed_over, 1, (name, True)), (end, -1, (name, True))]
    totals: dict[str, float] = collections.defaultdict(float)
    active: collections.Counter[tuple[str, bool]] = collections.Counter()
    before = 0.0
    for now, step, span in sorted(edges, key=lambda edge: (edge[0], -edge[1])):
        opcodes = {name: module.instructions[name].opcode for name, _ in active}
        working = [name for name, opcode in opcodes.items() if opcode not in hlo.CONTROL_FLOW]
        if "custom-call" in opcodes.values():
            working = [n for n in working if opcodes[n] == "custom-call" or (n, False) in active]
        sharing = working or [*opcodes][-1:]
        for own in sharing:
            totals[own] += (now - before) / len(sharing)
        active[span] += step
        if not active[span]:
            del active[span]
        before = now
    counts = collections.Counter(run.name for run in runs)
    return {name: Time(totals[name], count) for name, count in counts.items()}
