"""Parses arguments in the forms that PyTorch accepts."""

from collections.abc import Sequence
from typing import Any

from jaxkernels._src import arguments
from jaxkernels._src.arguments import Array

FORMAT: arguments.DataFormat = "channels_first"
with_torch_names = arguments.known_as(x="input", window="kernel_size", size="output_size")


def ints(name: str, value: object, rank: int, *, minimum: int = 1) -> tuple[int, ...]:
    """One int for each axis. A bare int, or a sequence of one, applies to every axis."""
    items = arguments.static(name, value)
    single = isinstance(items, list) and len(items) == 1
    return arguments.integers(name, items[0] if single else value, rank, minimum=minimum)


def mode(name: str, value: object, options: Sequence[str]) -> Any:
    """One of `options`, in lower case only."""
    chosen = arguments.choice(name, value, options)
    if chosen != value:
        raise ValueError(f"{name} must be spelled {chosen!r}, got {value!r}")
    return chosen


def corners(align_corners: object) -> bool:
    return align_corners is not None and arguments.flag("align_corners", align_corners)


def spatial_extents(input: Array, rank: int, *, integers: bool = False) -> tuple[int, ...]:
    """The spatial extents of an input whose batch axis is optional."""
    arguments.array_type("input", input, integers=integers)
    if input.ndim not in (rank + 1, rank + 2) or 0 in input.shape[-rank - 1 :]:
        raise ValueError(
            f"input has shape {input.shape}, but must be (N, C, *spatial) or (C, *spatial) with "
            f"{rank} spatial axes, and only N may be 0"
        )
    return tuple(input.shape[-rank:])
