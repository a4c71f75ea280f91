"""Tables from the results of the CPU race."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxkernels.bench import _table, _workload

# The last is what we are compared with in a narrow type.
OURS, PLAIN, OURS_EXACT = JAX = ("jaxkernels", "plain JAX", "jaxkernels float32")

_CONVOLUTIONS = {
    "layers": "layers of published networks",
    "half": "layers in bfloat16",
    "cliffs": "unusual convolutions",
}

Race = Mapping[str, Any]


def best_rival(race: Race) -> str | None:
    """The fastest contestant outside JAX."""
    return min(race["ms"].keys() - JAX, key=race["ms"].get, default=None)


def speed(race: Race, other: str | None) -> float | None:
    """Our speed over another contestant's."""
    return race["ms"][other] / race["ms"][OURS] if other in race["ms"] else None


def lead(race: Race) -> float | None:
    """Our speed over the best rival's."""
    return speed(race, best_rival(race))


def standing(race: Race) -> str:
    """Our lead, everyone's milliseconds, and who was left out."""
    times = ", ".join(f"{name} {ms:.2f}" for name, ms in race["ms"].items())
    notes = "".join(f"\n  without {n}: {why}" for n, why in race.get("left_out", {}).items())
    return f"{format_ratio(lead(race) or speed(race, PLAIN))} ({times}){notes}"


def cells(race: Race) -> dict[str, str]:
    """Those that every table of races against rivals has."""
    return {
        "ms": f"{race['ms'][OURS]:.4g}",
        "best rival": best_rival(race) or "-",
        "over it": format_ratio(lead(race)),
        "compile s": f"{race['compile_s']:.1f}",
    }


def kind(race: Race) -> str:
    """The row of the summary that a race counts in."""
    operator = race["operator"]
    if operator.startswith("deform_conv"):
        return "deformable convolution"
    if operator.startswith("conv"):
        return _CONVOLUTIONS.get(race["suite"], "other convolutions")
    if "pool" in operator:
        return "pooling"
    if operator == "interpolate":
        return "resizing"
    return "activations" if operator in _workload.ACTIVATIONS else "sampling"


def speeds(races: Iterable[Race]) -> dict[str, dict[str, list[float]]]:
    """Our speeds over the best rival, for each kind of work and each mode and data format."""
    found: dict[str, dict[str, list[float]]] = {}
    for race in races:
        if ratio := lead(race):
            found.setdefault(kind(race), {}).setdefault(_heading(race), []).append(ratio)
    return found


def _heading(race: Race) -> str:
    return f"{race['mode']}, {race['data_format']}"


def mean_and_weakest(ratios: Sequence[float]) -> str:
    return f"{format_ratio(statistics.geometric_mean(ratios))} ({format_ratio(min(ratios))})"


def plain_summary(races: Sequence[Race]) -> str:
    """Our speed over plain JAX's for each kind of drawn layer and each type, and the weakest."""

    def cell(kind: str, dtype: str) -> str:
        ratios = [speed(r, PLAIN) for r in races if (r["kind"], r["type"]) == (kind, dtype)]
        return mean_and_weakest(ratios) if ratios else "-"

    kinds, types = (sorted({race[key] for race in races}) for key in ("kind", "type"))
    return _table.markdown([{"layer": k} | {t: cell(k, t) for t in types} for k in kinds])


def summary(races: Sequence[Race]) -> str:
    """A table of geometric means, each with its weakest row in brackets."""
    headings = dict.fromkeys(map(_heading, races))
    rows = [
        {"work": name}
        | {h: mean_and_weakest(columns[h]) if h in columns else "-" for h in headings}
        for name, columns in speeds(races).items()
    ]
    return _table.markdown(rows) if rows else ""


def details(races: Sequence[Race]) -> str:
    rows = [
        {
            "workload": race["workload"],
            "mode": _heading(race),
            **cells(race),
            "over plain JAX": format_ratio(speed(race, PLAIN)),
            "temp MB": megabytes(race["temporary_bytes"]),
        }
        for race in races
    ]
    return _table.markdown(rows)


def megabytes(size: int | None) -> str:
    return "-" if size is None else f"{size / 1e6:.2f}"


def format_ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x" if value < 10 else f"{value:.0f}x"
