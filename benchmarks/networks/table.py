"""The results of the network race, as tables."""

import statistics
from collections.abc import Sequence

from benchmarks import report
from jaxkernels.bench import _table


def heading(race: report.Race) -> str:
    return "training" if race["mode"] == "train" else f"inference, batch {race['input'][0]}"


def speeds(races: Sequence[report.Race]) -> dict[str, dict[str, float]]:
    """Our speed over the best rival, for each mode and batch, and each network."""
    found: dict[str, dict[str, float]] = {}
    for race in races:
        if ratio := report.speed(race, report.best_rival(race)):
            found.setdefault(heading(race), {})[race["workload"]] = ratio
    return found


def summary(races: Sequence[report.Race]) -> str:
    """Our speed over the best rival, with that over plain JAX in brackets, and their means."""

    def cell(races: Sequence[report.Race]) -> str:
        def mean(ratios: Sequence[float | None]) -> str:
            complete = ratios and None not in ratios
            return report.format_ratio(statistics.geometric_mean(ratios) if complete else None)

        over_rival = mean([report.speed(race, report.best_rival(race)) for race in races])
        over_plain = mean([report.speed(race, report.PLAIN) for race in races])
        return over_rival if over_plain == "-" else f"{over_rival} ({over_plain})"

    def row(name: str, shape: Sequence[int], own: Sequence[report.Race]) -> dict[str, str]:
        cells = {h: cell([r for r in own if heading(r) == h]) for h in map(heading, races)}
        return {"network": name, "input": "x".join(map(str, shape)), **cells}

    shapes = {race["workload"]: race["input"][1:] for race in races}
    rows = [row(n, shape, [r for r in races if r["workload"] == n]) for n, shape in shapes.items()]
    return _table.markdown([*rows, row("geometric mean", (), races)])


def details(races: Sequence[report.Race]) -> str:
    return _table.markdown(
        [
            {
                "network": race["workload"],
                "mode": heading(race),
                "ms": f"{race['ms'][report.OURS]:.1f}",
                "best rival": report.best_rival(race) or "-",
                "over it": report.format_ratio(report.speed(race, report.best_rival(race))),
                "over plain JAX": report.format_ratio(report.speed(race, report.PLAIN)),
                "compile s": f"{race['compile_s']:.1f}",
                "temp MB": _megabytes(race["temporary_bytes"].get(report.OURS)),
                "plain JAX's": _megabytes(race["temporary_bytes"].get(report.PLAIN)),
            }
            for race in races
        ]
    )


def _megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.0f}"
