"""Plain NumPy float64 versions of every operator, with the same names and arguments."""

from jaxkernels._src.ops.activation.reference import (
    exp,
    leaky_relu,
    relu,
    relu6,
    sigmoid,
    swish,
    tanh,
)
from jaxkernels._src.ops.boxes.reference import box_iou, nms
from jaxkernels._src.ops.conv.reference import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jaxkernels._src.ops.deform_conv.reference import deform_conv2d, deform_conv3d
from jaxkernels._src.ops.deformable_attention.reference import deformable_attention
from jaxkernels._src.ops.grid_sample.reference import affine_grid, grid_sample, perspective_grid
from jaxkernels._src.ops.interpolate.reference import interpolate
from jaxkernels._src.ops.paste_masks.reference import paste_masks
from jaxkernels._src.ops.pool.reference import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
    max_pool_with_indices,
    max_unpool,
)
from jaxkernels._src.ops.roi_align.reference import multiscale_roi_align, roi_align

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "box_iou",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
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
    "multiscale_roi_align",
    "nms",
    "paste_masks",
    "perspective_grid",
    "relu",
    "relu6",
    "roi_align",
    "sigmoid",
    "swish",
    "tanh",
]
