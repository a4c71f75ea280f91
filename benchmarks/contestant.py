"""What every library's entry in a race looks like, and how entries are compared."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import numpy.typing as npt

from jaxkernels._src import arguments
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import Arrays, Workload


def for_rivals(workload: Workload, name: str, array: Any) -> Any:
    """One of our arguments or results, channels-first and of a type that every library reads."""
    array = np.asarray(array)
    array = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    stays = workload.channels_first or "x" not in workload.shapes
    return array if stays else _workload.to_channels_first(name, array)


@dataclasses.dataclass(frozen=True)
class Task:
    """`arrays` and `cotangent` are channels-first, whatever the race's format."""

    workload: Workload
    arrays: Arrays
    # None when only the forward pass is raced.
    cotangent: npt.NDArray[Any] | None
    output_shape: tuple[int, ...]

    @classmethod
    def of(cls, workload: Workload, arrays: Arrays | None = None, cotangent: Any = None) -> "Task":
        """From arrays in the workload's own format."""
        y = jax.tree.leaves(jax.eval_shape(workload.forward(), workload.types()))[0]
        return cls(
            workload,
            {name: for_rivals(workload, name, arrays[name]) for name in workload.shapes if arrays},
            None if cotangent is None else for_rivals(workload, "y", cotangent),
            for_rivals(workload, "y", np.empty(y.shape, np.float32)).shape,
        )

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
