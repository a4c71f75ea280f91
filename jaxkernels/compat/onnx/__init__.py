"""ONNX's vision operators, one node at a time, under the newest opset's rules."""

from jaxkernels.compat.onnx._node import run_node

__all__ = ["run_node"]
