"""Tables from the results of the CPU race."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from jaxkernels.bench import _table

OURS, PLAIN = JAX = ("jaxkernels", "plain JAX")

Race = Mapping[str, Any]


def best_rival(race: Race) -> str | None:
    """The fastest contestant outside JAX."""
    return min(race["ms"].keys() - JAX, key=race["ms"].get, default=None)


def speed(race: Race, other: str | None) -> float | None:
    """Our speed over another contestant's."""
    return race["ms"][other] / race["ms"][OURS] if other in race["ms"] else None


def progress(race: Race) -> str:
    times = ", ".join(f"{name} {ms:.2f}" for name, ms in race["ms"].items())
    ratio = _ratio(speed(race, best_rival(race)))
    return f"{race['workload']}, {race['mode']}, {race['data_format']}: {ratio} ({times})"


def markdown(results: Mapping[str, Any]) -> str:
    machine, races = results["machine"], results["races"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    sections = [
        f"`{results['command']}`",
        f"{machine['cores']} cores of {machine['cpu']}: matmul {machine['matmul_gflops']:.0f} "
        f"GFLOP/s, copy {machine['copy_gb_per_s']:.0f} GB/s. {versions}.",
    ]
    groups: dict[str, list[Race]] = {}
    for race in races:
        groups.setdefault(f"{race['mode']}, {race['data_format']}", []).append(race)
    if summary := [row for title, group in groups.items() for row in _summary(title, group)]:
        sections.append(_table.markdown(summary))
    for title, group in groups.items():
        rows = [_cells(race, machine) for race in group]
        sections += [f"### {title.capitalize()}", _table.markdown(rows)]
    return "\n\n".join(sections)


def _summary(title: str, races: Sequence[Race]) -> list[dict[str, str]]:
    # torchvision trains so slowly that it would flatter the mean.
    fair = [r for r in races if (r["mode"], best_rival(r)) != ("train", "torchvision")]
    rows = []
    suites = list(dict.fromkeys(race["suite"] for race in races))
    for suite in suites + ["all"] * (len(suites) > 1):
        speeds = {
            race["workload"]: ratio
            for race in fair
            if suite in ("all", race["suite"]) and (ratio := speed(race, best_rival(race)))
        }
        if speeds:
            weakest = min(speeds, key=speeds.__getitem__)
            rows.append(
                {
                    "race": title,
                    "suite": suite,
                    "geometric mean": _ratio(statistics.geometric_mean(speeds.values())),
                    "weakest": f"{_ratio(speeds[weakest])}, {weakest}",
                }
            )
    return rows


def _cells(race: Race, machine: Mapping[str, Any]) -> dict[str, str]:
    ms, rival = race["ms"][OURS], best_rival(race)
    shares = {
        "matmul": (race["operations"] or 0) / ms / 1e6 / machine["matmul_gflops"],
        "copy": race["moved_bytes"] / ms / 1e6 / machine["copy_gb_per_s"],
    }
    bound = max(shares, key=shares.__getitem__)
    return {
        "workload": race["workload"],
        "ms": f"{ms:.3g}",
        "best rival": rival or "-",
        "over it": _ratio(speed(race, rival)),
        "over plain JAX": _ratio(speed(race, PLAIN)),
        "share of machine": f"{shares[bound]:.0%} {bound}",
        "compile s": f"{race['compile_s']:.1f}",
        "temp MB": f"{race['temporary_bytes'] / 1e6:.0f}",
    }


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
