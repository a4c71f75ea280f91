"""Keeps the samples and their exact results in a temporary file, and measures errors on them."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple

import jax
import numpy as np

from jaxkernels._src.accelerate import prepared, tracing
from jaxkernels._src.accelerate.packed import Packer
from jaxkernels._src.accelerate.quantize import nans, replay
from jaxkernels._src.accelerate.quantize.networks import Network
from jaxkernels._src.accelerate.rewrite import rewrite
from jaxkernels._src.graph.equations import type_of


class Sample(NamedTuple):
    # The number of the network that was traced for its shapes.
    network: int
    arrays: list[Any]
    results: list[Any]


class Samples:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count = file, 0

    def append(self, sample: Sample) -> None:
        pickle.dump(sample, self._file)
        self._count += 1

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        self._file.seek(0)
        return (pickle.load(self._file) for _ in range(self._count))


def compiled(network: Network, function: Callable[..., Any], *others: Any) -> Callable[..., Any]:
    """`function` on our kernels. It takes the network's arguments, then arrays like `others`."""
    jaxpr, constants = replay.lean_trace(function, *map(type_of, network.arguments), *others)
    program = prepared.PreparedProgram(
        "quantize", tracing.Trace(jaxpr, constants, list), Packer(rewrite, 0)
    )
    return lambda *args: program(jax.tree.leaves(args), is_transformed=False)


def error(pairs: Iterable[tuple[Sequence[Any], Sequence[Any]]]) -> float:
    """The relative L2 distance of some results from the exact ones, for the worst result."""
    sums: dict[int, Any] = {}
    for results, exact in pairs:
        for place, (got, want) in enumerate(zip(results, exact, strict=True)):
            if nans.is_float(want):
                got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
                # A result may hold infinities by design, as masked logits do.
                is_finite = np.isfinite(want)
                got, want = got[is_finite], want[is_finite]
                own = np.array([np.sum((got - want) ** 2), np.sum(want**2)])
                sums[place] = sums.get(place, 0) + own
    with np.errstate(divide="ignore", invalid="ignore"):
        errors = [np.sqrt(wrong / whole) for wrong, whole in sums.values() if wrong]
    return max((float(e) if np.isfinite(e) else np.inf for e in errors), default=0.0)
