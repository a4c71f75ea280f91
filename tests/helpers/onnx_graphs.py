"""Runs ONNX nodes and models, in ONNX Runtime and with `run_node`."""

import os
from typing import NamedTuple

import jax
import numpy as np
import onnx
import onnx.reference
import onnx.reference.op_run

from jaxkernels.compat import onnx as front_end
from jaxkernels.compat.onnx._versions import OPERATORS

# ONNX Runtime sends telemetry as it starts, before `disable_telemetry_events` can be called.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime


class Node(NamedTuple):
    op_type: str
    inputs: list
    attributes: dict
    opset: int = 22
    num_outputs: int = 1

    def __repr__(self):
        shown = [a if a is None else a.shape if a.ndim > 1 else a.tolist() for a in self.inputs]
        return f"{self.op_type}-{self.opset} of {shown} with {self.attributes}"


def _model(node):
    """A model of one node, and what to feed it."""
    names = ["" if array is None else f"in{i}" for i, array in enumerate(node.inputs)]
    feeds = {name: array for name, array in zip(names, node.inputs, strict=True) if name}
    outputs = [f"out{i}" for i in range(node.num_outputs)]
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(node.op_type, names, outputs, **node.attributes)],
        node.op_type,
        [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
            for name, array in feeds.items()
        ],
        [onnx.helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    imports = [onnx.helper.make_opsetid("", node.opset)]
    return onnx.helper.make_model(graph, opset_imports=imports, ir_version=10), feeds


def in_runtime(node):
    model, feeds = _model(node)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return session.run(None, feeds)


def in_reference(node):
    model, feeds = _model(node)
    return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


def in_front_end(node):
    with jax.default_matmul_precision("highest"):
        return front_end.run_node(*node[:3], num_outputs=node.num_outputs, opset=node.opset)


def run_model(model, feeds):
    """Its outputs, and its nodes that `run_node` ran. `onnx.reference` runs those between them."""
    (opset,) = (entry.version for entry in model.opset_import if not entry.domain)
    nodes = []

    def run(self, *inputs, **_):
        proto = self.onnx_node
        attributes = {a.name: onnx.helper.get_attribute_value(a) for a in proto.attribute}
        nodes.append(Node(proto.op_type, list(inputs), attributes, opset, len(proto.output)))
        y, *indices = in_front_end(nodes[-1])
        return np.asarray(y), *(np.asarray(array, np.int64) for array in indices)

    members = {"op_domain": "", "_run": run}
    ours = [type(name, (onnx.reference.op_run.OpRun,), members) for name in OPERATORS]
    return onnx.reference.ReferenceEvaluator(model, new_ops=ours).run(None, feeds), nodes
