"""Validation of the pooling functions' arguments."""

import dataclasses
import math

import jax
import numpy as np

from jaxkernels._src import arguments, windows


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """A sliding pool. `divisor` is `None` for a maximum."""

    axes: tuple[windows.Sliding, ...]
    channels_first: bool
    divisor: str | int | None

    @property
    def rank(self) -> int:
        return len(self.axes)


@dataclasses.dataclass(frozen=True)
class AdaptiveSpec:
    sizes: tuple[int, ...]
    outs: tuple[int, ...]
    channels_first: bool

    @property
    def rank(self) -> int:
        return len(self.outs)


@dataclasses.dataclass(frozen=True)
class GlobalSpec:
    rank: int
    keepdims: bool
    channels_first: bool


def parse_divisor(divisor: object) -> str | int:
    if isinstance(arguments.static("divisor", divisor), int):
        return arguments.integer("divisor", divisor)
    name: str = arguments.choice(
        "divisor", divisor, ("valid", "padded", "window"), or_else="an int"
    )
    return name


def parse(
    x: arguments.Array,
    window: object,
    stride: object,
    padding: object,
    dilation: object,
    ceil_mode: object,
    data_format: object,
    divisor: str | int | None = None,
) -> PoolSpec:
    name = arguments.names()
    arguments.array_type(name.x, x, integers=divisor is None)
    kernel = arguments.extents(name.window, window, x.ndim)
    ceil = arguments.flag("ceil_mode", ceil_mode)

    def parse_in(channels_first: bool) -> PoolSpec:
        why = f", as {name.window}={kernel} declares"
        sizes, channels = arguments.example_shape(name.x, x, len(kernel), channels_first, why)
        axes = windows.slide(
            sizes, kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil
        )
        cause = (
            f"{name.window}={kernel} with {name.stride}={stride!r} and {name.padding}={padding!r}"
        )
        arguments.check_image_size(f"the output of {cause}", [a.out for a in axes], channels)
        # Every form has a count for each window of an axis.
        arguments.check_table(cause, 1, max(axis.out for axis in axes))
        return PoolSpec(axes, channels_first, divisor)

    return arguments.in_data_format(data_format, parse_in)


def parse_adaptive(
    x: arguments.Array, size: object, data_format: object, *, integers: bool
) -> AdaptiveSpec:
    name = arguments.names()
    arguments.array_type(name.x, x, integers=integers)
    outs = arguments.extents(name.size, size, x.ndim)

    def parse_in(channels_first: bool) -> AdaptiveSpec:
        why = f", as {name.size}={outs} declares"
        sizes, channels = arguments.example_shape(name.x, x, len(outs), channels_first, why)
        arguments.check_image_size(f"the output of {name.size}={outs}", outs, channels)
        return AdaptiveSpec(sizes, outs, channels_first)

    return arguments.in_data_format(data_format, parse_in)


def parse_global(
    x: arguments.Array, rank: object, keepdims: object, data_format: object, *, integers: bool
) -> GlobalSpec:
    name = arguments.names()
    arguments.array_type(name.x, x, integers=integers)
    if rank is None:
        raise arguments.undeclared_rank("rank must be given", x, "rank={}".format)
    count = arguments.integer("rank", rank)
    if count > arguments.MAX_RANK:
        raise ValueError(f"rank must be from 1 to {arguments.MAX_RANK} spatial axes, got {count}")

    def parse_in(channels_first: bool) -> GlobalSpec:
        arguments.example_shape(name.x, x, count, channels_first, f", as rank={count} declares")
        return GlobalSpec(count, arguments.flag("keepdims", keepdims), channels_first)

    return arguments.in_data_format(data_format, parse_in)


def parse_unpool(
    x: arguments.Array, indices: arguments.Array, size: object, data_format: object
) -> AdaptiveSpec:
    name = arguments.names()
    spec = parse_adaptive(x, size, data_format, integers=True)
    arguments.index_type(name.indices, indices)
    if indices.shape != x.shape:
        raise ValueError(
            f"{name.indices} has shape {indices.shape}, but must have {name.x}'s shape, {x.shape}"
        )
    if not isinstance(indices, jax.core.Tracer) and indices.size:
        known = np.asarray(indices)
        for index in map(int, (known.min(), known.max())):
            if not -1 <= index < math.prod(spec.outs):
                raise ValueError(
                    f"{name.indices} holds {index}, which is outside {name.size}={spec.outs}"
                )
    return spec
