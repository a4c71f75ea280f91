"""Keras models on our kernels. Importing this imports Keras, which `import jaxkernels` does not."""

from jaxkernels.keras._accelerate import accelerate

__all__ = ["accelerate"]
