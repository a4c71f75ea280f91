"""Runs the whole of a grid in shards, and adds up the shards' results.

Nearly all the cost is compilation, so the variants of a program are traced into one outer jit, and
LLVM optimises only the programs whose arrays are large.
"""

import collections
import functools
import json
import sys

import engine_grids as grids
import jax
import numpy as np


def shards(grid):
    """Each shard's name, and the option values that it fixes."""
    points = grids.product(grid.shards)
    return {f"{grid.name}_{index:02}": vars(point) for index, point in enumerate(points)}


@functools.cache
def _outer_jit(grid):
    def program(calls, arrays):
        return [
            grid.run(**{name: arrays[slot] for name, slot in slots}, **dict(attributes))
            for slots, attributes in calls
        ]

    options = {"xla_cpu_parallel_codegen_split_count": 1}
    if not grid.large_arrays:
        options |= {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
    if jax.__version_info__ < (0, 11):
        # The older emitters compile several times faster. Later versions have dropped the switch.
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(program, static_argnums=0, compiler_options=options)


def _run_together(grid, cases):
    """The result of each case. An array that several use goes in once, so XLA merges their work."""
    unique = {id(array): array for arrays, _ in cases for array in arrays.values()}
    slots = {key: slot for slot, key in enumerate(unique)}
    calls = tuple(
        (tuple((name, slots[id(a)]) for name, a in arrays.items()), tuple(attributes.items()))
        for arrays, attributes in cases
    )
    return _outer_jit(grid)(calls, list(unique.values()))


def _run_apart(grid, cases):
    before = jax.config.jax_optimization_level
    jax.config.update("jax_optimization_level", "O0")
    try:
        return [grid.run(**arrays, **attributes) for arrays, attributes in cases]
    finally:
        jax.config.update("jax_optimization_level", before)


def run(grid, name):
    """One shard's summary, and the points that failed."""
    fixed = shards(grid)[name]
    skipped, errors, failures = collections.Counter(), [], []
    programs = list(grids.product(grid.programs, **fixed))
    for done, program in enumerate(programs, start=1):
        points = []
        for point in grids.product(grid.variants, **vars(program)):
            if reason := grid.skip(point) or grid.skip_in_whole(point):
                skipped[reason] += 1
            else:
                points.append(point)
        if not points:
            continue
        cases = [grid.case(point) for point in points]
        results = (_run_apart if grid.few_programs else _run_together)(grid, cases)
        for point, case, result in zip(points, cases, results, strict=True):
            error, passed = grid.judge(np.asarray(result), *case)
            errors.append(error)
            if not passed:
                failures.append(f"{vars(point)}: error {error}")
        print(f"{name}: {done / len(programs):4.0%}, {len(errors)} points", file=sys.stderr)
    jax.clear_caches()
    summary = {
        "row": grid.name + grid.row(programs[0]),
        "run": len(errors),
        "skipped": dict(skipped),
        "largest_error": max(errors, default=0.0),
    }
    return summary, failures


def report(directory):
    """A Markdown table of the results in `directory`, and a line for each unfinished grid."""
    rows, unfinished = collections.defaultdict(list), []
    for grid in grids.GRIDS:
        paths = [directory / f"{name}.json" for name in shards(grid)]
        summaries = [json.loads(path.read_text()) for path in paths if path.exists()]
        for summary in summaries:
            rows[summary["row"]].append(summary)
        if len(summaries) < len(paths):
            unfinished.append(f"UNFINISHED: {grid.name}, {len(summaries)} of {len(paths)} shards")
    lines = ["| Grid | Points run | Points skipped | Largest error |", "|---|---|---|---|"]
    for row, summaries in rows.items():
        skipped = sum((collections.Counter(s["skipped"]) for s in summaries), collections.Counter())
        reasons = "; ".join(f"{count:,} {reason}" for reason, count in sorted(skipped.items()))
        count, error = sum(s["run"] for s in summaries), max(s["largest_error"] for s in summaries)
        lines.append(f"| {row} | {count:,} | {reasons or 0} | {error:.3g} |")
    return "\n".join(lines + unfinished)
