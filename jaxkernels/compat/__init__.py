"""Front ends with another framework's names, defaults and quirks. All are channels-first."""

from jaxkernels.compat import mnn, onnx, paddle_lite, torch

__all__ = ["mnn", "onnx", "paddle_lite", "torch"]
