"""What Paddle-Lite and MNN have in common: C's division in output sizes, and the weight's shape."""

from collections.abc import Sequence
from typing import TypeAlias

from jaxkernels._src import arguments

Pairs: TypeAlias = Sequence[tuple[int, int]]


def c_divide(numerator: int, denominator: int) -> int:
    """Division toward zero, by a positive number."""
    return numerator // denominator if numerator >= 0 else -(-numerator // denominator)


def spans(kernel: Sequence[int], dilations: Sequence[int]) -> list[int]:
    return [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]


def explicit_padding(
    sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int], pads: Pairs, options: str
) -> tuple[tuple[int, ...], Pairs]:
    """The engines' output extents, and the padding with which our operators give the same.

    C's division rounds a negative numerator up, so a window that overhangs the padded input by
    less than a stride still gives one output. `options` quotes the caller's arguments in the error.
    """
    outs, padding = [], []
    for size, span, stride, (low, high) in zip(sizes, spans, strides, pads, strict=True):
        out = c_divide(size + low + high - span, stride) + 1
        if out < 1:
            raise ValueError(
                f"the output would be empty: x's spatial extents {tuple(sizes)} are too small for "
                f"{options}"
            )
        outs.append(out)
        padding.append((low, max((out - 1) * stride + span - size - low, 0)))
    return tuple(outs), padding


def kernel_extents(
    x: arguments.Array,
    weight: arguments.Array,
    bias: arguments.Array | None,
    groups: int,
    *,
    weight_name: str,
    groups_name: str,
) -> tuple[int, ...]:
    """The kernel's extents, after checking the shapes of `weight` and `bias` against `x`."""
    arguments.array_type(weight_name, weight)
    shape = weight.shape
    if len(shape) != x.ndim or 0 in shape or shape[1] * groups != x.shape[1] or shape[0] % groups:
        raise ValueError(
            f"{weight_name} has shape {shape}, but must be (out, in/{groups_name}, *kernel) with "
            f"{x.ndim - 2} kernel axes and no extent of 0, where {groups_name}={groups} divides "
            f"both out and in, the {x.shape[1]} channels on axis 1 of x"
        )
    if bias is not None:
        arguments.array_type("bias", bias)
        if bias.shape != shape[:1]:
            raise ValueError(
                f"bias has shape {bias.shape}, but {weight_name} has {shape[0]} output channels, "
                f"so it must be {shape[:1]}"
            )
    return tuple(shape[2:])
