"""Plain NumPy float64 versions of every operator, with the same names and arguments."""

from jaxkernels._src.activation.reference import exp, leaky_relu, relu, relu6, sigmoid, swish, tanh
from jaxkernels._src.conv.reference import conv2d, conv3d
from jaxkernels._src.conv.transposed_reference import conv_transpose2d, conv_transpose3d
from jaxkernels._src.deform_conv.reference import deform_conv2d, deform_conv3d
from jaxkernels._src.deformable_attention.reference import deformable_attention
from jaxkernels._src.grid_sample.reference import affine_grid, grid_sample
from jaxkernels._src.interpolate.reference import interpolate
from jaxkernels._src.pool.indexed_reference import max_pool_with_indices, max_unpool
from jaxkernels._src.pool.reference import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)
from jaxkernels._src.roi_align.reference import roi_align

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "conv2d",
    "conv3d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "deform_conv3d",
    "deformable_attention",
    "exp",
    "global_avg_pool",
    "global_max_pool",
    "grid_sample",
    "interpolate",
    "leaky_relu",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "relu",
    "relu6",
    "roi_align",
    "sigmoid",
    "swish",
    "tanh",
]
