"""Draws the manual's charts and tables from the CPU races' results files.

Usage: python -m benchmarks.publish
"""

import json
import pathlib
import statistics
from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.figure import Figure

from benchmarks import report
from benchmarks.networks import table

_ROOT = pathlib.Path(__file__).parent.parent
_FILES = {"Convolutions": "convolution-results.json", "Other operators": "cpu-results.json"}
_INTRODUCTION = """# CPU results

Every row of the races. [CPU performance](performance.md) has the method and the means.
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


def _replace_table(docs: pathlib.Path, name: str, text: str) -> None:
    page, start, end = docs / "performance.md", f"<!-- {name} -->", f"<!-- /{name} -->"
    before, _, rest = page.read_text().partition(start)
    _, found, after = rest.partition(end)
    if not found:
        raise ValueError(f"{page} needs {start} and {end} around a table")
    page.write_text(f"{before}{start}\n\n{text}\n\n{end}{after}")


def publish_networks(results: pathlib.Path, docs: pathlib.Path) -> None:
    races = json.loads(results.read_text())["races"]
    _replace_table(docs, "networks", table.summary(races))
    _networks_chart(races).savefig(docs / "networks.png", dpi=110)


def main() -> None:
    folder, docs = _ROOT / "benchmarks", _ROOT / "docs"
    publish_networks(folder / "network-results.json", docs)
    results = {title: json.loads((folder / file).read_text()) for title, file in _FILES.items()}
    races = [race for result in results.values() for race in result["races"]]
    _replace_table(docs, "layers", report.summary(races))
    _layers_chart(races).savefig(docs / "performance.png", dpi=110)
    others = json.loads((folder / "other-network-results.json").read_text())
    _replace_table(docs, "other networks", table.summary(others["races"]))

    headline = json.loads((folder / "network-results.json").read_text())
    sections = {
        title: f"{report.setting(result)}\n\n{table.details(result['races'])}"
        for title, result in (("Networks", headline), ("Other networks", others))
    } | {title: report.details(result) for title, result in results.items()}
    text = "".join(f"\n## {title}\n\n{body}\n" for title, body in sections.items())
    (docs / "results.md").write_text(_INTRODUCTION + text)


if __name__ == "__main__":
    main()
