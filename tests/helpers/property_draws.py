"""Hypothesis strategies for calls of the core and of `jk.layout`, legal and spoiled.

A legal call is legal by construction. Its extents are worked out here, not by the parsers that the
operators share with their references.
"""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import support
from hypothesis import strategies as st

import jaxkernels as jk


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    function: Callable
    arguments: dict
    shape: tuple
    # What `function(**arguments)` should return, as a function of the arguments.
    reference: Callable

    def __repr__(self):
        def show(value):
            is_large = isinstance(value, np.ndarray) and value.size > 6
            return f"{value.dtype}{list(value.shape)}" if is_large else repr(value)[:60]

        words = ", ".join(f"{name}={show(value)}" for name, value in self.arguments.items())
        return f"{self.function.__name__}({words})"


class Draw:
    """Short names for the draws that every family makes."""

    def __init__(self, draw):
        self.draw = draw
        self.dtype = self.pick("float32", "float32", "float32", "float16", "bfloat16")
        self.batch = self.pick(2, 1, 2, 3, 1, 0)

    def pick(self, *values):
        return values[self.int(0, len(values) - 1)]

    def flag(self):
        return self.pick(False, True)

    def int(self, low, high):
        return self.draw(st.integers(low, high))

    def ints(self, rank, low, high):
        return tuple(self.int(low, high) for _ in range(rank))

    # The next six are what `native_calls.LargeDraw` draws otherwise.
    def extents(self, rank, high):
        return self.ints(rank, 1, high)

    def count(self, *small):
        """A number of channels, boxes or queries."""
        return self.pick(*small)

    def grouped_channels(self):
        """The groups of a convolution, and the input and output channels of each."""
        return self.ints(3, 1, 3)

    def steps(self, rank, high):
        return self.ints(rank, 1, high)

    def names_padding(self):
        return self.int(0, 3) == 3

    def boxes(self, count, sizes):
        """Float32, since in a narrow type samples would land on the image's edge, a jump."""
        return self.array(count, 4, dtype="float32", scale=2) + np.float32([1, 1, 4, 4])

    def array(self, *shape, dtype=None, scale=1.0):
        return support.random(shape, dtype or self.dtype, seed=self.int(0, 99), scale=scale)

    def field(self, *shape, scale=1.0):
        """An array that may have another float type than x."""
        return self.array(*shape, dtype=self.pick(None, "float32", "float16"), scale=scale)

    def image(self, sizes, channels=None, *, integers=False):
        channels = self.count(2, 1, 3, 9, 2, 0) if channels is None else channels
        dtype = self.pick(None, None, "int32", "uint8") if integers else None
        return self.array(self.batch, *sizes, channels, dtype=dtype)

    def sliding(self, rank, *, crop=True, dilate=True, names=True):
        """The input's extents, the kernel, the output's extents and the options."""
        kernel, stride = self.ints(rank, 1, 5 - rank), self.steps(rank, 3)
        dilation = self.steps(rank, 3 if dilate else 1)
        spans = [(k - 1) * gap + 1 for k, gap in zip(kernel, dilation, strict=True)]
        if names and self.names_padding():
            padding, sizes = self.pick("SAME", "SAME_LOWER"), self.extents(rank, 7)
            outs = [-(-n // s) for n, s in zip(sizes, stride, strict=True)]
        else:
            padding = tuple(self.ints(2, -2 * crop, 3) for _ in range(rank))
            needs = [span - sum(pair) for span, pair in zip(spans, padding, strict=True)]
            spare = self.extents(rank, 5)
            sizes = tuple(max(need, 1) + n - 1 for need, n in zip(needs, spare, strict=True))
            outs = [(n - need) // s + 1 for n, need, s in zip(sizes, needs, stride, strict=True)]
        options = {"stride": stride, "padding": padding, "dilation": dilation}
        return sizes, kernel, tuple(outs), options


def _convolution(d, rank, *, deform=False, **sliding):
    sizes, kernel, outs, options = d.sliding(rank, **sliding)
    groups, ins, each = d.grouped_channels()
    arguments = options | {
        "x": d.image(sizes, groups * ins),
        "weight": d.array(*kernel, ins, groups * each),
        "bias": d.field(groups * each) if d.flag() else None,
        "groups": groups,
        "activation": d.pick(None, "relu", "relu6", "leaky_relu"),
        "negative_slope": d.pick(0.01, -2.0),
        "precision": d.pick(None, "highest"),
    }
    if deform:
        taps = math.prod(kernel) * d.pick(1, groups, ins)
        arguments["offset"] = d.field(d.batch, *outs, rank * taps, scale=2)
        arguments["mask"] = d.field(d.batch, *outs, taps) if d.flag() else None
    return arguments, (d.batch, *outs, groups * each)


def _transposed(d, rank, *, crop=True, names=True):
    sizes, kernel = d.extents(rank, 4), d.ints(rank, 1, 5 - rank)
    stride, dilation = d.steps(rank, 3), d.steps(rank, 2)
    if names and d.names_padding():
        padding, extra = d.pick("SAME", "SAME_LOWER"), 0
        outs = [n * s for n, s in zip(sizes, stride, strict=True)]
    else:
        padding, extra, outs = [], [], []
        for n, k, s, gap in zip(sizes, kernel, stride, dilation, strict=True):
            extra.append(d.int(0, max(s, gap) - 1))
            whole = (n - 1) * s + (k - 1) * gap + 1 + extra[-1]
            low = d.int(-2 * crop, min(whole - 1, 3))
            padding.append((low, d.int(-2 * crop, min(whole - 1 - low, 3))))
            outs.append(whole - sum(padding[-1]))
    groups, ins, each = d.grouped_channels()
    arguments = {
        "x": d.image(sizes, groups * ins),
        "weight": d.array(*kernel, each, groups * ins),
        "bias": d.field(groups * each) if d.flag() else None,
        "stride": stride,
        "padding": padding,
        "output_padding": extra,
        "dilation": dilation,
        "groups": groups,
    }
    return arguments, (d.batch, *outs, groups * each)


def _pool(d, *, average=False, **sliding):
    sizes, kernel, outs, options = d.sliding(d.int(1, 3), **sliding)
    x, ceil = d.image(sizes, integers=not average), d.flag()
    if ceil and not isinstance(options["padding"], str):
        outs = list(outs)
        for i, (low, high) in enumerate(options["padding"]):
            step, span = options["stride"][i], (kernel[i] - 1) * options["dilation"][i] + 1
            outs[i] += (sizes[i] + low + high - span) % step > 0
            outs[i] -= (outs[i] - 1) * step >= sizes[i] + low + min(high, 0)
        if min(outs) < 1:
            return _pool(d, average=average, **sliding)
    if average:
        options["divisor"] = d.pick("padded", "valid", "window", 3)
    return options | {"x": x, "window": kernel, "ceil_mode": ceil}, _like(x, outs)


def _like(x, outs):
    return (len(x), *outs, x.shape[-1])


def _adaptive(d, *, integers, rank=None):
    rank = rank or d.int(1, 3)
    x, size = d.image(d.extents(rank, 7), integers=integers), d.extents(rank, 6)
    return {"x": x, "size": size}, _like(x, size)


def _global(d, *, integers):
    x, keep = d.image(d.extents(d.int(1, 3), 5), integers=integers), d.flag()
    return {"x": x, "rank": x.ndim - 2, "keepdims": keep}, _like(x, [1] * (x.ndim - 2) * keep)


def _unpool(d):
    arguments, shape = _adaptive(d, integers=True)
    places = d.array(*arguments["x"].shape, dtype="int32") % (math.prod(arguments["size"]) + 1)
    return arguments | {"indices": (places - 1).astype(d.pick("int32", "int64", "int16"))}, shape


def _interpolate(d):
    method, rank = d.pick("linear", "nearest", "cubic", "lanczos", "area"), d.int(1, 3)
    sizes = d.extents(rank, 7)
    x = d.image(sizes, integers=method == "nearest")
    if d.flag():
        outs = d.extents(rank, 9)
        target = {"size": outs}
    else:
        scale = [max(d.pick(2, 0.5, 1.1, 0.7, 1, 2.718), 1.25 / n) for n in sizes]
        target, outs = {"scale": scale}, [int(n * s) for n, s in zip(sizes, scale, strict=True)]
    modes = ("half_pixel",) if method == "area" else ("half_pixel", "align_corners", "asymmetric")
    return target | {
        "x": x,
        "method": method,
        "coordinates": d.pick(*modes),
        "rounding": d.pick("half_up", "half_down", "floor", "ceil"),
        "antialias": method != "nearest" and d.flag(),
        "cubic_coefficient": d.pick(None, -0.75, -0.5, -1),
    }, _like(x, outs)


def _grid_sample(d):
    rank = d.int(2, 3)
    method, boundary = d.pick("linear", "nearest", "cubic"), d.pick("zeros", "border", "reflection")
    x, outs = d.image(d.extents(rank, 5), integers=method == "nearest"), d.extents(rank, 4)
    return {
        "x": x,
        "grid": d.field(d.batch, *outs, rank),
        "method": method,
        "boundary": boundary,
        "fill": d.pick(0, 2, [*range(x.shape[-1])]) if boundary == "zeros" else 0,
        "align_corners": d.flag(),
    }, _like(x, outs)


def _affine_grid(d):
    rank = d.int(2, 3)
    theta, size = d.array(d.batch, rank, rank + 1), d.ints(rank, 1, 5)
    options = {"size": size, "align_corners": d.flag(), "dtype": d.pick(None, "float32")}
    return {"theta": theta} | options, (d.batch, *size, rank)


def _perspective_grid(d):
    matrix, size = d.array(d.batch, 3, 3, scale=0.1) + np.eye(3, dtype=d.dtype), d.ints(2, 1, 5)
    options = {"size": size, "align_corners": d.flag(), "dtype": d.pick(np.float32, "float16")}
    return {"matrix": matrix} | options, (d.batch, *size, 2)


def _boxes(d, *shape):
    return d.array(*shape, 4, dtype="float32", scale=0.5) + np.float32([1, 1, 4, 4])


def _box_iou(d):
    n, m = d.ints(2, 0, 4)
    b = _boxes(d, *d.pick((d.batch,), (1,), ()), m)
    return {"a": _boxes(d, d.batch, n), "b": b, "kind": d.pick("iou", "giou")}, (d.batch, n, m)


def _nms(d):
    shape, outputs = (d.batch, d.count(5, 1, 9, 0)), d.count(3, 1, 12, 0)
    return {
        "boxes": _boxes(d, *shape),
        "scores": d.array(*shape),
        "iou_threshold": d.pick(0.5, 0, 1, 0.3),
        "max_outputs": outputs,
        "score_threshold": d.pick(None, 0, -0.5),
        "classes": d.array(*shape, dtype=d.pick("int32", "uint8")) % 2 if d.flag() else None,
    }, (d.batch, outputs)


def _paste_masks(d):
    masks, size = d.array(d.batch, *d.extents(2, 4)), d.extents(2, 6)
    return {"masks": masks, "boxes": d.boxes(d.batch, size), "size": size}, (d.batch, *size)


def _roi_align(d):
    x, size, count = d.image(d.extents(2, 7)), d.ints(2, 1, 3), d.count(3, 1, 5, 0) * (d.batch > 0)
    indices = d.array(count, dtype="int32") % max(d.batch, 1)
    return {
        "x": x,
        "boxes": d.boxes(count, x.shape[1:3]),
        "batch_indices": indices.astype(d.pick("int32", "int64", "uint8")),
        "size": size,
        "spatial_scale": d.pick(1.0, 0.5, 1.7),
        "sampling_ratio": d.pick(None, 1, 2, 3),
        "aligned": d.flag(),
        "reduction": d.pick("avg", "max"),
    }, (count, *size, x.shape[-1])


def _multiscale_roi_align(d):
    arguments, shape = _roi_align(d)
    x, count = arguments["x"], d.int(1, 3)
    levels = d.array(shape[0], dtype="int32") % (count + 1) - 1
    return {k: v for k, v in arguments.items() if k not in ("x", "spatial_scale", "reduction")} | {
        "features": [x[:, :: 2**i, :: 2**i] for i in range(count)],
        "spatial_scales": [2.0**-i for i in range(count)],
        "levels": levels if d.flag() else None,
    }, shape


def _attention(d):
    levels = [d.extents(2, 4) for _ in range(d.int(1, 3))]
    queries, depth = (d.count(2, 1, 3, 2, 3, 0) for _ in range(2))
    heads, points = (d.pick(2, 1, 3, 2, 3, 0) for _ in range(2))
    shape = (d.batch, queries, heads, len(levels), points)
    return {
        "value": d.array(d.batch, sum(map(math.prod, levels)), heads, depth),
        "spatial_shapes": levels,
        "locations": d.field(*shape, 2, scale=0.7),
        "weights": d.field(*shape),
    }, (d.batch, queries, heads * depth)


def _activation(d, parameter=None):
    x = d.array(*d.ints(d.int(0, 4), 1, 4), scale=2)
    return {"x": x} | ({parameter: d.pick(1.5, 0, -0.5, 3)} if parameter else {}), x.shape


_with = functools.partial
# Each gives channels-last arguments, and the shape of the result.
FAMILIES = {
    **{f"conv{r}d": _with(_convolution, rank=r) for r in (1, 2, 3)},
    **{f"deform_conv{r}d": _with(_convolution, rank=r, deform=True) for r in (2, 3)},
    **{f"conv_transpose{r}d": _with(_transposed, rank=r) for r in (1, 2, 3)},
    "max_pool": _pool,
    "max_pool_with_indices": _pool,
    "avg_pool": _with(_pool, average=True),
    "adaptive_max_pool": _with(_adaptive, integers=True),
    "adaptive_avg_pool": _with(_adaptive, integers=False),
    "global_max_pool": _with(_global, integers=True),
    "global_avg_pool": _with(_global, integers=False),
    "max_unpool": _unpool,
    "interpolate": _interpolate,
    "grid_sample": _grid_sample,
    "affine_grid": _affine_grid,
    "perspective_grid": _perspective_grid,
    "roi_align": _roi_align,
    "multiscale_roi_align": _multiscale_roi_align,
    "box_iou": _box_iou,
    "nms": _nms,
    "paste_masks": _paste_masks,
    "deformable_attention": _attention,
    **dict.fromkeys(("relu", "sigmoid", "tanh", "exp"), _activation),
    "relu6": _with(_activation, parameter="threshold"),
    "leaky_relu": _with(_activation, parameter="negative_slope"),
    "swish": _with(_activation, parameter="beta"),
}
WITHOUT_FORMAT = {"affine_grid", "deformable_attention", "sigmoid", "tanh", "exp", "swish"}
WITHOUT_FORMAT |= {"relu", "relu6", "leaky_relu", "perspective_grid"}
WITHOUT_FORMAT |= {"box_iou", "nms", "paste_masks"}


def channels_first(arguments, shape):
    moves = dict.fromkeys(("x", "offset", "mask", "indices"), support.image_in)
    moves["weight"] = support.weight_in
    moves["features"] = lambda to, levels: [support.image_in(to, level) for level in levels]
    moved = {
        name: moves[name]("channels_first", value) if name in moves and value is not None else value
        for name, value in arguments.items()
    }
    return moved | {"data_format": "channels_first"}, (shape[0], shape[-1], *shape[1:-1])


def reference_of(name):
    def reference(precision=None, **arguments):
        return getattr(jk.reference, name)(**arguments)

    return reference


def _respell(d, value):
    """The same option, as a config file or an ONNX attribute would hold it."""
    if isinstance(value, str):
        return d.pick(value, value.swapcase())
    if isinstance(value, tuple | list):
        return d.pick(value, list(value), np.array(value))
    if isinstance(value, bool | int | float):
        return d.pick(value, np.array(value), np.array(value)[()])
    return value


def _core(name, d):
    arguments, shape = FAMILIES[name](d)
    if name not in WITHOUT_FORMAT:
        first = channels_first(arguments, shape)
        arguments, shape = d.pick((arguments | {"data_format": "channels_last"}, shape), first)
    spelled = {
        key: value if key == "features" else _respell(d, value) for key, value in arguments.items()
    }
    return Call(getattr(jk, name), spelled, shape, reference_of(name))


def _packed(x, image):
    blocks = -(-x.shape[1] // 4)
    packed = np.zeros((len(x), blocks, *x.shape[2:], 4), x.dtype)
    for channel in range(x.shape[1]):
        packed[:, channel // 4, ..., channel % 4] = x[:, channel]
    if image:
        return packed.swapaxes(1, 2).reshape(len(x) * x.shape[2], blocks * x.shape[3], 4)
    return packed


def _layout(name, d):
    image = name.endswith("image2d")
    x = d.image(d.ints(2 if image else d.int(1, 3), 1, 4), d.int(0, 9), integers=True)
    x = support.image_in("channels_first", x)
    packed = _packed(x, image)
    arguments, result = {
        "from_nc4hw4": ({"x": packed, "channels": x.shape[1]}, x),
        "from_image2d": ({"image": packed, "shape": x.shape}, x),
    }.get(name, ({"x": x}, packed))
    return Call(getattr(jk.layout, name), arguments, result.shape, lambda **_: result)


CORE = {name: _with(_core, name) for name in FAMILIES}
LAYOUT = {f"layout.{name}": _with(_layout, name) for name in jk.layout.__all__}


@st.composite
def legal(draw, build):
    return build(Draw(draw))


# No argument of any function takes one of these.
NONSENSE = ("nonsense", 1j, {"a": 1}, {2}, [[[[1]]]], ("a", "b"), np.array([1j, 2j]), Ellipsis)
HUGE = (2**28, 2**31 - 1, 2**31, 2**32 + 1, 2**63, 10**400, -(2**31), -(2**64), 1e30, 1e308)
_ODD = (0, -1, 1, 2, 5, 1.5, 1e-320, True, None, "", b"\xff", math.nan, math.inf, (), [1], [None])
_ODD += ((1, 2), (2, 1, 2), (1,) * 4, [(1, 2), 3], np.zeros(0), np.ones((2, 2), int), range(2**40))
_TYPES = ("float16", "float64", "int32", "int64", "uint8", "bool", "complex64", "object")
_TYPES += (">f4", ">i4", "timedelta64[s]", jnp.float8_e5m2, jnp.int4)


def _other_array(d, array):
    axis = d.int(0, max(array.ndim - 1, 0))

    def resized(extent):
        return np.resize(array, (*array.shape[:axis], extent, *array.shape[axis + 1 :]))

    return d.pick(
        lambda: resized(d.pick(1, 0, 2, 3, 4, 6)),
        lambda: np.ones(array.shape, "int8").astype(d.pick(*_TYPES)),
        lambda: np.expand_dims(array, axis),
        lambda: np.resize(array, array.shape[:axis] + array.shape[axis + 1 :]),
        lambda: array.T,
        lambda: np.ma.masked_array(array, True),
        lambda: d.pick(array.tolist(), None, 1.0, 2),
    )()


def _other_option(d, value, choices):
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, tuple | list) and value and d.int(0, 3):
        i = d.int(0, len(value) - 1)
        return [*value[:i], _other_option(d, value[i], choices), *value[i + 1 :]]
    return d.pick(*choices)


ARRAYS = {"x", "weight", "bias", "offset", "mask", "indices", "grid", "theta", "boxes", "image"}
ARRAYS |= {"batch_indices", "value", "locations", "weights", "input", "filter", "rois"}
ARRAYS |= {"matrix", "a", "b", "scores", "classes", "masks", "levels"}
ARRAYS |= {"X", "W", "B", "I"}


@st.composite
def spoiled(draw, call):
    """`call` with one argument changed, that argument's name, and the kind of change."""
    d = Draw(draw)
    name = d.pick(*call.arguments)
    value, kind = call.arguments[name], d.pick("odd", "huge", "odd", "nonsense")
    if kind == "nonsense":
        value = d.pick(*NONSENSE)
    elif name in ARRAYS and value is not None:
        value, kind = _other_array(d, value), "odd"
    else:
        value = _other_option(d, value, HUGE if kind == "huge" else _ODD)
    return dataclasses.replace(call, arguments=call.arguments | {name: value}), name, kind
