"""Layers for Flax NNX. Importing this module imports Flax, which `import jaxkernels` does not."""

from jaxkernels._src.accelerate.api import accelerate
from jaxkernels.nnx._deform_conv import DeformConv
from jaxkernels.nnx._deformable_attention import DeformableAttention

__all__ = ["DeformConv", "DeformableAttention", "accelerate"]
