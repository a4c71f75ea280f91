"""Writes the README's headline and the manual's charts and tables from the races' results.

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
from benchmarks.networks import table, workloads

_ROOT = pathlib.Path(__file__).parent.parent
_LAYER_FILES = ("convolution-results.json", "cpu-results.json")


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
    figure = Figure((8, 1.2 + len(names) * (0.06 + 0.12 * len(columns))), layout="constrained")
    axes = figure.subplots()
    height = 0.8 / len(columns)
    for number, (heading, speeds) in enumerate(columns.items()):
        places = [names.index(name) - 0.4 + (number + 0.5) * height for name in speeds]
        bars = axes.barh(places, list(speeds.values()), height, label=heading)
        axes.bar_label(bars, fmt=report.format_ratio, padding=3, fontsize=7)
    axes.axvline(1, color="black", linewidth=1)
    axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.set_yticks(range(len(names)), names)
    axes.set_xlabel("speed over the best of PyTorch, ONNX Runtime, OpenVINO and MNN")
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.08)
    figure.legend(loc="outside upper center", ncols=len(columns), frameon=False)
    return figure


def _narrow_chart(races: Sequence[report.Race]) -> Figure:
    """A dot for each inference race of each library, and a large one at its geometric means."""
    points: dict[tuple[str, str], list[tuple[float, float]]] = {}
    for race in (race for race in races if race["mode"] == "forward"):
        # Each library counts once, at its fastest.
        slowest_first = sorted(race["error"], key=race["ms"].get, reverse=True)
        for library, name in {"PyTorch" if "torch" in n else n: n for n in slowest_first}.items():
            # A logarithmic axis has no place for a layer that stayed exact.
            error = max(race["error"][name], 1e-7)
            speed = race["ms"][report.OURS_EXACT] / race["ms"][name]
            points.setdefault((library, race["precision"]), []).append((error, speed))
    figure = Figure((8, 4.5), layout="constrained")
    axes = figure.subplots()
    libraries = sorted({library for library, _ in points}, key=lambda n: (n != report.OURS, n))
    for (library, precision), own in sorted(points.items()):
        style = {"c": f"C{libraries.index(library)}", "marker": "s" if precision == "int8" else "o"}
        errors, speeds = zip(*own, strict=True)
        axes.scatter(errors, speeds, 16, alpha=0.45, lw=0, **style)
        means = map(statistics.geometric_mean, (errors, speeds))
        axes.scatter(*means, 130, edgecolors="black", label=f"{library}, {precision}", **style)
    axes.axhline(1, color="black", linewidth=1)
    axes.set(xscale="log", xlabel="relative L2 error from float32", ylabel="speed over our float32")
    axes.set_ylim(bottom=0)
    axes.yaxis.set_major_formatter(ticker.StrMethodFormatter("{x:g}x"))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False, labelspacing=1)
    return figure


def _replace(root: pathlib.Path, name: str, text: str) -> None:
    """Puts the text between its markers, in whichever pages have them."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    pages = [
        p for p in (*root.glob("README.md"), *root.glob("docs/*.md")) if start in p.read_text()
    ]
    if not pages or not all(end in page.read_text() for page in pages):
        raise ValueError(f"the README or a page of {root / 'docs'} needs {start} and then {end}")
    for page in pages:
        before, _, rest = page.read_text().partition(start)
        page.write_text(f"{before}{start}\n\n{text}\n\n{end}{rest.partition(end)[2]}")


def _setting(results: report.Race) -> str:
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in results["versions"].items())
    return (
        f"{machine['cores']} cores of {machine['cpu']} (family {machine['family']}, model "
        f"{machine['model']}), with {', '.join(machine['instructions'])}.\nVersions: {versions}."
    )


def publish_networks(file: pathlib.Path, root: pathlib.Path) -> None:
    results = json.loads(file.read_text())
    order = list(workloads.NETWORKS)
    races = sorted(results["races"], key=lambda r: (order.index(r["workload"]), table.heading(r)))
    _replace(root, "machine", _setting(results))
    _replace(root, "left out", table.left_out(races))
    if exact := [race for race in races if race["precision"] == "float32"]:
        _replace(root, "headline", table.headline(exact))
        _networks_chart(exact).savefig(root / "docs/networks.png", dpi=110)
    for suite, names in workloads.SUITES.items():
        if own := [race for race in exact if race["workload"] in names]:
            _replace(root, suite, table.summary(own))
    if narrow := [race for race in races if race["precision"] != "float32"]:
        _narrow_chart(narrow).savefig(root / "docs/narrow.png", dpi=110)
    for precision in {race["precision"] for race in narrow}:
        _replace(root, precision, table.summary([r for r in narrow if r["precision"] == precision]))


def _races(*files: str) -> list[report.Race]:
    paths = (_ROOT / "benchmarks" / file for file in files)
    return [race for path in paths for race in json.loads(path.read_text())["races"]]


def main() -> None:
    publish_networks(_ROOT / "benchmarks/network-results.json", _ROOT)
    _replace(_ROOT, "plain", report.plain_summary(_races("plain-results.json")))
    layers = _races(*_LAYER_FILES)
    _replace(_ROOT, "layers", report.summary(layers))
    _layers_chart(layers).savefig(_ROOT / "docs/performance.png", dpi=110)


if __name__ == "__main__":
    main()
