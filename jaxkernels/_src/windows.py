"""The geometry of a window that slides over padded axes, shared by convolution and pooling."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

from jaxkernels._src import arguments

Padding: TypeAlias = str | arguments.Ints | Sequence[arguments.Ints]


@dataclasses.dataclass(frozen=True)
class Sliding:
    """One axis. Tap `t` of output `i` reads position `i * stride + t * dilation - low`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    low: int
    high: int
    out: int

    @property
    def span(self) -> int:
        """The distance that one window covers."""
        return (self.kernel - 1) * self.dilation + 1

    @property
    def stop(self) -> int:
        """The end of the input, once negative padding has cropped it."""
        return self.size + min(self.high, 0)

    @property
    def reach(self) -> int:
        """The distance that all windows together cover."""
        return (self.out - 1) * self.stride + self.span

    @property
    def overhang(self) -> int:
        """How far the last window reaches past the end of the input; negative if it falls short."""
        return self.reach - self.low - self.size


# Stands in for a spatial axis that a call does not have.
UNIT_AXIS = Sliding(size=1, kernel=1, stride=1, dilation=1, low=0, high=0, out=1)


def slide(
    sizes: Sequence[int],
    kernel: Sequence[int],
    *,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: bool = False,
    channels: int = 1,
) -> tuple[Sliding, ...]:
    """Validates the options of a sliding window and works out each axis.

    `channels` counts towards the size of the padded image, for operators that build one.
    """
    rank, name = len(sizes), arguments.names()
    strides = arguments.integers(name.stride, stride, rank)
    dilations = arguments.integers(name.dilation, dilation, rank)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    pairs = pads(padding, sizes, spans, strides)
    window = f"a window of {tuple(kernel)} with {name.dilation}={dilations}"
    axes = []
    for size, k, s, d, span, (low, high) in zip(
        sizes, kernel, strides, dilations, spans, pairs, strict=True
    ):
        out = (size + low + high - span + (s - 1 if ceil_mode else 0)) // s + 1
        if ceil_mode and (out - 1) * s >= size + low + min(high, 0):
            out -= 1
        if out < 1:
            raise arguments.ShapeError(
                f"the output would be empty: {window} does not fit {name.x}'s spatial extents "
                f"{tuple(sizes)} with {name.padding}={padding!r}"
            )
        axes.append(Sliding(size, k, s, d, low, high, out))
    padded = [max(axis.low, 0) + axis.size + max(axis.high, axis.overhang, 0) for axis in axes]
    cause = f"{name.x} with {name.padding}={padding!r}, for {window},"
    arguments.check_image_size(cause, padded, channels)
    return tuple(axes)


def pads(
    padding: object, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, int]]:
    rank = len(sizes)
    items = arguments.static("padding", padding)
    if isinstance(items, str):
        mode = arguments.choice("padding", items, ("VALID", "SAME", "SAME_LOWER"))
        if mode == "VALID":
            return [(0, 0)] * rank
        totals = [
            max((size - 1) // stride * stride + span - size, 0)
            for size, span, stride in zip(sizes, spans, strides, strict=True)
        ]
        lows = [(total + (mode == "SAME_LOWER")) // 2 for total in totals]
        return [(low, total - low) for low, total in zip(lows, totals, strict=True)]
    if arguments.is_int(items):
        items = [items] * rank
    rule = f"an int, a name, or {rank} entries that are each an int or a (low, high) pair"
    if not isinstance(items, list):
        raise TypeError(f"padding must be {rule}; got {padding!r}")
    if len(items) == 2 * rank and all(map(arguments.is_int, items)):
        raise ValueError(
            f"padding={padding!r} is a flat list, which frameworks order differently; write one "
            f"pair for each spatial axis: [{', '.join(['(low, high)'] * rank)}]"
        )
    pairs = [item if isinstance(item, list) else [item, item] for item in items]
    if len(pairs) != rank or any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must be {rule}; got {padding!r}")
    if not all(arguments.is_int(side) for pair in pairs for side in pair):
        raise TypeError(f"padding must be {rule}; got {padding!r}")
    arguments.check_int32(arguments.names().padding, (side for pair in pairs for side in pair))
    return [(low, high) for low, high in pairs]
