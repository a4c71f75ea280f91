"""The option grids of Paddle-Lite's and MNN's operator tests, and how to judge one point."""

import dataclasses
import functools
import itertools
import types
import zlib
from collections.abc import Callable

import engine_oracles as oracles
import jax.numpy as jnp
import numpy as np
import support

from jaxkernels import layout
from jaxkernels.compat import mnn, paddle_lite

_OFF_ON = (False, True)
_EMPTY = "empty output"


@dataclasses.dataclass(frozen=True, eq=False)
class Grid:
    """A product of options. A point is a namespace with one value of each.

    The options come in three tiers, which matter only to a run of the whole grid: `shards` choose
    the shard, `programs` the compiled program within it, and one program holds all `variants`.
    """

    name: str
    shards: dict
    programs: dict
    variants: dict
    skip: Callable  # Why a point cannot run, or None.
    case: Callable  # A point's arrays and its attributes, as two dicts.
    run: Callable  # The public front end, on those.
    judge: Callable  # (result, arrays, attributes) to the largest error and whether it passes.
    skip_in_whole: Callable = lambda point: None
    row: Callable = lambda point: ""  # Splits the grid's line in the report.
    large_arrays: bool = False  # Running costs more than compiling.
    few_programs: bool = False  # Most points hit the cache of the front end's own jit.

    @property
    def options(self):
        return self.shards | self.programs | self.variants


def product(options, **fixed):
    """Every point of `options`, in order."""
    for values in itertools.product(*options.values()):
        yield types.SimpleNamespace(**dict(zip(options, values, strict=True)) | fixed)


@functools.lru_cache(64)
def uniform(name, shape, low=-1.0, high=1.0, dtype="float32"):
    """Seeded data. Equal arguments give the same object, so that variants share their inputs."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), *shape])
    return (low + (high - low) * rng.random(shape, np.float32)).astype(jnp.dtype(dtype))


def _against(oracle):
    """Judges by the suite's tolerances. Errors are relative to the largest result, or to 1."""

    def judge(result, arrays, attributes):
        expected = oracle(**arrays, **attributes)
        if (result.shape, result.dtype) != (expected.shape, arrays["x"].dtype):
            return np.inf, False
        tolerance = support.TOLERANCES[result.dtype.name]
        error, scale = abs(support.widen(result) - expected), max(abs(expected).max(), 1)
        allowed = tolerance.rounding * abs(expected) + tolerance.summing * scale
        return float(error.max() / scale), bool((error <= allowed).all())

    return judge


def _deformable_extents(p):
    return tuple(
        oracles.extent(p.side, kernel, p.stride, 2 * pad, p.dilation)
        for kernel, pad in ((p.kernel_h, p.pad_h), (p.kernel_w, p.pad_w))
    )


def _deformable_skip(p):
    if p.in_channels % p.groups or p.out_channels % p.groups:
        return "groups do not divide the channels"
    return _EMPTY if min(_deformable_extents(p)) < 1 else None


def _deformable_case(p):
    taps, outs = p.groups * p.kernel_h * p.kernel_w, _deformable_extents(p)
    filter_shape = (p.out_channels, p.in_channels // p.groups, p.kernel_h, p.kernel_w)
    arrays = {
        "x": uniform("x", (p.batch, p.in_channels, p.side, p.side)),
        "offset": uniform("offset", (p.batch, 2 * taps, *outs)),
        "mask": uniform("mask", (p.batch, taps, *outs)),
        "filter": uniform("filter", filter_shape),
    }
    if p.bias:
        arrays["bias"] = uniform("bias", (p.out_channels,))
    return arrays, {
        "strides": (p.stride, p.stride),
        "paddings": (p.pad_h, p.pad_w),
        "dilations": (p.dilation, p.dilation),
        "groups": p.groups,
        "deformable_groups": p.groups,
        "modulated": p.modulated,
        "act_type": int(p.relu),
    }


DEFORMABLE_CONV = Grid(
    "deformable_conv",
    shards={"side": (1, 3, 16, 19, 32, 64), "batch": (1, 2), "in_channels": (1, 3, 8)},
    programs={
        "kernel_h": (1, 2, 3),
        "kernel_w": (1, 2, 3),
        "stride": (1, 2),
        "pad_h": (0, 1, 2),
        "pad_w": (0, 1, 2),
        "dilation": (1, 2),
    },
    variants={
        "out_channels": (1, 5, 16),
        "groups": (1, 2),
        "modulated": _OFF_ON,
        "bias": _OFF_ON,
        "relu": _OFF_ON,
    },
    skip=_deformable_skip,
    skip_in_whole=lambda p: (
        None if _deformable_extents(p) == (p.side, p.side) else "output not of the input's size"
    ),
    case=_deformable_case,
    run=paddle_lite.deformable_conv,
    judge=_against(oracles.deformable_conv),
)


def every_value(dtype):
    """All 65,536 values of a 16-bit float type, in the order of their bits."""
    return np.arange(1 << 16, dtype=np.uint16).view(jnp.dtype(dtype))


def last_place(values, dtype):
    """The unit in the last place of `dtype`, at float64 `values`."""
    info = jnp.finfo(dtype)
    _, exponent = np.frexp(np.clip(abs(values), float(info.tiny), float(info.max)))
    return np.ldexp(float(info.eps), exponent - 1)


@functools.cache
def _activation_table(act_type, scale):
    """For each float16 input in [-1, 1], the true result and the unit in its last place."""
    with np.errstate(invalid="ignore"):
        inputs = every_value("float16").clip(-1, 1)
    true = oracles.activation(inputs, act_type, scale=scale)
    return true.astype(np.float32), last_place(true, "float16").astype(np.float32)


def _judge_activation(result, arrays, attributes):
    # The grid has 13 billion elements, so the oracle is looked up by the bits of its input.
    x = arrays["x"]
    if (result.shape, result.dtype) != (x.shape, x.dtype):
        return np.inf, False
    true, unit = _activation_table(**attributes)
    errors = [
        (abs(image.astype(np.float32) - true.take(bits)) / unit.take(bits)).max()
        for image, bits in zip(result, x.view(np.uint16), strict=True)
    ]
    error = float(np.max(errors))
    return error, error <= 1


def activation_through_image(x, **attributes):
    return layout.from_image2d(paddle_lite.activation(layout.to_image2d(x), **attributes), x.shape)


ACTIVATION = Grid(
    "activation",
    shards={"batch": (1, 34, 67, 100), "channels": (1, 3, 8, 23, 32)},
    programs={"height": tuple(range(12, 101, 13)), "width": tuple(range(12, 101, 25))},
    variants={"act_type": (1, 2, 4, 5, 6, 7, 8), "scale": (0.5, 0.8)},
    skip=lambda p: None,
    case=lambda p: (
        {"x": uniform("x", (p.batch, p.channels, p.height, p.width), dtype="float16")},
        {"act_type": p.act_type, "scale": p.scale},
    ),
    run=activation_through_image,
    judge=_judge_activation,
    large_arrays=True,
)


def _pool_skip(p):
    smallest = min(p.height, p.width)
    out = oracles.extent(smallest, p.window, p.stride, 2 * p.padding, ceil_mode=p.ceil_mode)
    return _EMPTY if out < 1 and not p.global_pooling else None


POOL2D = Grid(
    "pool2d",
    shards={"height": (2, 3, 4, 6, 13), "width": (2, 3, 4, 6, 13)},
    programs={"batch": (1, 2), "channels": (1, 3, 256)},
    variants={
        "pooling_type": ("max", "avg"),
        "ceil_mode": _OFF_ON,
        "global_pooling": _OFF_ON,
        "exclusive": _OFF_ON,
        "window": (2, 3),
        "stride": (1, 2),
        "padding": (0, 1),
    },
    skip=_pool_skip,
    case=lambda p: (
        {"x": uniform("x", (p.batch, p.channels, p.height, p.width))},
        {
            "pooling_type": p.pooling_type,
            "ksize": (p.window, p.window),
            "strides": (p.stride, p.stride),
            "paddings": (p.padding, p.padding),
            "global_pooling": p.global_pooling,
            "exclusive": p.exclusive,
            "ceil_mode": p.ceil_mode,
        },
    ),
    run=paddle_lite.pool2d,
    judge=_against(oracles.pool2d),
)


def _interp_size(p):
    out_size = (p.size_h, p.size_w) if p.size_h and p.size_w else None
    return {"out_h": p.out_h, "out_w": p.out_w, "scale": p.scale, "out_size": out_size}


def _interp_skip(p):
    outs = oracles.resized_extents((p.height, p.width), **_interp_size(p))
    return "no usable output size" if min(outs) < 1 else None


def interp(x, method, **attributes):
    return getattr(paddle_lite, f"{method}_interp")(x, **attributes)


INTERP = Grid(
    "interp",
    shards={"batch": (1, 3), "channels": (3, 4), "height": (4, 5), "width": (3, 6)},
    programs={"method": ("bilinear", "nearest"), "align_corners": _OFF_ON},
    variants={
        "align_mode": (0, 1),
        "out_h": (0, 3, 8),
        "out_w": (0, 4, 9),
        "scale": (0.0, 0.5, 0.6, 2.0, 2.2),
        "size_h": (0, 3, 11),
        "size_w": (0, 2, 12),
    },
    skip=_interp_skip,
    case=lambda p: (
        {"x": uniform("x", (p.batch, p.channels, p.height, p.width))},
        {"method": p.method, "align_corners": p.align_corners, "align_mode": p.align_mode}
        | _interp_size(p),
    ),
    run=interp,
    judge=_against(oracles.interp),
    few_programs=True,
)


def _conv3d_case(p):
    weight_shape = (p.out_channels, p.in_channels, p.kernel_d, p.kernel_h, p.kernel_w)
    arrays = {
        "x": uniform("x", (p.batch, p.in_channels, p.depth, p.side, p.side), 0, 1, p.dtype),
        "weight": uniform("weight", weight_shape, 0, p.weight_scale),
        "bias": uniform("bias", (p.out_channels,), 0, 1),
    }
    return arrays, {"pads": (p.padding,) * 3}


def conv3d_through_nc4hw4(x, weight, bias, **attributes):
    unpacked = layout.from_nc4hw4(layout.to_nc4hw4(x), x.shape[1])
    return mnn.conv3d(unpacked, weight, bias, **attributes)


CONV3D = Grid(
    "conv3d",
    shards={
        "dtype": ("float32", "float16", "bfloat16"),
        "side": (1, 2, 4, 8),
        "depth": (1, 2, 3, 4),
    },
    programs={
        "kernel_d": (1, 2, 3),
        "kernel_h": (1, 2, 3),
        "kernel_w": (1, 2, 3),
        "weight_scale": (1e-3, 1.0),
    },
    variants={
        "batch": (1, 2),
        "in_channels": (1, 2, 4, 8),
        "out_channels": (1, 2, 4, 8),
        "padding": (0, 1),
    },
    skip=lambda p: (
        "kernel larger than its axis"
        if p.kernel_d > p.depth or max(p.kernel_h, p.kernel_w) > p.side
        else None
    ),
    case=_conv3d_case,
    run=conv3d_through_nc4hw4,
    judge=_against(oracles.conv3d),
    row=lambda p: f", {p.dtype}",
)

GRIDS = (INTERP, POOL2D, ACTIVATION, CONV3D, DEFORMABLE_CONV)
