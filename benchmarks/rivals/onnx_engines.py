"""ONNX Runtime and OpenVINO, which run one-node ONNX models, forward and in float32.

Each also gets the model between two transposes, which lets it keep a channels-last layout.
"""

import os
import pathlib
import tempfile
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks.contestant import Contestant, Task
from jaxkernels._src import data_format
from jaxkernels._src.native import system
from jaxkernels.bench._workload import IMAGES

# ONNX Runtime sends telemetry as it starts, before `disable_telemetry_events` can be called.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

_THREADS = system.allowed_cores()
_CONSTANTS = ("weight", "bias")
# ONNX lacks the first two, the engines lack the next two, and its indices count differently.
_LEFT_OUT = (
    *("adaptive_avg_pool", "deformable_attention", "deform_conv3d", "affine_grid"),
    *("max_pool_with_indices", "max_unpool"),
)
_SIMPLE = {
    "global_avg_pool": "GlobalAveragePool",
    "global_max_pool": "GlobalMaxPool",
    "relu": "Relu",
    "leaky_relu": "LeakyRelu",
    "sigmoid": "Sigmoid",
    "tanh": "Tanh",
    "exp": "Exp",
}


def contestants(task: Task) -> Iterator[Contestant]:
    operator, dtype = task.workload.operator, task.workload.dtype
    if task.cotangent is not None or dtype != "float32" or operator in _LEFT_OUT:
        return
    if operator == "grid_sample" and task.rank == 3:
        return  # OpenVINO samples no volumes.
    for layout in task.layouts:
        yield from _engines(task, layout)


def _engines(task: Task, layout: str) -> Iterator[Contestant]:
    last = layout == "last"
    inputs = {
        name: np.ascontiguousarray(data_format.to_channels_last(array, last and name in IMAGES))
        for name, array in task.arrays.items()
        if name not in _CONSTANTS
    }
    model = _model(task, inputs, last).SerializeToString()

    def results(y: Any) -> dict[str, Any]:
        return {"y": data_format.from_channels_last(np.asarray(y), last)}

    for name, load in _ENGINES.items():
        yield Contestant(f"{name} {layout}", load(model, inputs), results)


def session_of(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = _THREADS
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def on_onnxruntime(model: bytes, inputs: dict[str, Any]) -> Callable[[], Any]:
    session = session_of(model)
    return lambda: session.run(None, inputs)[0]


def on_openvino(
    model: bytes, inputs: dict[str, Any], precision: str = "float32"
) -> Callable[[], Any]:
    import openvino  # Here, so that a machine without it can race ONNX Runtime.

    core = openvino.Core()
    settings: dict[str, Any] = {"INFERENCE_NUM_THREADS": _THREADS}
    # Around a quantized model's integer layers, it uses the type that it prefers.
    if precision != "int8":
        settings["INFERENCE_PRECISION_HINT"] = {"float32": "f32", "bfloat16": "bf16"}[precision]
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


# Each loads a model, and returns the call that gives its first output.
_ENGINES = {"onnxruntime": on_onnxruntime, "openvino": on_openvino}


def quantized(
    model: bytes,
    samples: Iterable[dict[str, Any]],
    operators: list[str] | None = None,
    *,
    fold: bool = True,
) -> bytes:
    """From ONNX Runtime's static quantizer, with a scale for each channel of the weights.

    With `fold`, constants and norms are folded first, as its manual advises.
    """
    from onnxruntime import quantization

    remaining = iter(samples)
    with tempfile.TemporaryDirectory() as folder:
        source, result = pathlib.Path(folder, "float32.onnx"), pathlib.Path(folder, "int8.onnx")
        source.write_bytes(model)
        if fold:
            quantization.quant_pre_process(source, source, skip_symbolic_shape=True)
        quantization.quantize_static(
            source,
            result,
            types.SimpleNamespace(get_next=lambda: next(remaining, None)),
            op_types_to_quantize=operators,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return result.read_bytes()


def _model(task: Task, inputs: dict[str, Any], last: bool) -> onnx.ModelProto:
    spatial = list(range(1, task.rank + 1))
    to_first = [0, task.rank + 1, *spatial] if last else list(range(task.rank + 2))
    nodes, constants = _nodes(task)
    nodes = [
        *(
            helper.make_node("Transpose", [name], [f"{name}_"], perm=to_first)
            for name in inputs
            if name in IMAGES
        ),
        *nodes,
        helper.make_node("Transpose", ["y_"], ["y"], perm=np.argsort(to_first).tolist()),
    ]
    constants |= {name: task.arrays[name] for name in _CONSTANTS if name in task.arrays}
    graph = helper.make_graph(
        nodes,
        task.workload.operator,
        [
            helper.make_tensor_value_info(k, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for k, v in inputs.items()
        ],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def _nodes(task: Task) -> tuple[list[onnx.NodeProto], dict[str, Any]]:
    """Channels-first nodes from `x_` to `y_`, and the constants that they need."""
    operator, options = task.workload.operator, task.workload.options
    geometry = {"strides": task.per_axis("stride", 1), "pads": task.per_axis("padding", 0) * 2}

    def node(kind: str, *inputs: str, **attributes: Any) -> list[onnx.NodeProto]:
        return [helper.make_node(kind, ["x_", *inputs], ["y_"], **attributes)]

    if operator.startswith("conv"):
        kind = "ConvTranspose" if "transpose" in operator else "Conv"
        geometry["dilations"] = task.per_axis("dilation", 1)
        return node(kind, *_CONSTANTS, **geometry, group=options.get("groups", 1)), {}
    if operator == "grid_sample":
        return node("GridSample", "grid"), {}
    if operator == "roi_align":
        bins = dict(zip(("output_height", "output_width"), options["size"], strict=True))
        widen = helper.make_node("Cast", ["batch_indices"], ["images"], to=onnx.TensorProto.INT64)
        ratio = options.get("sampling_ratio", 0)
        return [widen, *node("RoiAlign", "boxes", "images", sampling_ratio=ratio, **bins)], {}
    if operator == "deform_conv2d":
        kernel = task.arrays["weight"].shape[2:]
        groups = {
            "group": options.get("groups", 1),
            "offset_group": task.arrays["mask"].shape[1] // int(np.prod(kernel)),
        }
        inputs = ("weight", "offset_", "bias", "mask_")
        return node("DeformConv", *inputs, kernel_shape=kernel, **geometry, **groups), {}
    if operator == "max_pool":
        return node("MaxPool", kernel_shape=options["window"], **geometry), {}
    if operator == "avg_pool":
        window = options["window"]
        return node("AveragePool", kernel_shape=window, count_include_pad=1, **geometry), {}
    if operator == "interpolate":
        coordinates = options.get("coordinates", "half_pixel")
        rules = {"coordinate_transformation_mode": coordinates, "nearest_mode": "floor"}
        sizes = np.array(task.output_shape, np.int64)
        return node("Resize", "", "", "sizes", mode=options["method"], **rules), {"sizes": sizes}
    if operator == "relu6":
        return node("Clip", "low", "high"), {"low": np.float32(0), "high": np.float32(6)}
    if operator == "swish":
        return [helper.make_node("Sigmoid", ["x_"], ["gate"]), *node("Mul", "gate")], {}
    return node(_SIMPLE[operator]), {}
