"""ONNX's vision operators, one node at a time, at any opset from 7 on."""

from jaxkernels.compat.onnx._node import run_node

__all__ = ["run_node"]
