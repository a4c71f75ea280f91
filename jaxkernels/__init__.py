"""Fast, exact vision operators for JAX."""

from jaxkernels import compat, layout, reference
from jaxkernels._src.activation.api import exp, leaky_relu, relu, relu6, sigmoid, swish, tanh
from jaxkernels._src.conv.api import conv3d
from jaxkernels._src.deform_conv.api import deform_conv2d
from jaxkernels._src.interpolate.api import interpolate
from jaxkernels._src.pool.api import (
    adaptive_avg_pool,
    adaptive_max_pool,
    avg_pool,
    global_avg_pool,
    global_max_pool,
    max_pool,
)

__all__ = [
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "avg_pool",
    "compat",
    "conv3d",
    "deform_conv2d",
    "exp",
    "global_avg_pool",
    "global_max_pool",
    "interpolate",
    "layout",
    "leaky_relu",
    "max_pool",
    "reference",
    "relu",
    "relu6",
    "sigmoid",
    "swish",
    "tanh",
]
