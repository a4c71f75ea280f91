"""Validation of the pooling functions' arguments."""

import dataclasses

from jaxkernels._src import arguments, windows


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """A sliding pool. `divisor` is `None` for a maximum."""

    axes: tuple[windows.Sliding, ...]
    channels_first: bool
    divisor: str | int | None


@dataclasses.dataclass(frozen=True)
class AdaptiveSpec:
    sizes: tuple[int, ...]
    outs: tuple[int, ...]
    channels_first: bool


@dataclasses.dataclass(frozen=True)
class GlobalSpec:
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
    arguments.array_type("x", x, integers=divisor is None)
    kernel = arguments.extents("window", window, x.ndim)
    ceil = arguments.flag("ceil_mode", ceil_mode)

    def parse_in(channels_first: bool) -> PoolSpec:
        why = f", as window={kernel} declares"
        sizes, channels = arguments.image_shape("x", x, len(kernel), channels_first, why)
        axes = windows.slide(
            sizes, kernel, stride=stride, padding=padding, dilation=dilation, ceil_mode=ceil
        )
        cause = f"window={kernel} with stride={stride!r} and padding={padding!r}"
        arguments.check_image_size(f"the output of {cause}", [a.out for a in axes], channels)
        # Every form has a count for each window of an axis.
        arguments.check_table(cause, 1, max(axis.out for axis in axes))
        return PoolSpec(axes, channels_first, divisor)

    return arguments.in_data_format(data_format, parse_in)


def parse_adaptive(
    x: arguments.Array, size: object, data_format: object, *, integers: bool
) -> AdaptiveSpec:
    arguments.array_type("x", x, integers=integers)
    outs = arguments.extents("size", size, x.ndim)

    def parse_in(channels_first: bool) -> AdaptiveSpec:
        why = f", as size={outs} declares"
        sizes, channels = arguments.image_shape("x", x, len(outs), channels_first, why)
        arguments.check_image_size(f"the output of size={outs}", outs, channels)
        return AdaptiveSpec(sizes, outs, channels_first)

    return arguments.in_data_format(data_format, parse_in)


def parse_global(
    x: arguments.Array, keepdims: object, data_format: object, *, integers: bool
) -> GlobalSpec:
    arguments.array_type("x", x, integers=integers)

    def parse_in(channels_first: bool) -> GlobalSpec:
        arguments.image_shape("x", x, None, channels_first)
        return GlobalSpec(arguments.flag("keepdims", keepdims), channels_first)

    return arguments.in_data_format(data_format, parse_in)
