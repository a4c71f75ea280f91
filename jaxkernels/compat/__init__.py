"""Front ends with another library's names, defaults and quirks. Only Pillow is channels-last."""

from jaxkernels.compat import mnn, onnx, paddle_lite, pillow, torch

__all__ = ["mnn", "onnx", "paddle_lite", "pillow", "torch"]
