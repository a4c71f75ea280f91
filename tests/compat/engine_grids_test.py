"""Paddle-Lite's and MNN's operator tests: a seeded sample of each grid, or the whole grids.

`JAXKERNELS_WHOLE_GRIDS=DIR` runs the whole grids, one test for each shard. A shard that passes
writes its result to DIR, and is skipped from then on.
"""

import functools
import itertools
import json
import os
import pathlib
import random
import sys
import tempfile
import types

import engine_grids as grids
import engine_shards
import numpy as np
import support
from absl.testing import absltest, parameterized

_RESULTS = os.environ.get("JAXKERNELS_WHOLE_GRIDS")
_EACH_GRID = [(grid.name, grid) for grid in grids.GRIDS]
_CANDIDATES = 100


def _pairs(point):
    return set(itertools.combinations(vars(point).items(), 2))


def _all_pairs(grid):
    return [
        pair
        for names in itertools.combinations(grid.options, 2)
        for pair in itertools.product(*([(n, v) for v in grid.options[n]] for n in names))
    ]


@functools.cache
def _sample(grid):
    """Points that can run, chosen greedily to cover every pair of option values."""
    rng, covered, points = random.Random(0), set(), []
    for pair in _all_pairs(grid):
        if pair in covered:
            continue
        draws = (
            types.SimpleNamespace(
                **{n: rng.choice(v) for n, v in grid.options.items()} | dict(pair)
            )
            for _ in range(_CANDIDATES)
        )
        if candidates := [point for point in draws if not grid.skip(point)]:
            points.append(max(candidates, key=lambda point: len(_pairs(point) - covered)))
            covered |= _pairs(points[-1])
    return points


@absltest.skipIf(_RESULTS, "The whole grids run instead.")
class SampleTest(support.TestCase):
    @parameterized.named_parameters(
        (f"{grid.name}_{index:02}", grid, point)
        for grid in grids.GRIDS
        for index, point in enumerate(_sample(grid))
    )
    def test_point(self, grid, point):
        arrays, attributes = grid.case(point)
        error, passed = grid.judge(np.asarray(grid.run(**arrays, **attributes)), arrays, attributes)
        self.assertTrue(passed, f"{point}: error {error}")

    @parameterized.named_parameters(_EACH_GRID)
    def test_covers_every_pair_that_can_run(self, grid):
        covered = set().union(*map(_pairs, _sample(grid)))
        for pair in set(_all_pairs(grid)) - covered:
            others = {name: grid.options[name] for name in grid.options.keys() - dict(pair).keys()}
            self.assertTrue(all(map(grid.skip, grids.product(others, **dict(pair)))), pair)

    @parameterized.named_parameters(_EACH_GRID)
    def test_a_small_error_fails_the_point(self, grid):
        arrays, attributes = grid.case(_sample(grid)[0])
        result = np.array(grid.run(**arrays, **attributes))
        # Four units in the last place of a 16-bit type, or twice what sums may lose.
        rounding = support.TOLERANCES[result.dtype.name].rounding
        result.flat[-1] += max(8 * rounding, 2e-5) * max(float(abs(result).max()), 1)
        self.assertFalse(grid.judge(result, arrays, attributes)[1])

    def test_a_shard_counts_every_point_and_is_reported(self):
        summary, failures = engine_shards.run(grids.CONV3D, "conv3d_00")
        self.assertEmpty(failures)
        directory = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        (directory / "conv3d_00.json").write_text(json.dumps(summary))
        report = engine_shards.report(directory)
        # Of 27 kernels, only 1x1x1 fits this shard's input.
        self.assertIn(f"| conv3d, float32 | 128 | {26 * 128:,} kernel larger than its", report)
        self.assertIn("UNFINISHED: conv3d, 1 of 48 shards", report)


if _RESULTS:

    class WholeTest(support.TestCase):
        @classmethod
        def tearDownClass(cls):
            print(f"\n{engine_shards.report(pathlib.Path(_RESULTS))}", file=sys.stderr)
            super().tearDownClass()

        @parameterized.named_parameters(
            (name, grid, name) for grid in grids.GRIDS for name in engine_shards.shards(grid)
        )
        def test_shard(self, grid, name):
            path = pathlib.Path(_RESULTS, f"{name}.json")
            if path.exists():
                self.skipTest(f"{path} holds the result.")
            path.parent.mkdir(parents=True, exist_ok=True)
            summary, failures = engine_shards.run(grid, name)
            self.assertEmpty(failures)
            path.write_text(json.dumps(summary))


if __name__ == "__main__":
    absltest.main()
