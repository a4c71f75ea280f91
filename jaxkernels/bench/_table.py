"""Results as a table of text."""

from collections.abc import Mapping, Sequence
from typing import Any


def markdown(rows: Sequence[Mapping[str, str]]) -> str:
    """Aligned columns, which also read as a Markdown table."""
    widths = {name: max(len(name), *(len(row[name]) for row in rows)) for name in rows[0]}
    header = [{name: name for name in widths}, {name: "-" * n for name, n in widths.items()}]
    return "\n".join(
        "| " + " | ".join(row[name].ljust(width) for name, width in widths.items()) + " |"
        for row in (*header, *rows)
    )


def cells(result: Mapping[str, Any]) -> dict[str, str]:
    rate = f"{result['gops']:.1f} GOPS" if result["gops"] else f"{result['gb_per_s']:.1f} GB/s"
    errors = {"error": result["error"]}
    if result["backward"]:
        errors["gradient error"] = result["gradient_error"]
    return {
        "operator": result["operator"],
        "input": "x".join(map(str, next(iter(result["shapes"].values())))),
        "backend": result["backend"],
        "compile s": f"{result['compile_s']:.2f}",
        "mean ms": f"{result['mean_ms']:.3f}",
        "min ms": f"{result['min_ms']:.3f}",
        "rate": rate,
        "temp MB": f"{result['temporary_bytes'] / 1e6:.1f}",
        **{name: "-" if error is None else f"{error:.1e}" for name, error in errors.items()},
        "check": {True: "ok", False: "FAILED", None: "-"}[result["passed"]],
    }
