"""The command's flags, and the workloads that they describe.

The flags of deformable convolution are named as in Paddle-Lite's benchmark, misspellings included.
"""

import dataclasses
import inspect
from collections.abc import Sequence
from typing import Any

from absl import flags

import jaxkernels
from jaxkernels.bench import _workload
from jaxkernels.bench._workload import ACTIVATIONS, Workload

FLAGS = flags.FLAGS

_AXES = {"d": "depth", "h": "height", "w": "width"}
_ACTIVATION_CODES = {0: None, 1: "relu", 2: "relu6", 4: "leaky_relu"}
_POOL = (8, 112, 112, 64)
# The default input of each operator, channels-last.
_INPUTS = {
    "deform_conv2d": (1, 112, 112, 32),
    "deform_conv3d": (1, 8, 32, 32, 32),
    "conv1d": (8, 4096, 64),
    "conv2d": (8, 56, 56, 64),
    "conv3d": (1, 16, 56, 56, 64),
    "conv_transpose1d": (8, 1024, 128),
    "conv_transpose2d": (4, 32, 32, 128),
    "conv_transpose3d": (1, 16, 16, 16, 64),
    **dict.fromkeys(("max_pool", "avg_pool", "max_pool_with_indices"), _POOL),
    "max_unpool": (8, 56, 56, 64),
    **dict.fromkeys(("adaptive_max_pool", "adaptive_avg_pool"), (8, 60, 60, 256)),
    **dict.fromkeys(("global_max_pool", "global_avg_pool"), (8, 56, 56, 256)),
    "interpolate": (2, 64, 64, 256),
    "grid_sample": (4, 96, 128, 64),
    "affine_grid": (16, 256, 256, 2),
    "perspective_grid": (16, 256, 256, 2),
    "roi_align": (2, 50, 68, 256),
    "multiscale_roi_align": (1, 200, 272, 256),
    # For these three, the image that the boxes lie in.
    **dict.fromkeys(("box_iou", "nms", "paste_masks"), (1, 800, 1088, 1)),
    "deformable_attention": (2, 64, 96, 256),
    **dict.fromkeys(ACTIVATIONS, _POOL),
}
_DTYPES = ("float32", "bfloat16", "float16", "float64", "uint8")
_ONE_OF_EACH_FAMILY = ("deform_conv2d", "conv3d", "max_pool", "interpolate", "swish")


def _size(name: str, text: str, minimum: int | None = 1) -> None:
    flags.DEFINE_integer(name, None, text, lower_bound=minimum)


def _choice(name: str, default: str | None, values: Sequence[str], text: str) -> None:
    flags.DEFINE_enum(name, default, values, text, case_sensitive=False)


_size("batch", "Batch size. Every size defaults to a realistic one for the operator.")
_size("in_channel", "Input channels.")
for _axis, _name in _AXES.items():
    _size(f"in_{_name}", f"Input {_name}." + (_axis == "d") * " Makes a pool, resize or grid 3-D.")
    _size(f"out_{_name}", f"Output {_name} of a resize, grid, RoI or adaptive pool.")
    _size(f"kernel_{_axis}", f"Kernel or window {_name} (default 3).")
    _size(f"pad_{_axis}", f"Padding on both sides of the {_name} (default 1).", None)
    _size(f"stride_{_axis}", f"Stride along the {_name} (default 1; 2 for pools and transposes).")
    _size(f"dila_{_axis}", f"Dilation along the {_name} (default 1).")
_size("out_channel", "Output channels (default: the default input's).")
_size("group", "Weight groups (default 1).")
_size("offset_group", "Offset groups (default: --group).")
_size("flag_act", "After a convolution: 0 nothing (default), 1 relu, 2 relu6, 4 leaky relu.", 0)
flags.DEFINE_bool("flag_bias", None, "Add a bias (default true).")
flags.DEFINE_bool("modulated", None, "Use a mask, as DCN v2 does (default true).")
flags.DEFINE_float(
    "leakey_relu_alpha", None, "The slope of leaky relu (default 1 in a convolution)."
)
flags.DEFINE_string("precision", None, "A convolution's precision: default, high or highest.")
flags.DEFINE_bool("ceil_mode", None, "Round a pool's output size up.")
flags.DEFINE_string("divisor", None, "avg_pool's divisor: valid, padded, window or an int.")
flags.DEFINE_string(
    "method", None, "Interpolation: nearest, linear (default), cubic, lanczos or area."
)
flags.DEFINE_float("scale", None, "Interpolation's scale (default 2, unless --out_* is given).")
flags.DEFINE_string("coordinates", None, "half_pixel, align_corners or asymmetric.")
flags.DEFINE_string("rounding", None, "For nearest: half_up, half_down, floor or ceil.")
flags.DEFINE_bool("antialias", None, "Widen interpolation's filter when shrinking.")
flags.DEFINE_string("boundary", None, "grid_sample's boundary: zeros, border or reflection.")
flags.DEFINE_bool("align_corners", None, "For grid_sample and the grids.")
flags.DEFINE_float("fill", None, "What grid_sample reads outside the image (default 0).")
_size("boxes", "How many boxes (default 128; 4000 for nms and 1000 for box_iou).")
flags.DEFINE_float("iou_threshold", None, "The overlap above which nms suppresses (default 0.5).")
_size("max_outputs", "How many boxes nms may choose (default: all).")
_size("sampling_ratio", "roi_align's samples along a bin's side (default: adaptive).")
_size("queries", "deformable_attention's queries (default 300; 0 for one a pixel).", 0)
flags.DEFINE_float("threshold", None, "Where relu6 clips.")
flags.DEFINE_float("beta", None, "The factor inside swish's sigmoid.")
_OPERATOR_FLAGS = [flag.name for flag in FLAGS.get_flags_for_module(__name__)]

_choice("dtype", "float32", _DTYPES, "The arrays' dtype. uint8 is for interpolate and grid_sample.")
_choice("data_format", "channels_last", ("channels_last", "channels_first"), "The arrays' layout.")
flags.DEFINE_string("implementation", None, "xla, native, pallas, interpret_gpu or interpret_tpu.")
flags.DEFINE_bool("backward", False, "Time the forward pass together with every gradient.")
flags.DEFINE_integer("warmup", 2, "Untimed calls.", lower_bound=0)
flags.DEFINE_integer("repeats", 20, "Timed calls.", lower_bound=1)
flags.DEFINE_bool("check_result", True, "Compare with the reference, and fail on a mismatch.")
flags.DEFINE_integer("threads", None, "Bind to this many cores (default: all).", lower_bound=1)
flags.DEFINE_integer(
    "power_mode", 3, "Bind to 0 the fast cores, 1 the slow ones, 2 all; 3 any.", 0, 3
)
flags.DEFINE_bool("json", False, "Print the results as JSON.")
flags.DEFINE_string("profile", None, "Write a profiler trace to this directory.")
flags.DEFINE_string("dump_hlo", None, "Write each optimised program to this directory.")


class _Reader:
    """Reads the operators' flags, and remembers which were given but not yet read."""

    def __init__(self) -> None:
        self.unread = {name for name in _OPERATOR_FLAGS if FLAGS[name].value is not None}

    def __call__(self, name: str, default: Any) -> Any:
        self.unread.discard(name)
        return default if FLAGS[name].value is None else FLAGS[name].value

    def given(self, *keywords: str, **renamed: str) -> dict[str, Any]:
        """The keywords whose flags are set; the others keep the operator's own default."""
        flag_of = {keyword: keyword for keyword in keywords} | renamed
        values = {keyword: self(name, None) for keyword, name in flag_of.items()}
        return {keyword: value for keyword, value in values.items() if value is not None}

    def per_axis(self, prefix: str, rank: int, default: int) -> tuple[int, ...]:
        return tuple(self(f"{prefix}_{axis}", default) for axis in list(_AXES)[-rank:])

    def extents(self, prefix: str, defaults: Sequence[int]) -> tuple[int, ...]:
        names = list(_AXES.values())[-len(defaults) :]
        return tuple(self(f"{prefix}_{n}", d) for n, d in zip(names, defaults, strict=True))


def workloads(operators: Sequence[str]) -> list[Workload]:
    """What the command line asks for. A flag that the operator does not take is an error."""
    if len(operators) > 1 or not {name.lower() for name in operators} <= _INPUTS.keys():
        raise ValueError(f"name one operator of {', '.join(_INPUTS)}; got {' '.join(operators)}")
    read = _Reader()
    if read.unread and not operators:
        raise ValueError(f"--{min(read.unread)} needs an operator: one of {', '.join(_INPUTS)}")
    chosen = [_workload_of(name.lower(), read) for name in operators or _ONE_OF_EACH_FAMILY]
    if read.unread:
        raise ValueError(f"--{min(read.unread)} has no effect on this call of {operators[0]}")
    beyond_xla = (FLAGS.implementation or "xla").lower() != "xla"
    if operators and beyond_xla and not _has_backend(chosen[0]):
        raise ValueError(
            f"--implementation={FLAGS.implementation}: {operators[0]} has no such backend"
        )
    return [_with_common_flags(workload) for workload in chosen]


_WITH_PALLAS = (
    "deform_conv2d",
    "max_pool",
    "avg_pool",
    "grid_sample",
    "roi_align",
    "multiscale_roi_align",
    "deformable_attention",
)


def _has_backend(workload: Workload) -> bool:
    """Whether the operator has this `--implementation`. The call itself refuses a bad name."""
    name = FLAGS.implementation.lower()
    if name == "pallas" or name.startswith("interpret_"):
        return workload.operator in _WITH_PALLAS
    return "implementation" in inspect.signature(getattr(jaxkernels, workload.operator)).parameters


def _with_common_flags(workload: Workload) -> Workload:
    takes_bytes = workload.operator in ("interpolate", "grid_sample") and not FLAGS.backward
    if FLAGS.dtype == "uint8" and not takes_bytes:
        raise ValueError("--dtype=uint8 is for interpolate and grid_sample, without --backward")
    named = FLAGS.implementation and _has_backend(workload)
    backend = {"implementation": FLAGS.implementation.lower()} if named else {}
    return dataclasses.replace(
        workload,
        options={**workload.options, **backend},
        dtype=FLAGS.dtype,
        channels_first=FLAGS.data_format == "channels_first",
    )


def _workload_of(operator: str, read: _Reader) -> Workload:
    if operator in _workload.BOX_OPERATORS:
        return _of_boxes(operator, read)
    batch, *spatial, channels = _INPUTS[operator]
    always_2d = operator.endswith(("2d", "roi_align", "deformable_attention", "perspective_grid"))
    if FLAGS.in_depth and len(spatial) == 2 and not always_2d:
        spatial.insert(0, FLAGS.in_depth)
    batch, extents = read("batch", batch), read.extents("in", spatial)
    rank = len(extents)
    if operator.endswith("_grid"):
        options = {"size": extents, **read.given("align_corners")}
        if operator == "perspective_grid":
            return Workload(operator, {"matrix": (batch, 3, 3)}, options)
        return Workload(operator, {"theta": (batch, rank, rank + 1)}, options)
    x = (batch, *extents, read("in_channel", channels))
    if "conv" in operator:
        return _convolution(operator, x, read)
    if operator == "deformable_attention":
        return _workload.attention(batch, extents, x[-1], read("queries", 300))
    if operator.endswith("roi_align"):
        count = read("boxes", 128)
        options = {"size": read.extents("out", (7, 7)), **read.given("sampling_ratio")}
        if operator == "multiscale_roi_align":
            return _workload.pyramid(x, count, **options)
        return Workload(operator, {"x": x, "boxes": (count, 4), "batch_indices": (count,)}, options)
    if operator == "grid_sample":
        grid = (batch, *read.extents("out", extents), rank)
        options = read.given("method", "boundary", "align_corners", "fill")
        return Workload(operator, {"x": x, "grid": grid}, options)
    if operator == "max_unpool":
        return Workload(operator, {"x": x, "indices": x}, {"size": tuple(2 * n for n in extents)})
    return Workload(operator, {"x": x}, _options(operator, extents, read))


def _of_boxes(operator: str, read: _Reader) -> Workload:
    batch, *spatial, _ = _INPUTS[operator]
    batch = read("batch", batch)
    if operator == "box_iou":
        return Workload(operator, dict.fromkeys("ab", (batch, read("boxes", 1000), 4)))
    if operator == "paste_masks":
        count = read("boxes", 128)
        shapes = {"masks": (batch, count, 28, 28), "boxes": (batch, count, 4)}
        return Workload(operator, shapes, {"size": read.extents("out", spatial)})
    if FLAGS.backward:
        raise ValueError("--backward: nms returns indices, which have no gradient")
    count = read("boxes", 4000)
    options = {
        "iou_threshold": read("iou_threshold", 0.5),
        "max_outputs": read("max_outputs", count),
    }
    return Workload(operator, {"boxes": (batch, count, 4), "scores": (batch, count)}, options)


def _sliding(read: _Reader, rank: int, stride: int) -> dict[str, Any]:
    return {
        "stride": read.per_axis("stride", rank, stride),
        "padding": read.per_axis("pad", rank, 1),
        "dilation": read.per_axis("dila", rank, 1),
    }


def _convolution(operator: str, x: tuple[int, ...], read: _Reader) -> Workload:
    rank, transposed = len(x) - 2, "transpose" in operator
    out, kernel = read("out_channel", _INPUTS[operator][-1]), read.per_axis("kernel", rank, 3)
    options = _sliding(read, rank, 2 if transposed else 1) | read.given("precision")
    options |= {"groups": read("group", 1), "bias": read("flag_bias", True)}
    if not transposed:
        if (code := read("flag_act", 0)) not in _ACTIVATION_CODES:
            raise ValueError(f"--flag_act must be 0, 1, 2 or 4; got {code}")
        options["activation"] = _ACTIVATION_CODES[code]
        options["negative_slope"] = read("leakey_relu_alpha", 1.0)
    if not operator.startswith("deform"):
        return _workload.convolution(x, out, kernel, transposed=transposed, **options)
    options["offset_groups"] = read("offset_group", options["groups"])
    return _workload.deformable(x, out, kernel, modulated=read("modulated", True), **options)


def _options(operator: str, spatial: Sequence[int], read: _Reader) -> dict[str, Any]:
    rank = len(spatial)
    if operator.startswith(("max_pool", "avg_pool")):
        options = {"window": read.per_axis("kernel", rank, 3), **_sliding(read, rank, 2)}
        if operator == "avg_pool" and (divisor := read("divisor", None)):
            options["divisor"] = int(divisor) if divisor.isdecimal() else divisor
        return options | read.given("ceil_mode")
    if operator.startswith("global"):
        return {"rank": rank}
    if operator.startswith("adaptive"):
        return {"size": read.extents("out", [7] * rank)}
    if operator == "interpolate":
        sized = any(name.startswith("out_") for name in read.unread)
        target: dict[str, Any] = (
            {"size": read.extents("out", spatial)}
            if sized
            else {"scale": (read("scale", 2.0),) * rank}
        )
        filtering = read.given("coordinates", "rounding", "antialias")
        return {"method": read("method", "linear"), **target, **filtering}
    if operator == "leaky_relu":
        return read.given(negative_slope="leakey_relu_alpha")
    return read.given(*{"relu6": ["threshold"], "swish": ["beta"]}.get(operator, ()))
