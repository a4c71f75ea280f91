"""The attributes that ONNX's sliding-window operators share."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxkernels._src import arguments

FORMAT: arguments.DataFormat = "channels_first"


def extents(X: arguments.Array, *, integers: bool = False) -> tuple[int, ...]:
    arguments.array_type("X", X, integers=integers)
    return arguments.image_shape("X", X, None, channels_first=True)[0]


def per_axis(name: str, value: object, rank: int, default: int = 1) -> tuple[int, ...]:
    """An int for each axis, from an optional attribute. `default` is also the minimum."""
    return arguments.integers(name, default if value is None else value, rank, minimum=default)


def shape(name: str, value: object, given: Sequence[int]) -> tuple[int, ...]:
    """A new extent for each of those `given`. One that `jax.export` made a symbol can only stay."""
    items = arguments.static(name, value)
    if not isinstance(items, list) or len(items) != len(given):
        raise ValueError(f"{name} must have {len(given)} entries, got {value!r}")
    for old, new in zip(given, items, strict=True):
        if not any(map(jax.export.is_symbolic_dim, (old, new))):
            arguments.integer(name, new, minimum=0)
        elif new != old:
            raise ValueError(
                f"{name} takes an axis from {old} to {new}, but a symbolic one must stay"
            )
    return tuple(items)


def pairs(pads: object, rank: int) -> list[tuple[int, int]]:
    items = arguments.static("pads", pads)
    if items is not None and (not isinstance(items, list) or len(items) != 2 * rank):
        raise ValueError(f"pads must hold {rank} beginnings and then {rank} ends, got {pads!r}")
    flat = per_axis("pads", items, 2 * rank, 0)
    return list(zip(flat[:rank], flat[rank:], strict=True))


def automatic(auto_pad: object, pads: Sequence[tuple[int, int]]) -> str | None:
    """Our name for `auto_pad`, or `None` if `pads` applies."""
    names = {"NOTSET": None, "VALID": "VALID", "SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER"}
    name = names[arguments.choice("auto_pad", auto_pad, tuple(names))]
    if name and any(map(any, pads)):
        raise ValueError(f"pads cannot be combined with {auto_pad=}")
    return name


def sliding(
    rank: int, auto_pad: object, dilations: object, pads: object, strides: object
) -> dict[str, Any]:
    """Our operators' `stride`, `dilation` and `padding`."""
    explicit = pairs(pads, rank)
    return {
        "stride": per_axis("strides", strides, rank),
        "dilation": per_axis("dilations", dilations, rank),
        "padding": automatic(auto_pad, explicit) or explicit,
    }
