"""Fast, exact vision operators for JAX."""

import typing as _typing

from jaxkernels import layout
from jaxkernels._src.accelerate.api import accelerate, prepare
from jaxkernels._src.ops.activation.api import exp, leaky_relu, relu, relu6, sigmoid, swish, tanh
from jaxkernels._src.ops.boxes.api import box_iou, nms
from jaxkernels._src.ops.conv.api import (
    conv1d,
    conv2d,
    conv3d,
    conv_general_dilated,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from jaxkernels._src.ops.deform_conv.api import deform_conv2d, deform_conv3d
from jaxkernels._src.ops.deformable_attention.api import deformable_attention
from jaxkernels._src.ops.grid_sample.api import affine_grid, grid_sample, perspective_grid
from jaxkernels._src.ops.interpolate.api import interpolate
from jaxkernels._src.ops.paste_masks.api import paste_masks
from jaxkernels._src.ops.pool.api import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
    max_pool_with_indices,
    max_unpool,
)
from jaxkernels._src.ops.roi_align.api import multiscale_roi_align, roi_align

if _typing.TYPE_CHECKING:
    from jaxkernels import compat, reference
    from jaxkernels._src.accelerate.quantize.api import quantize
    from jaxkernels._src.accelerate.reports.explanation import explain
    from jaxkernels._src.accelerate.reports.profiling import profile
else:

    def __getattr__(name):
        """Loads on first use what most programs never need. Type checkers see the imports above."""
        if name == "compat":
            import jaxkernels.compat as value
        elif name == "reference":
            import jaxkernels.reference as value
        elif name == "explain":
            from jaxkernels._src.accelerate.reports.explanation import explain as value
        elif name == "profile":
            from jaxkernels._src.accelerate.reports.profiling import profile as value
        elif name == "quantize":
            from jaxkernels._src.accelerate.quantize.api import quantize as value
        else:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = value
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


__version__ = "0.3.0.dev0"

__all__ = [
    "accelerate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_grid",
    "avg_pool",
    "box_iou",
    "compat",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_general_dilated",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "deform_conv3d",
    "deformable_attention",
    "exp",
    "explain",
    "global_avg_pool",
    "global_max_pool",
    "grid_sample",
    "interpolate",
    "layout",
    "leaky_relu",
    "max_pool",
    "max_pool_with_indices",
    "max_unpool",
    "multiscale_roi_align",
    "nms",
    "paste_masks",
    "perspective_grid",
    "prepare",
    "profile",
    "quantize",
    "reference",
    "relu",
    "relu6",
    "roi_align",
    "sigmoid",
    "swish",
    "tanh",
]
