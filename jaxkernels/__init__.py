"""Fast, exact vision operators for JAX."""

from jaxkernels import compat, layout, reference
from jaxkernels._src.activation.api import exp, leaky_relu, relu, relu6, sigmoid, swish, tanh
from jaxkernels._src.conv.api import conv2d, conv3d
from jaxkernels._src.conv.transposed_api import conv_transpose2d, conv_transpose3d
from jaxkernels._src.deform_conv.api import deform_conv2d, deform_conv3d
from jaxkernels._src.deformable_attention.api import deformable_attention
from jaxkernels._src.grid_sample.api import affine_grid, grid_sample
from jaxkernels._src.interpolate.api import interpolate
from jaxkernels._src.pool.api import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)
from jaxkernels._src.pool.indexed import max_pool_with_indices, max_unpool
from jaxkernels._src.roi_align.api import roi_align

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "compat",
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
    "layout",
    "leaky_relu",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "reference",
    "relu",
    "relu6",
    "roi_align",
    "sigmoid",
    "swish",
    "tanh",
]
