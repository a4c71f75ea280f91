"""What every library's entry in a race looks like, and how entries are compared."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments
from jaxkernels.bench._workload import Arrays, Workload


@dataclasses.dataclass(frozen=True)
class Task:
    """`arrays` and `cotangent` are channels-first and 32 bits wide, whatever the race's format."""

    workload: Workload
    arrays: Arrays
    # None when only the forward pass is raced.
    cotangent: npt.NDArray[Any] | None
    output_shape: tuple[int, ...]

    @property
    def rank(self) -> int:
        return len(self.output_shape) - 2

    @property
    def layouts(self) -> tuple[str, ...]:
        """A channels-last race allows a rival its better layout."""
        return (
            ("first",)
            if self.workload.channels_first or "x" not in self.arrays
            else ("first", "last")
        )

    def per_axis(self, option: str, default: int) -> tuple[int, ...]:
        value = self.workload.options.get(option, default)
        return arguments.integers(option, value, self.rank, minimum=None)


@dataclasses.dataclass(frozen=True)
class Contestant:
    """`run` is timed. `results` turns what it returns into channels-first arrays, by name.

    The output is `"y"`, and each gradient has its argument's name.
    """

    name: str
    run: Callable[[], Any]
    results: Callable[[Any], dict[str, Any]]


def check_agreement(
    field: Sequence[Contestant], allowed: Callable[[str], float]
) -> dict[str, float]:
    """Each contestant's distance from the first. A race between different results would be void."""
    ours = field[0].results(field[0].run())
    return {entry.name: checked_distance(entry, ours, allowed) for entry in field[1:]}


def checked_distance(
    entry: Contestant,
    ours: dict[str, Any],
    allowed: Callable[[str], float],
    floor: Callable[[str, dict[str, Any]], float] = lambda name, results: 0,
) -> float:
    """The largest distance among the results of one run, which it refuses beyond `allowed`.

    That is a share of a result's mean magnitude, or of its `floor` among ours if that is larger.
    """
    theirs = entry.results(entry.run())
    found = {key: distance(theirs[key], ours[key], floor(key, ours)) for key in ours}
    for key, value in found.items():
        if not value <= allowed(key):
            raise AssertionError(f"{entry.name}'s {key} differs from ours by {value:.1e}")
    return max(found.values())


def distance(theirs: Any, ours: Any, floor: float = 0) -> float:
    """In norm, because a rounding may move a sample across a pixel, and its gradient with it."""
    theirs, ours = (np.asarray(array, np.float32) for array in (theirs, ours))
    if theirs.shape != ours.shape:
        return math.inf
    difference, scale = magnitude(theirs - ours), max(magnitude(ours), floor)
    return difference and (difference / scale if scale else math.inf)


def magnitude(array: Any) -> float:
    return float(np.abs(array).mean(dtype=np.float64))
