"""What every library's entry in the race looks like."""

import dataclasses
from collections.abc import Callable
from typing import Any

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
