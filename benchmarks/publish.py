"""Draws the manual's tables and chart from the CPU race's results file.

Usage: python -m benchmarks.publish
"""

import json
import pathlib
from collections.abc import Sequence

from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import report

_ROOT = pathlib.Path(__file__).parent.parent
_RESULTS = "## Results\n"


def _chart(races: Sequence[report.Race]) -> Figure:
    """Channels-last only: a dot for each workload and mode that has a rival."""
    speeds = {
        (race["mode"], race["workload"]): speed
        for race in races
        if race["data_format"] == "channels_last"
        and (speed := report.speed(race, report.best_rival(race)))
    }
    names = list(dict.fromkeys(name for _, name in speeds))
    figure = Figure((8, 1 + 0.17 * len(names)), layout="constrained")
    axes = figure.subplots()
    for mode, marker in (("forward", "o"), ("train", "x")):
        rows = [row for row, name in enumerate(names) if (mode, name) in speeds]
        axes.plot([speeds[mode, names[row]] for row in rows], rows, marker, label=mode)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(names)), names, fontsize=8)
    axes.set(xlabel="our speed over the best rival's, channels-last", ylim=(len(names), -1))
    axes.grid(alpha=0.3)
    axes.legend(loc="center right")
    return figure


def main() -> None:
    results = json.loads((_ROOT / "benchmarks/cpu-results.json").read_text())
    _chart(results["races"]).savefig(_ROOT / "docs/performance.png", dpi=100)
    page = _ROOT / "docs/performance.md"
    prose = page.read_text().partition(_RESULTS)[0]
    page.write_text(f"{prose}{_RESULTS}\n{report.markdown(results)}\n")


if __name__ == "__main__":
    main()
