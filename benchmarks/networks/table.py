"""The results of the network race, as tables."""

import statistics
from collections.abc import Callable, Sequence

from benchmarks import report
from jaxkernels.bench import _table


def heading(race: report.Race) -> str:
    work = "training" if race["mode"] == "train" else f"inference, batch {race['input'][0]}"
    return work if race["precision"] == "float32" else f"{race['precision']} {work}"


def speeds(races: Sequence[report.Race]) -> dict[str, dict[str, float]]:
    """Our speed over the best rival, for each mode and batch, and each network."""
    found: dict[str, dict[str, float]] = {}
    for race in races:
        if ratio := report.lead(race):
            found.setdefault(heading(race), {})[race["workload"]] = ratio
    return found


def summary(races: Sequence[report.Race]) -> str:
    """Our speed over the best rival, with its mean and its weakest.

    In brackets is our speed over plain JAX, or in a narrow type over our own float32.
    """

    def cell(races: Sequence[report.Race], combine: Callable[..., float]) -> str:
        def mean(ratios: Sequence[float | None]) -> str:
            complete = ratios and None not in ratios
            return report.format_ratio(combine(ratios) if complete else None)

        over_rival = mean([report.lead(race) for race in races])
        over_plain = mean([_over_baseline(race) for race in races])
        return over_rival if over_plain == "-" else f"{over_rival} ({over_plain})"

    def row(
        name: str,
        shape: Sequence[int],
        own: Sequence[report.Race],
        combine: Callable[..., float] = statistics.geometric_mean,
    ) -> dict[str, str]:
        cells = {
            h: cell([r for r in own if heading(r) == h], combine)
            for h in sorted(set(map(heading, races)))
        }
        return {"network": name, "input": "x".join(map(str, shape)), **cells}

    shapes = {race["workload"]: race["input"][1:] for race in races}
    rows = [row(n, shape, [r for r in races if r["workload"] == n]) for n, shape in shapes.items()]
    return _table.markdown(
        [*rows, row("geometric mean", (), races), row("weakest", (), races, min)]
    )


def details(races: Sequence[report.Race]) -> str:
    rows = [
        {
            "network": race["workload"],
            "mode": heading(race),
            **report.cells(race),
            "over plain JAX or float32": report.format_ratio(_over_baseline(race)),
            "error": _error(race, report.OURS),
            "rival's": _error(race, report.best_rival(race)),
            "temp MB": report.megabytes(race["temporary_bytes"].get(report.OURS)),
            "plain JAX's": report.megabytes(race["temporary_bytes"].get(report.PLAIN)),
        }
        for race in races
    ]
    return _table.markdown(rows)


def _over_baseline(race: report.Race) -> float | None:
    return report.speed(race, report.PLAIN if race["precision"] == "float32" else report.OURS_EXACT)


def _error(race: report.Race, name: str | None) -> str:
    return f"{race['error'][name]:.2g}" if name in race.get("error", ()) else "-"


def headline(races: Sequence[report.Race]) -> str:
    """Sentences with the geometric mean and the weakest of all these races."""
    sentences = []
    for mode, work, rival in (
        ("forward", "run", "the best of PyTorch, ONNX Runtime, OpenVINO and MNN"),
        ("train", "train", "PyTorch"),
    ):
        own = [race for race in races if race["mode"] == mode and report.lead(race)]
        if ratios := sorted((report.lead(race), race["workload"]) for race in own):
            mean = report.format_ratio(statistics.geometric_mean(ratio for ratio, _ in ratios))
            sentences.append(
                f"{len({name for _, name in ratios})} unedited networks {work} **{mean} as fast as "
                f"{rival}**,\nin the geometric mean. The weakest, {ratios[0][1]}, is at "
                f"{report.format_ratio(ratios[0][0])}."
            )
    return "\n".join(sentences)


def left_out(races: Sequence[report.Race]) -> str:
    """The rivals that could not take part in a race, and why."""
    rows = [
        {"network": race["workload"], "mode": heading(race), "left out": name}
        | {"reason": " ".join(reason.replace("|", " ").split())[:100]}
        for race in races
        for name, reason in race["left_out"].items()
    ]
    return _table.markdown(rows) if rows else "No rival was left out of a race."
