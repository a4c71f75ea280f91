"""Draws the manual's charts and tables from the CPU races' results files.

Usage: python -m benchmarks.publish
"""

import json
import pathlib
import re
import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.networks import table

_ROOT = pathlib.Path(__file__).parent.parent
_FILES = {"Convolutions": "convolution-results.json", "Other operators": "cpu-results.json"}
_START, _END = "<!-- networks -->", "<!-- /networks -->"
_INTRODUCTION = """# CPU results

Every row of the race. [CPU performance](performance.md) has the method and the means.
"""


def _layers_chart(races: Sequence[report.Race]) -> Figure:
    """Channels-last only: a dot for each workload, and a bar at each geometric mean."""
    kinds = report.speeds(race for race in races if race["data_format"] == "channels_last")
    figure = Figure((8, 0.9 + 0.42 * len(kinds)), layout="constrained")
    axes = figure.subplots()
    for mode, shift, color in (("forward", -0.17, "tab:blue"), ("train", 0.17, "tab:orange")):
        rows = [columns.get(f"{mode}, channels_last", []) for columns in kinds.values()]
        places = np.arange(len(rows)) + shift
        heights = np.repeat(places, [*map(len, rows)])
        axes.scatter(np.concatenate(rows), heights, 16, color, alpha=0.55, lw=0, label=mode)
        means = [statistics.geometric_mean(row) if row else np.nan for row in rows]
        axes.vlines(means, places - 0.16, places + 0.16, color, linewidth=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(kinds)), list(kinds))
    axes.set_xlabel("speed over the best of PyTorch, ONNX Runtime and OpenVINO")
    axes.set_ylim(len(kinds) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
    axes.legend(loc="lower right")
    return figure


def _networks_chart(races: Sequence[report.Race]) -> Figure:
    """For each network, a bar for each mode and batch."""
    columns = table.speeds(races)
    names = list(dict.fromkeys(race["workload"] for race in races))
    figure = Figure((8, 1.2 + len(names) * (0.15 + 0.16 * len(columns))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(columns)
    for number, (heading, speeds) in enumerate(columns.items()):
        places = [names.index(name) - 0.4 + (number + 0.5) * height for name in speeds]
        bars = axes.barh(places, list(speeds.values()), height, label=heading)
        axes.bar_label(bars, fmt=report.format_ratio, padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=1)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("speed over the best of PyTorch, ONNX Runtime and OpenVINO")
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.08)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    return figure


def publish_networks(results: pathlib.Path, docs: pathlib.Path) -> None:
    races = json.loads(results.read_text())["races"]
    page = docs / "performance.md"
    before, _, rest = page.read_text().partition(_START)
    _, found, after = rest.partition(_END)
    if not found:
        raise ValueError(f"{page} needs {_START} and {_END} around the networks' table")
    _networks_chart(races).savefig(docs / "networks.png", dpi=110)
    page.write_text(f"{before}{_START}\n\n{table.summary(races)}\n\n{_END}{after}")


def _publish_layers() -> None:
    results = {t: json.loads((_ROOT / "benchmarks" / f).read_text()) for t, f in _FILES.items()}
    races = [race for result in results.values() for race in result["races"]]
    _layers_chart(races).savefig(_ROOT / "docs/performance.png", dpi=110)
    sections = [f"\n## {title}\n\n{report.details(result)}\n" for title, result in results.items()]
    (_ROOT / "docs/results.md").write_text(_INTRODUCTION + "".join(sections))
    page = _ROOT / "docs/performance.md"
    page.write_text(re.sub(r"(?m)^\| work .*(\n\|.*)*", report.summary(races), page.read_text()))


def main() -> None:
    _publish_layers()
    publish_networks(_ROOT / "benchmarks/network-results.json", _ROOT / "docs")


if __name__ == "__main__":
    main()
